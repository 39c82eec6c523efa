"""Rows grouped into batches, before the batches are assigned to steps and ranks."""

import heapq
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .arrays import Ints, distinct


@dataclass(frozen=True, eq=False)
class Groups:
    """Batch `i` is `rows[bounds[i]:bounds[i + 1]]`. No batch is empty."""

    rows: Ints
    lengths: Ints  # columns, in the order of `rows`
    bounds: Ints
    static_shapes: Ints | None = None  # [batches, 1 + fields]: rows with filler, then widths
    sequence_bounds: Ints | None = None  # of packed batches: like `bounds`, all of which are among them
    shared: Ints | None = None  # the tokens that each row takes from the one before it in its sequence

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def counts(self) -> Ints:
        return np.diff(self.bounds)

    def longest(self) -> Ints:
        """The longest row of each batch, `[batches, fields]`."""
        return np.maximum.reduceat(self.lengths, self.bounds[:-1], axis=1).T.astype(np.int64)

    def sequence_tokens(self) -> Ints:
        """The tokens that each packed sequence holds, `[fields, sequences]`."""
        assert self.sequence_bounds is not None
        added = self.lengths if self.shared is None else self.lengths - self.shared
        return np.add.reduceat(added, self.sequence_bounds[:-1], axis=1, dtype=np.int64)

    def select(self, keep: NDArray[np.bool_]) -> "Groups":
        kept_rows = np.repeat(keep, self.counts)
        sequence_bounds = self.sequence_bounds
        if sequence_bounds is not None:
            sequence_bounds = np.append(0, np.diff(sequence_bounds)[kept_rows[sequence_bounds[:-1]]].cumsum())
        return Groups(
            self.rows[kept_rows],
            self.lengths.compress(kept_rows, axis=1),
            np.append(0, self.counts[keep].cumsum()),
            None if self.static_shapes is None else self.static_shapes[keep],
            sequence_bounds,
            None if self.shared is None else self.shared[kept_rows],
        )

    def rows_longest_first(self, field: int) -> Ints:
        """`rows`, with each batch, or each sequence of a packed one, in descending order of one field."""
        counts = self.counts if self.sequence_bounds is None else np.diff(self.sequence_bounds)
        keys = np.repeat(np.arange(len(counts)) << 32, counts)
        keys -= self.lengths[field]
        return self.rows[keys.argsort(kind="stable")]

    def split(self, count: int, row_multiple: int = 1) -> "Groups":
        """Split the largest batches until there are `count`, or every row stands alone.

        A part of a batch breaks no cap that the whole kept, so this is safe under any policy.
        """
        count = min(count, len(self.rows))
        if count <= len(self):
            return self
        units = -(-self.counts // row_multiple)
        if units.sum() < count:
            return self.split(int(units.sum()), row_multiple).split(count)
        areas = self.counts * np.maximum(self.longest(), 1).sum(axis=1)
        parts = _apportion(count - len(self), areas, units)
        parent = np.repeat(np.arange(len(self)), parts)
        part = np.arange(count) - (parts.cumsum() - parts)[parent]
        starts = self.bounds[parent] + part * units[parent] // parts[parent] * row_multiple
        if (shared := self.shared) is not None:
            shared = shared.copy()
            shared[starts] = 0
        return replace(
            self,
            bounds=np.append(starts, len(self.rows)),
            static_shapes=None if self.static_shapes is None else self.static_shapes[parent],
            sequence_bounds=None if self.sequence_bounds is None else _merged(self.sequence_bounds, starts),
            shared=shared,
        )


def _merged(bounds: Ints, more: Ints) -> Ints:
    return distinct(np.sort(np.append(bounds, more), kind="stable"))


def _apportion(extra: int, areas: Ints, most: Ints) -> Ints:
    """How many parts each batch gets, when each extra part goes to the batch whose parts are largest."""
    parts = np.ones(len(areas), np.int64)
    divisible = np.flatnonzero(most > 1)
    largest = divisible[np.argsort(-areas[divisible], kind="stable")[:extra]]
    heap = list(zip((-areas[largest]).tolist(), largest.tolist(), strict=True))  # sorted, so a heap already
    for _ in range(extra):
        _, batch = heapq.heappop(heap)
        parts[batch] += 1
        if parts[batch] < most[batch]:
            heapq.heappush(heap, (-float(areas[batch] / parts[batch]), batch))
    return parts
