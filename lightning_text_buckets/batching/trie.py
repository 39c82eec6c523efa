"""Packs rows into sequences of a fixed width, so that those which begin alike lie together.

Take the trie of the rows, with only the forks that save enough to be worth a less random order. A branch that fits in
a sequence is never parted. A larger one fills sequences with its own branches, each beside one copy of its beginning,
and hands its last sequence up as a branch of its parent. One pass serves all the nodes of a level.
"""

from dataclasses import dataclass, replace

import numpy as np

from lightning_text_buckets.common.spans import spans

from .arrays import Ints, sort_rows
from .best_fit import Slots
from .groups import Groups
from .prefixes import Prefixes

# A fork counts if it saves this many tokens or a third of a row, and a sixteenth of what the row has left. Less is
# what texts have in common by chance, and sorting by it would put like texts, and like labels, in one batch.
_LONG_PREFIX, _SHARE_OF_ROW, _SHARE_OF_REST = 16, 3, 16
_MOST_GAP = 10  # a random order may leave one part in this many of a sequence empty
_BINS_IN_RUN = 256
_MOST_BEST_FITS = 8  # in a level, for the nodes that have that share of it, since each is a loop in Python


@dataclass(frozen=True, eq=False)
class _Level:
    """Nodes that fit in no sequence, and their branches, each of which is a range of the sorted rows.

    Attributes:
        depths: For each node, the tokens that all its rows share.
        bounds: Node `i` has the branches from `bounds[i]` up to `bounds[i + 1]`.
        nodes, starts, counts, sizes: For each branch, its node, its first row, its rows, and the tokens that it adds.
        large: The branches that fit in no sequence either, which are the nodes of the next level.
    """

    depths: Ints
    bounds: Ints
    nodes: Ints
    starts: Ints
    counts: Ints
    sizes: Ints
    large: Ints


class Trie:
    """The rows of one epoch, for sequences of one width."""

    def __init__(self, lengths: Ints, prefixes: Prefixes, width: int) -> None:
        self._width, (self._rows, self._prefixes) = width, prefixes.sorted()
        self._lengths = lengths.take(self._rows)
        is_whole_corpus = self._prefixes.common is prefixes.common
        self._moved = moved = None if is_whole_corpus else _copies_apart(prefixes.ranks.take(self._rows))
        if moved is None:
            self._levels = _levels(self._lengths, self._prefixes.common, width)
        else:
            self._levels = _levels(self._lengths.take(moved), self._prefixes.take(moved).shared(), width)

    def pack(self, rng: np.random.Generator, *, roughly: bool = False) -> Groups:
        """Each sequence as a group of its own, with its rows in sorted order. Packed `roughly`, they are less full."""
        sequences = self._sequences(0 if roughly else _MOST_BEST_FITS, rng)
        if self._moved is not None:
            sequences[self._moved] = sequences.copy()
        sizes = np.bincount(sequences)
        places = sort_rows(len(sequences), lambda chunk: sequences[chunk], len(sizes), None)
        bounds = np.append(0, sizes[sizes > 0].cumsum())
        shared = replace(self._prefixes, ranks=places).shared(bounds)
        return Groups(self._rows.take(places), self._lengths.take(places)[None], bounds, None, bounds, shared)

    def _sequences(self, best_fits: int, rng: np.random.Generator) -> Ints:
        """A number for each row's sequence. Bins are filled from the leaves up, and numbered from the root down."""
        packed, handed_up = [], np.zeros(0, np.int64)
        for level in reversed(self._levels):
            sizes = level.sizes.copy()
            sizes[level.large] = handed_up - level.depths[level.nodes[level.large]]
            bins = _fill_bins(sizes, level, self._width, best_fits, rng)
            last = np.maximum.reduceat(bins, level.bounds[:-1])
            if level is not self._levels[0]:
                handed_up = np.bincount(bins, sizes)[last].astype(np.int64) + level.depths
            packed.append((bins, last))
        if not packed:
            return np.zeros(0, np.int64)

        (bins, last), root = packed.pop(), self._levels[0]
        sequences, joined, count = bins.repeat(root.counts), bins[root.large], int(last[0]) + 1
        for level, (bins, last) in zip(self._levels[1:], reversed(packed), strict=True):
            numbers = np.arange(count, count := count + int(last.max()) + 1)
            numbers[last] = joined
            sequences[spans(level.starts, level.counts)] = numbers[bins].repeat(level.counts)
            joined = numbers[bins[level.large]]
        return sequences


