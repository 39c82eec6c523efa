"""Packs rows into sequences of a fixed width, so that those which begin alike lie together.

Take the trie of the rows, with only the forks that save enough to be worth a less random order. A branch that fits in
a sequence is never parted. A larger one fills sequences with its own branches, each beside one copy of its beginning,
and hands its last sequence up as a branch of its parent. One pass serves all the nodes of a level.
"""

from dataclasses import dataclass

import numpy as np

from lightning_text_buckets.common.spans import spans

from .arrays import Ints, sort_rows
from .best_fit import Slots
from .prefixes import Prefixes

# A fork counts if it saves this many tokens or a third of a row, and a sixteenth of what the row has left. Less is
# what texts have in common by chance, and sorting by it would put like texts, and like labels, in one batch.
_LONG_PREFIX, _SHARE_OF_ROW, _SHARE_OF_REST = 16, 3, 16
_MOST_GAP = 10  # a random order may leave one part in this many of a sequence empty
_MOST_BEST_FITS = 8  # in a level, since each is a loop in Python


@dataclass(frozen=True, eq=False)
class _Level:
    """Nodes that fit in no sequence, and their branches, each of which is a range of the sorted rows.

    Attributes:
        depths: For each node, the tokens that all its rows share.
        nodes, starts, counts: For each branch, its node, its first row and its number of rows.
        tokens: For each branch, the tokens of its trie, from the root on.
    """

    depths: Ints
    nodes: Ints
    starts: Ints
    counts: Ints
    tokens: Ints


class Trie:
    """The rows of one epoch, for sequences of one width."""

    def __init__(self, lengths: Ints, prefixes: Prefixes, width: int) -> None:
        self._width, self._sorted = width, prefixes.order()
        self._moved = _copies_apart(prefixes.ranks.take(self._sorted))
        rows = self._sorted if self._moved is None else self._sorted[self._moved]
        self._levels = _levels(np.maximum(lengths.take(rows), 1), prefixes.take(rows).shared(), width)

    def pack(self, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """The rows of all sequences, one after another and each in sorted order, and their bounds."""
        packed, handed_up = [], np.zeros(0, np.int64)
        for level in reversed(self._levels):
            tokens = level.tokens.copy()
            tokens[tokens > self._width] = handed_up
            sizes = tokens - level.depths[level.nodes]
            bins = _fill_bins(sizes, level.nodes, level.depths, self._width, rng)
            last = np.maximum.reduceat(bins, level.nodes.searchsorted(np.arange(len(level.depths))))
            handed_up = np.bincount(bins, sizes)[last].astype(np.int64) + level.depths
            packed.append((bins, last))

        sequences, count, joined = np.empty(len(self._sorted), np.int64), 0, None
        for level, (bins, last) in zip(self._levels, reversed(packed), strict=True):
            numbers = np.arange(count, count := count + int(last.max()) + 1)
            if joined is None:
                sequences = np.repeat(numbers[bins], level.counts)
            else:
                numbers[last] = joined
                sequences[spans(level.starts, level.counts)] = np.repeat(numbers[bins], level.counts)
            joined = numbers[bins[level.tokens > self._width]]
        if self._moved is not None:
            sequences[self._moved] = sequences.copy()
        sizes = np.bincount(sequences)
        order = sort_rows(len(sequences), lambda chunk: sequences[chunk], count, None)
        return self._sorted.take(order), np.append(0, sizes[sizes > 0].cumsum())


def _copies_apart(ranks: Ints) -> Ints | None:
    """A mix may hold a row several times. Each further copy goes after all the rows, or they would share a batch."""
    if (is_new := np.diff(ranks, prepend=-1) > 0).all():
        return None
    places = np.arange(len(ranks))
    copies = places - np.maximum.accumulate(places * is_new)
    return sort_rows(len(ranks), lambda chunk: copies[chunk], int(copies.max()) + 1, None)


def _levels(lengths: Ints, shared: Ints, width: int) -> list[_Level]:
    """From the root down. `shared` is what each of the sorted rows has in common with the one before."""
    whole, added = (np.append(0, each.cumsum(dtype=np.int64)) for each in (lengths, lengths - shared))
    levels, starts, counts = [], np.zeros(min(len(lengths), 1), np.int64), np.array([len(lengths)])
    while len(starts):
        places, firsts = spans(starts, counts), counts.cumsum() - counts
        common = shared.take(places)
        common[firsts] = lengths[starts] - 1
        depths = np.minimum.reduceat(common, firsts).astype(np.int64)
        mean = (whole[starts + counts] - whole[starts]) // counts
        gains = np.maximum(np.clip(mean // _SHARE_OF_ROW, 1, _LONG_PREFIX), (mean - depths) // _SHARE_OF_REST)
        common[firsts] = 0
        forks = np.flatnonzero(common < np.repeat(depths + gains, counts))
        nodes = np.repeat(np.arange(len(firsts)), np.diff(forks.searchsorted(firsts), append=len(forks)))
        starts, counts = places[forks], np.diff(forks, append=len(places))
        tokens = added[starts + counts] - added[starts] + shared[starts]
        levels.append(_Level(depths, nodes, starts, counts, tokens))
        starts, counts = starts[tokens > width], counts[tokens > width]
    return levels


def _fill_bins(sizes: Ints, nodes: Ints, depths: Ints, width: int, rng: np.random.Generator) -> Ints:
    """A bin for each branch, beside others of its node: in random order, or by best fit where that leaves wide gaps."""
    rooms, bounds = width - depths, nodes.searchsorted(np.arange(len(depths) + 1))
    totals = np.add.reduceat(sizes, bounds[:-1])
    gaps = np.add.reduceat(np.square(sizes), bounds[:-1]) // (2 * totals)  # on average, at the end of a bin
    coarse = np.flatnonzero((gaps > np.minimum(depths, rooms // _MOST_GAP)) & (totals > 2 * rooms))
    coarse = coarse[np.argsort(-totals[coarse], kind="stable")[:_MOST_BEST_FITS]]

    bins = np.zeros(len(sizes), np.int64) if len(coarse) == len(depths) else _next_fit(sizes, nodes, bounds, rooms, rng)
    count = int(bins.max()) + 1
    for node in coarse.tolist():
        own = slice(bounds[node], bounds[node + 1])
        columns, room = sizes[None, own].astype(np.int32), rooms[node : node + 1]
        branches, ends = Slots.fit(columns, room).fill(columns, room, rng)
        bins[own][branches] = np.repeat(np.arange(count, count := count + len(ends) - 1), np.diff(ends))
    return bins


def _next_fit(sizes: Ints, nodes: Ints, bounds: Ints, rooms: Ints, rng: np.random.Generator) -> Ints:
    """Shuffle each node's branches, and begin a bin wherever the next has no room."""
    order = sort_rows(len(sizes), lambda chunk: nodes[chunk], len(rooms), rng)
    ends = np.append(0, sizes.take(order).cumsum())
    following = np.minimum(ends.searchsorted(ends[:-1] + rooms[nodes], "right") - 1, bounds[1:][nodes])
    firsts = [0]
    while firsts[-1] < len(sizes):
        firsts.append(following.item(firsts[-1]))
    bins = np.empty(len(sizes), np.int64)
    bins[order] = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
    return bins
