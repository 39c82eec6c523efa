"""Rows of unequal length in one flat array."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_text_buckets.common.spans import spans

Array = NDArray[Any]


@dataclass(frozen=True)
class Ragged:
    """Row `i` is the next `lengths[i]` items of `values`."""

    values: Array
    lengths: Array

    @classmethod
    def from_lists(cls, rows: Iterable[list[int]]) -> "Ragged":
        values, lengths = array("i"), array("q")
        for row in rows:  # one list at a time, so that the garbage collector has little to scan
            values.fromlist(row)
            lengths.append(len(row))
        return cls(np.frombuffer(values, np.intc), np.frombuffer(lengths, np.int64))

    @classmethod
    def from_arrow(cls, rows: pa.ListArray) -> "Ragged":
        return cls(rows.flatten().to_numpy(), row_lengths(rows))

    @classmethod
    def repeated(cls, row: Sequence[int], count: int) -> "Ragged":
        return cls(np.tile(np.array(row, np.int64), count), np.full(count, len(row)))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """Each row is that row of the first part, then of the second, and so on."""
        lengths = np.sum([part.lengths for part in parts], axis=0)
        values, ends = np.empty(lengths.sum(), np.int64), np.cumsum(lengths) - lengths
        for part in parts:
            values[spans(ends, part.lengths)] = part.values
            ends = ends + part.lengths
        return cls(values, lengths)

    @cached_property
    def starts(self) -> Array:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: Array) -> "Ragged":
        """The given rows, in that order."""
        lengths = self.lengths[rows]
        return Ragged(self.values[spans(self.starts[rows], lengths)], lengths)

    def first(self, counts: Array) -> "Ragged":
        """The first `counts[i]` values of each row `i`."""
        return Ragged(self.values[spans(self.starts, counts)], counts)

    def last(self, counts: Array) -> "Ragged":
        return Ragged(self.values[spans(self.starts + self.lengths - counts, counts)], counts)

    def keep(self, mask: NDArray[np.bool_]) -> "Ragged":
        """Every row, with only the values for which `mask` is true."""
        return Ragged(self.values[mask], _sums(mask, self.lengths))

    def merge(self, counts: Array) -> "Ragged":
        """Join the first `counts[0]` rows into one, then the next `counts[1]`, and so on."""
        return Ragged(self.values, _sums(self.lengths, counts))

    def row_of(self, position: int) -> int:
        """The row that holds `values[position]`."""
        return int(np.searchsorted(np.cumsum(self.lengths), position, side="right"))


def _sums(values: NDArray[Any], counts: Array) -> Array:
    """The sum of the first `counts[0]` values, of the next `counts[1]`, and so on."""
    return np.diff(np.concatenate([[0], np.cumsum(values)])[np.cumsum(counts)], prepend=0)


def common_start(first: Ragged, second: Ragged) -> Array:
    """How many values each pair of rows shares from its start."""
    lengths = np.minimum(first.lengths, second.lengths)
    differs = np.flatnonzero(first.first(lengths).values != second.first(lengths).values)
    ends = lengths.cumsum()
    rows = np.searchsorted(ends, differs, side="right")
    np.minimum.at(lengths, rows, differs - (ends - lengths)[rows])
    return lengths


def distinct(rows: pa.ListArray) -> tuple[pa.Array, Ragged]:
    """The distinct items of all rows, in order of appearance, and each row as positions among them."""
    encoded = rows.flatten().dictionary_encode()
    return encoded.dictionary, Ragged(encoded.indices.to_numpy(), row_lengths(rows))


def utf8_of(strings: pa.Array) -> tuple[Array, Array]:
    """The bytes of all strings, end to end, and the bounds of the strings among them."""
    strings = strings.cast(pa.large_string())
    _, offsets, data = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def row_lengths(rows: pa.ListArray) -> Array:
    return rows.value_lengths().to_numpy().astype(np.int64)
