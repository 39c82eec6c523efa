"""Deals the units of a streamed corpus out to the ranks, from a cursor on which they all agree.

A cycle takes the units in a shuffled order, and a position counts through that order and on into later cycles. For
each buffer the ranks form lanes. A lane reads units that no other does, and its ranks take their rows in turn. While
there are units enough, each rank is a lane.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Bookmark(NamedTuple):
    """A place in the unit at a position. ``digest`` is a hash of the blocks before it, where that is known."""

    position: int
    rows_read: int = 0
    digest: str | None = None


class Cursor(NamedTuple):
    """How far a corpus has been read, by any number of ranks.

    Attributes:
        begun: The positions before this one are finished, but for those in ``unfinished``.
        held: For each rank, the position that it has open.
    """

    cycle: int
    begun: int = 0
    unfinished: tuple[Bookmark, ...] = ()
    held: tuple[int, ...] = ()


class LaneProgress(NamedTuple):
    """How many of its units a lane has finished, and how far it has come in the next."""

    finished: int = 0
    rows_read: int = 0
    digest: str | None = None


class Lanes:
    """The lanes of one corpus for one buffer.

    Args:
        units: The number of units in a cycle.
        wraps: Whether a lane that runs out of units goes on into the next cycle.
        most: The most lanes to form.

    Attributes:
        ranks: The ranks of each lane.
    """

    def __init__(self, cursor: Cursor, units: int, world_size: int, *, wraps: bool, most: int) -> None:
        self.cursor, self._units, self._wraps, self._world_size = cursor, units, wraps, world_size
        held = cursor.held if len(cursor.held) == world_size else (-1,) * world_size
        is_open = set(held)
        self._waiting = sorted(cursor.unfinished, key=lambda at: (at.position // units, at.position not in is_open, at))
        # Lanes form on the oldest cycle alone, or most ranks would come to read copies of the largest file at once.
        first = [self._bookmark(index).position for index in range(most)]
        self.ranks = _assign([each for each in first if each // units == first[0] // units], held)
        self._lane_of = {rank: lane for lane, ranks in enumerate(self.ranks) for rank in ranks}

    def lane_of(self, rank: int) -> int:
        return self._lane_of[rank]

    def bookmarks(self, lane: int) -> Iterator[Bookmark]:
        """Where a lane begins in each of its units."""
        every = map(self._bookmark, itertools.count(lane, len(self.ranks)))
        return every if self._wraps else itertools.takewhile(lambda at: at.position < self._units, every)

    def quota(self, lane: int, count: int, loads: Sequence[float]) -> int:
        """A lane's part of ``count`` rows, in proportion to the loads of its ranks."""
        totals = np.cumsum([0, *(sum(loads[rank] for rank in ranks) for ranks in self.ranks)])
        first, end = np.rint(totals[lane : lane + 2] / totals[-1] * count)
        return int(end - first)

    def shared_evenly(self, loads: Sequence[float]) -> Sequence[float]:
        """The load that each rank really has, since a lane's ranks take its rows in turn."""
        means = [sum(loads[rank] for rank in ranks) / len(ranks) for ranks in self.ranks]
        return [means[self._lane_of[rank]] for rank in range(self._world_size)]

    def advance(self, by_lane: Sequence[LaneProgress]) -> Cursor:
        """The cursor after each lane has come so far."""
        width, waiting = len(self.ranks), len(self._waiting)
        reached = [lane + width * progress.finished for lane, progress in enumerate(by_lane)]
        touched = (index - width * (not progress.rows_read) for index, progress in zip(reached, by_lane, strict=True))
        count, unfinished = max(waiting, max(touched) + 1), []
        for index in range(count):
            progress, bookmark = by_lane[index % width], self._bookmark(index)
            if index == reached[index % width] and progress.rows_read:
                unfinished.append(Bookmark(bookmark.position, progress.rows_read, progress.digest))
            elif index >= reached[index % width]:
                unfinished.append(bookmark)
        begun = self.cursor.begun + count - waiting
        cycles = min((each.position for each in unfinished), default=max(begun - 1, 0)) // self._units
        shift = cycles * self._units
        return Cursor(
            self.cursor.cycle + cycles,
            begun - shift,
            tuple(each._replace(position=each.position - shift) for each in unfinished),
            tuple(self._bookmark(reached[self._lane_of[rank]]).position - shift for rank in range(self._world_size)),
        )

    def _bookmark(self, index: int) -> Bookmark:
        fresh = index - len(self._waiting)
        return self._waiting[index] if fresh < 0 else Bookmark(self.cursor.begun + fresh)


def ends_cycle(cursor: Cursor, units: int) -> bool:
    return cursor.begun >= units and not cursor.unfinished


def _assign(positions: Sequence[int], held: Sequence[int]) -> list[list[int]]:
    """At least one rank for each position. A rank stays where it is if it can, as another must read up to there."""
    lanes: dict[int, list[int]] = {position: [] for position in positions}
    spare: list[int] = []
    for rank, position in enumerate(held):
        (lanes[position] if lanes.get(position) == [] else spare).append(rank)
    spare.sort(key=lambda rank: (held[rank] not in lanes, -rank))
    for ranks in lanes.values():
        if not ranks:
            ranks.append(spare.pop())
    in_turn = itertools.cycle(positions)
    for rank in spare:
        lanes[held[rank] if held[rank] in lanes else next(in_turn)].append(rank)
    return [sorted(ranks) for ranks in lanes.values()]
