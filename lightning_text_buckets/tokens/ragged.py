"""Rows of unequal length in one flat array, and the few operations that tokenizing needs on them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]


class Ragged(NamedTuple):
    """Row `i` is the next `lengths[i]` items of `values`."""

    values: Ints
    lengths: Ints

    @classmethod
    def from_lists(cls, rows: Iterable[list[int]]) -> Ragged:
        values, lengths = array("i"), array("q")
        for row in rows:  # each list dies young, which spares the garbage collector
            values.fromlist(row)
            lengths.append(len(row))
        return cls(np.frombuffer(values, np.intc), np.frombuffer(lengths, np.int64))

    @classmethod
    def from_arrow(cls, rows: pa.ListArray) -> Ragged:
        return cls(rows.flatten().to_numpy(), row_lengths(rows))

    @property
    def starts(self) -> Ints:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: Ints) -> Ragged:
        """The given rows, in that order."""
        lengths = self.lengths[rows]
        return Ragged(self.values[spans(self.starts[rows], lengths)], lengths)

    def keep(self, mask: NDArray[np.bool_]) -> Ragged:
        """The same rows, with only the values for which `mask` is true."""
        return Ragged(self.values[mask], _sums(mask, self.lengths))

    def merge(self, counts: Ints) -> Ragged:
        """Join the first `counts[0]` rows into one, then the next `counts[1]`, and so on."""
        return Ragged(self.values, _sums(self.lengths, counts))

    def row_of(self, position: int) -> int:
        """The row that holds `values[position]`."""
        return int(np.searchsorted(np.cumsum(self.lengths), position, side="right"))


def _sums(values: NDArray[Any], counts: Ints) -> Ints:
    """The sum of the first `counts[0]` values, of the next `counts[1]`, and so on."""
    return np.diff(np.concatenate([[0], np.cumsum(values)])[np.cumsum(counts)], prepend=0)


def row_lengths(rows: pa.ListArray) -> Ints:
    return rows.value_lengths().to_numpy().astype(np.int64)


def spans(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, end to end."""
    positions = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    positions += np.arange(len(positions))
    return positions
