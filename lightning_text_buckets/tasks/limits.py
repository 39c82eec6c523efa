"""Limits on the length of each field, special tokens included."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, get_args

import numpy as np

from lightning_text_buckets.arguments import Default, one_of, whole_number
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.field import per_field

MinLength = int | Mapping[str, int]
MaxLength = int | Mapping[str, int | None] | None
Overlong = Literal["truncate", "drop", "error"]


class _DefaultLength(Default, int):
    pass


DEFAULT_MAX_LENGTH: int = _DefaultLength(512)


class Limits:
    """Every split is truncated to ``max_length``. Only training rows are dropped or refused for their length."""

    def __init__(self, fields: Collection[str], min_length: MinLength, max_length: MaxLength, overlong: Overlong):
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
        return {"min_length": self.min_length, "max_length": self.max_length, "overlong": self.overlong}

    def restore(self, max_length: Mapping[str, int | None]) -> None:
        """Take a checkpoint's limit for each field that the user gave none."""
        self.max_length |= {name: max_length[name] for name in self._unset if name in max_length}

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
            counts[f"with the {name} truncated to {self.max_length[name]} tokens"] = int(
                np.sum(kept & column.truncated)
            )
        return +counts