def _copies_apart(ranks: Ints) -> Ints | None:
    """A mix may hold a row several times. Each further copy goes after all the rows, or they would share a batch."""
    if not (is_copy := ranks[1:] == ranks[:-1]).any():
        return None
    places = np.arange(len(ranks))
    copies = places - np.maximum.accumulate(places * np.append(True, ~is_copy))
    return sort_rows(len(ranks), lambda chunk: copies[chunk], int(copies.max()) + 1, None)


def _levels(lengths: Ints, shared: Ints, width: int) -> list[_Level]:
    """From the root down. `shared` is what each of the sorted rows has in common with the one before."""
    lengths = np.maximum(lengths, 1)
    levels, starts, counts = list[_Level](), np.zeros(min(len(lengths), 1), np.int64), np.array([len(lengths)])
    while len(starts):
        places, firsts = spans(starts, counts) if levels else slice(None), counts.cumsum() - counts
        own, common = lengths[places], shared[places].astype(np.int32)
        common[firsts] = own[firsts] - 1
        depths = np.minimum.reduceat(common, firsts)
        mean = (np.add.reduceat(own, firsts, dtype=np.int64) // counts).astype(np.int32)
        gains = np.maximum(np.clip(mean // _SHARE_OF_ROW, 1, _LONG_PREFIX), (mean - depths) // _SHARE_OF_REST)
        common[firsts] = depths
        forks = np.flatnonzero(common < (depths + gains).repeat(counts))
        bounds = np.append(forks.searchsorted(firsts), len(forks))
        nodes = np.arange(len(firsts), dtype=np.int32).repeat(np.diff(bounds))
        common[forks] = depths.repeat(np.diff(bounds))
        sizes = np.diff(_running_totals(own - common).take(edges := np.append(forks, len(own))))
        large = np.flatnonzero(sizes > (width - depths).repeat(np.diff(bounds)))
        starts, counts = forks + (starts - firsts).repeat(np.diff(bounds)), np.diff(edges)
        levels.append(_Level(depths, bounds, nodes, starts, counts, np.minimum(sizes, width).astype(np.int32), large))
        starts, counts = starts[large], counts[large]
    return levels


def _fill_bins(sizes: Ints, level: _Level, width: int, best_fits: int, rng: np.random.Generator) -> Ints:
    """A bin for each branch, beside others of its node: in random order, or by best fit where that leaves wide gaps."""
    rooms, bounds = width - level.depths, level.bounds
    totals = np.add.reduceat(sizes, bounds[:-1], dtype=np.int64)
    gaps = np.add.reduceat(np.square(sizes, dtype=np.int64), bounds[:-1]) // (2 * totals)  # at the end of a mean bin
    is_large = (totals > 2 * rooms) & (totals * best_fits >= totals.sum())
    coarse = np.flatnonzero(is_large & (gaps > np.minimum(level.depths, rooms // _MOST_GAP)))

    bins = np.zeros(len(sizes), np.int32) if len(coarse) == len(rooms) else _next_fit(sizes, level, rooms, rng)
    count = int(bins.max()) + 1
    for node in coarse.tolist():
        own, room = slice(bounds[node], bounds[node + 1]), rooms[node : node + 1]
        branches, ends = Slots.fit(sizes[None, own], room).fill(sizes[None, own], room, rng)
        bins[own][branches] = np.arange(count, count := count + len(ends) - 1, dtype=np.int32).repeat(np.diff(ends))
    return bins


def _next_fit(sizes: Ints, level: _Level, rooms: Ints, rng: np.random.Generator) -> Ints:
    """Shuffle each node's branches, and begin a bin wherever the next has no room. Long runs are cut side by side."""
    order = sort_rows(len(sizes), lambda chunk: level.nodes[chunk], len(rooms), rng)
    before = _running_totals(sizes.take(order))
    reach = rooms.astype(np.int64) * _BINS_IN_RUN
    runs = -(-np.diff(before[level.bounds]) // reach)
    nodes = np.arange(len(rooms)).repeat(runs)
    starts = before.searchsorted(before[level.bounds[nodes]] + spans(np.zeros_like(runs), runs) * reach[nodes], "right")
    starts, stops, rooms = starts - 1, np.append(starts[1:] - 1, len(sizes)), rooms[nodes]
    begins_bin = np.zeros(len(sizes), np.int32)
    while len(starts):
        begins_bin[starts] = 1
        starts = before.searchsorted(before[starts] + rooms, "right") - 1
        if not (going := starts < stops).all():
            starts, stops, rooms = starts[going], stops[going], rooms[going]
    bins = np.empty(len(sizes), np.int32)
    bins[order] = begins_bin.cumsum(out=begins_bin) - 1
    return bins


def _running_totals(values: Ints) -> Ints:
    """The sum of the values before each place, and last the sum of all."""
    totals = np.zeros(len(values) + 1, np.int64)
    totals[1:] = values
    return totals.cumsum(out=totals)
