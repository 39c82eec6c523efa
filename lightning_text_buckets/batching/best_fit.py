"""Packs rows into few sequences of a fixed width: longest first, each into the fullest sequence that has room.

Rows of the same lengths form a class, and sequences that hold the same classes form a run. The loop handles a class
and its runs at once, so its cost does not grow with the corpus. The result has a slot for each row, and any row of a
class fits any slot of that class. So it is computed once, and each epoch fills the slots anew.
"""

from dataclasses import dataclass

import numpy as np

from lightning_text_buckets.common.spans import spans

from .arrays import Ints, chunks, map_lengths, sort_rows
from .balance import share_evenly

SMALL_CORPUS = 200_000  # rows
_MOST_CLASSES = 2048


@dataclass(frozen=True, eq=False)
class Slots:
    """Sequence `i` has the slots `order[bounds[i]:bounds[i + 1]]`, which are places among the rows sorted by class."""

    class_of_row: Ints
    order: Ints
    bounds: Ints

    @classmethod
    def fit(cls, columns: Ints, widths: Ints) -> "Slots":
        class_of_row, lengths, counts = _classify(columns, widths)
        sequences = _best_fit(lengths, counts, widths)
        sizes = np.bincount(sequences)
        order = sort_rows(len(sequences), lambda chunk: sequences[chunk], len(sizes), None)
        return cls(class_of_row, order, np.append(0, sizes.cumsum()))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def fill(self, columns: Ints, widths: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """The rows of all sequences, one after another, and their bounds."""
        # A small corpus has few equal rows to take each other's slots. Sharing evenly mixes it more, if it fits.
        if columns.shape[1] <= SMALL_CORPUS and (even := share_evenly(columns, len(self), widths, rng)):
            return even
        rows = sort_rows(len(self.order), lambda chunk: self.class_of_row[chunk], _MOST_CLASSES, rng)
        return rows[self.order], self.bounds


def _classify(columns: Ints, widths: Ints) -> tuple[Ints, Ints, Ints]:
    """Each row's class, and the lengths and rows of each class. The longest class is the first."""
    edges = [_edges(column, int(_MOST_CLASSES ** (1 / len(columns)))) for column in columns]
    cells = np.zeros(columns.shape[1], np.int16)
    for column, field_edges in zip(columns, edges, strict=True):
        for chunk in chunks(len(column)):
            cells[chunk] = cells[chunk] * len(field_edges) + map_lengths(field_edges.searchsorted, column[chunk])
    counts = np.bincount(cells)
    used = np.flatnonzero(counts)
    places = np.unravel_index(used, [len(each) for each in edges])
    lengths = np.stack([each[place] for each, place in zip(edges, places, strict=True)], axis=1)
    order = np.argsort(-(lengths / widths).max(axis=1), kind="stable")
    class_of_cell = np.zeros(len(counts), np.int16)
    class_of_cell[used[order]] = np.arange(len(used))
    return class_of_cell[cells], lengths[order], counts[used[order]]


def _edges(column: Ints, most: int) -> Ints:
    """At most `most` lengths to round up to. An empty row counts as one token."""
    lengths, rows = np.unique(np.maximum(column, 1, dtype=np.int32), return_counts=True)
    if len(lengths) <= most:
        return lengths if len(lengths) else np.ones(1, np.int32)
    # Rounding adds the fewest tokens where the density of edges is the square root of the density of rows.
    weights = np.sqrt(rows * np.diff(lengths, prepend=lengths[0] - 1)).cumsum()
    return np.unique(lengths[weights.searchsorted(np.arange(1, most + 1) / most * weights[-1])])


def _best_fit(lengths: Ints, counts: Ints, widths: Ints) -> Ints:
    """The sequence of each row, with the rows in order of class."""
    most_runs = 2 * len(counts) + 1
    room = np.zeros((len(widths), most_runs), np.int64)
    firsts, sizes = np.zeros((2, most_runs), np.int64)
    room[:, 0], sizes[0], runs = widths, counts.sum(), 1  # run 0 is the sequences that are still empty
    shares = widths.max() // widths[:, None]  # in whole numbers, which every machine adds alike
    placed = [np.zeros((3, 0), np.int64)]
    for length, count in zip(lengths[:, :, None], counts.tolist(), strict=True):
        fitting = np.flatnonzero((room[:, :runs] >= length).all(axis=0))
        fitting = fitting[(shares * room.take(fitting, axis=1)).sum(axis=0).argsort(kind="stable")]
        each = (room.take(fitting, axis=1) // length).min(axis=0)
        taken = (each * sizes[fitting]).cumsum()
        last = int(taken.searchsorted(count))
        # The class runs out in this run. Its sequences that take their fill, and one that takes less, become new runs.
        run, most = fitting.item(last), each.item(last)
        filled, rest = divmod(count - (taken.item(last - 1) if last else 0), most)
        takers, takes = fitting[:last].tolist(), each[:last].tolist()
        for size, rows in (filled, most), (1, rest):
            if size and rows:
                room[:, runs], firsts[runs], sizes[runs] = room[:, run], firsts[run], size
                firsts[run] += size
                sizes[run] -= size
                takers.append(runs)
                takes.append(rows)
                runs += 1
        if not sizes[run]:
            room[:, run] = 0
        placed.append(np.array([firsts[takers], sizes[takers], takes]))
        room[:, takers] -= length * placed[-1][2]
    firsts, sizes, takes = np.concatenate(placed, axis=1)
    return np.repeat(spans(firsts, sizes), np.repeat(takes, sizes))
