"""Limits on the length of each field, special tokens included."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from lightning_text_buckets.common.arguments import Default, one_of, whole_number
from lightning_text_buckets.core.field import per_field
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tokens.base import Side

MinLength = int | Mapping[str, int]
MaxLength = int | Mapping[str, int | None] | None
Overlong = Literal["truncate", "drop", "error"]
TruncationSide = Side | Mapping[str, Side | None] | None


class _DefaultLength(Default, int):
    pass


DEFAULT_MAX_LENGTH: int = _DefaultLength(512)


class GivenLimits(NamedTuple):
    """The user's arguments, each for all fields or by field."""

    min_length: MinLength = 0
    max_length: MaxLength = DEFAULT_MAX_LENGTH
    overlong: Overlong = "truncate"
    truncation_side: TruncationSide = None


class Limits:
    """Every split is truncated to ``max_length``. Only training rows are dropped or refused for their length."""

    def __init__(self, fields: Collection[str], given: GivenLimits, remedy: str = "truncated to") -> None:
        """``remedy`` is what the log says was done to a long row."""
        self._remedy = remedy
        min_length, max_length, overlong, truncation_side = given
        sides = per_field("truncation_side", truncation_side, fields, None)
        self.sides = {name: one_of("truncation_side", side, get_args(Side)) for name, side in sides.items() if side}
        shortest = per_field("min_length", min_length, fields, 0)
        self.min_length = {name: whole_number("min_length", length, 0) for name, length in shortest.items()}
        longest = per_field("max_length", max_length, fields, DEFAULT_MAX_LENGTH)
        self._unset = [name for name, length in longest.items() if isinstance(length, Default)]
        self.max_length = {
            name: None if length is None else whole_number("max_length", length, max(self.min_length[name], 1))
            for name, length in longest.items()
        }
        self.overlong = one_of("overlong", overlong, get_args(Overlong))

    def settings(self) -> dict[str, object]:
        lengths = {"min_length": self.min_length, "max_length": self.max_length}
        return lengths | {"overlong": self.overlong, "truncation_side": self.sides or None}

    def state(self) -> dict[str, Any]:
        return {"max_length": self.max_length, "truncation_side": self.sides}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take a checkpoint's limit and side for each field that the user gave none."""
        self.max_length |= {name: state["max_length"][name] for name in self._unset if name in state["max_length"]}
        self.sides = state.get("truncation_side", {}) | self.sides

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
        counts = Counter[str]()
        for name, column in table.fields.items():
            counts[f"with the {name} {self._remedy} {self.max_length[name]} tokens"] = int(
                np.sum(kept & column.truncated)
            )
        return +counts
