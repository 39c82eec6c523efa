"""Limits on the length of each field, special tokens included."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from lightning_text_buckets.common.arguments import one_of, whole_number
from lightning_text_buckets.core.field import per_field
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tokens.base import Side

MinLength = int | Mapping[str, int]
MaxLength = int | Literal["auto"] | Mapping[str, int | Literal["auto"] | None] | None
Overlong = Literal["truncate", "drop", "error"]
TruncationSide = Side | Mapping[str, Side | None] | None

_USUAL_MAX_LENGTH = 512


@dataclass(frozen=True)
class Limits:
    """Every split is truncated to ``max_length``. Only training rows are dropped or refused for their length.

    Attributes:
        min_length, max_length, sides: By field. ``sides`` has the fields whose ``truncation_side`` was chosen.
        unset: The fields whose ``max_length`` nobody gave.
    """

    min_length: Mapping[str, int]
    max_length: Mapping[str, int | None]
    overlong: Overlong
    sides: Mapping[str, Side]
    unset: Collection[str]

    @classmethod
    def of(
        cls,
        fields: Collection[str],
        min_length: MinLength,
        max_length: MaxLength,
        overlong: Overlong,
        truncation_side: TruncationSide,
    ) -> "Limits":
        """From the user's arguments, each for all fields or by field."""
        sides: Any = per_field("truncation_side", truncation_side, fields, None)
        shortest = per_field("min_length", min_length, fields, 0)
        shortest = {name: whole_number("min_length", length, 0) for name, length in shortest.items()}
        longest: dict[str, Any] = per_field("max_length", max_length, fields, "auto")
        unset = [name for name, length in longest.items() if length == "auto"]
        longest = {
            name: None if length is None else whole_number("max_length", length, max(shortest[name], 1))
            for name, length in (longest | dict.fromkeys(unset, _USUAL_MAX_LENGTH)).items()
        }
        sides = {name: one_of("truncation_side", side, get_args(Side)) for name, side in sides.items() if side}
        return cls(shortest, longest, one_of("overlong", overlong, get_args(Overlong)), sides, unset)

    def settings(self) -> dict[str, object]:
        lengths = {"min_length": self.min_length, "max_length": self.max_length}
        return lengths | {"overlong": self.overlong, "truncation_side": self.sides or None}

    def state(self) -> dict[str, Any]:
        return {"max_length": self.max_length, "truncation_side": self.sides}

    def inherit(self, state: Mapping[str, Any]) -> "Limits":
        """With a checkpoint's limit and side for each field that the user gave none."""
        kept = {name: state["max_length"][name] for name in self.unset if name in state["max_length"]}
        return replace(self, max_length={**self.max_length, **kept}, sides={**state["truncation_side"], **self.sides})

    def reasons_to_drop(self, table: ExampleTable) -> Iterator[tuple[str, Array]]:
        for name, column in table.fields.items():
            if shortest := self.min_length[name]:
                yield f"a {name} under min_length={shortest}", column.full_lengths < shortest
            if self.overlong == "drop":
                yield f"a {name} over max_length={self.max_length[name]}", column.truncated

    def refuse_overlong(self, table: ExampleTable, kept: Array) -> None:
        for name, column in table.fields.items():
            if self.overlong == "error" and (rows := np.flatnonzero(kept & column.truncated)).size:
                raise CorpusError(
                    f"{table.locate(int(rows[0]))}: the {name} has {column.full_lengths[rows[0]]} tokens, over "
                    f"max_length={self.max_length[name]}. Raise that, or pass overlong='truncate' or 'drop'"
                )

    def count_truncated(self, table: ExampleTable, kept: Array) -> Counter[str]:
        counts, verb = Counter[str](), "split into rows of" if "input_rows" in table.columns else "truncated to"
        for name, column in table.fields.items():
            counts[f"with the {name} {verb} {self.max_length[name]} tokens"] = int(np.sum(kept & column.truncated))
        return +counts
