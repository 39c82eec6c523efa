"""Windows: a long row becomes several that fit, and that cover all of its tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.corpus import Block
from lightning_text_buckets.store.columns import Strings, TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.store.values import Values
from lightning_text_buckets.tokens.base import BadRow, Side
from lightning_text_buckets.tokens.joined import fair_shares


class _Slices(NamedTuple):
    """What each window takes of each run of its row, as places in the whole column.

    A slice is the first to have the tokens from ``new_starts`` on, and has most context for those from
    ``central_starts`` to ``central_stops``.
    """

    starts: Array
    stops: Array
    new_starts: Array
    central_starts: Array
    central_stops: Array


@dataclass(frozen=True)
class Windows:
    """The windows of some rows, in order. A row that fits is its own window.

    Attributes:
        column: The windows' tokens, with every value that the whole rows' tokens had.
        rows: For each window, the number of its row.
        whole_lengths: For each window, the length of its row.
        sources: For each token of ``column``, its place in the whole rows' ids.
    """

    column: TokenColumn
    rows: Array
    whole_lengths: Array
    sources: Array
    _slices: _Slices

    @classmethod
    def cut(
        cls,
        whole: TokenColumn,
        max_length: int | None,
        overlap: int = 0,
        breaks: Array | None = None,
        truncation_side: Side | None = None,
    ) -> "Windows":
        """Fill each window, and begin the next one ``overlap`` tokens before its end.

        Args:
            whole: Rows whose value ``parts`` is 0 for the tokens that each window repeats, and else numbers the texts.
                Texts share the room evenly, but for what a short one leaves, and pass through the windows in step.
            breaks: A mask of the tokens at which a window may begin. A longer stretch than fits is cut anywhere.
            truncation_side: Gives each row one window, and counts the tokens on this side of it as lost.
        """
        runs = _Runs.of(whole)
        rooms = runs.rooms(max_length)
        counts, starts, stops = runs.slices(rooms, overlap, breaks, truncation_side)
        windows_of_row = np.ones(len(runs.of_row), np.int64)
        np.maximum.at(windows_of_row, runs.rows, counts)
        rows = np.repeat(np.arange(len(windows_of_row)), windows_of_row)
        numbers = spans(np.zeros_like(windows_of_row), windows_of_row)

        runs_in = runs.of_row[rows]
        run = spans((runs.of_row.cumsum() - runs.of_row)[rows], runs_in)
        number, of = np.repeat(numbers, runs_in), np.repeat(windows_of_row[rows], runs_in)
        step = number * counts[run] // of
        at = (counts.cumsum() - counts)[run] + step
        is_owner = (runs.parts[run] > 0) & ((number - 1) * counts[run] // of < step)
        slices = _owned(starts, stops, at, step, counts[run], is_owner)

        sizes = slices.stops - slices.starts
        sources, lengths = spans(slices.starts, sizes), Ragged(sizes, sizes).merge(runs_in).lengths
        lost = whole.full_lengths - (lengths if truncation_side else whole.lengths)
        column = TokenColumn(
            whole.ids[sources],
            lengths.cumsum() - lengths,
            lengths.astype(np.int32),
            (lengths + lost[rows] * (numbers == 0)).astype(np.int32),
            whole.empty[rows],
            {name: values[sources] for name, values in whole.values.items()},
        )
        return cls(column, rows, whole.full_lengths[rows], sources, slices)

    @cached_property
    def counts(self) -> Array:
        """For each window, how many its row has."""
        return np.bincount(self.rows)[self.rows]

    @cached_property
    def first(self) -> Array:
        """A mask of the tokens of text that no earlier window has."""
        return self._between(self._slices.new_starts, self._slices.stops)

    @cached_property
    def central(self) -> Array:
        """A mask that has each token of text once: in the window where its nearer edge is farthest away."""
        return self._between(self._slices.central_starts, self._slices.central_stops)

    def sums(self, per_token: Array) -> Array:
        """For each window, the sum of its tokens' whole numbers or truth values."""
        return Ragged(per_token, per_token).merge(self.column.lengths).lengths.astype(np.int32)

    def take(self, per_row: Any) -> Any:
        """A column of a table, with each row's value once for each of its windows."""
        if isinstance(per_row, Strings):
            return Strings.from_arrow(per_row.lists.take(self.rows))
        if isinstance(per_row, Values):
            return Values.of(per_row.cells.take(self.rows), per_row.types[self.rows])
        return per_row.take(self.rows) if isinstance(per_row, Ragged) else per_row[self.rows]

    def table(
        self,
        field: str,
        block: Block,
        targets: Array,
        columns: Mapping[str, Any] | None = None,
        *,
        values: Mapping[str, Array] | None = None,
        share_weight: bool = False,
        **masks: Mapping[str, Array],
    ) -> ExampleTable:
        """What ``Task.encode`` returns. ``targets``, ``columns`` and the table's masks have an item for each window.

        Args:
            values: Values for each token, which add to those of ``column`` or replace them.
            share_weight: Whether the windows of a row weigh together what the row would, as suits a label for the row.
        """
        kept = {name: each for name, each in {**self.column.values, **(values or {})}.items() if name != "parts"}
        columns = {**(columns or {}), "input_rows": self.rows, f"whole {field}": self.whole_lengths}
        if share_weight:
            columns["weights"] = (1 / self.counts).astype(np.float32)
        fields = {field: replace(self.column, values=kept)}
        return ExampleTable(fields, targets, columns, lambda window: block.locate(int(self.rows[window])), **masks)

    def _between(self, starts: Array, stops: Array) -> Array:
        own = self._slices
        sizes = np.stack([starts - own.starts, stops - starts, own.stops - stops], axis=1).ravel()
        return np.repeat(np.tile([False, True, False], len(starts)), sizes)


class _Runs(NamedTuple):
    """The stretches of tokens that belong to one row and one part. ``of_row`` has how many each row has."""

    starts: Array
    lengths: Array
    rows: Array
    parts: Array
    of_row: Array

    @classmethod
    def of(cls, whole: TokenColumn) -> "_Runs":
        parts = whole.values["parts"]
        begins = np.append(True, parts[1:] != parts[:-1])[: len(parts)]
        begins[whole.starts[whole.lengths > 0]] = True
        starts = np.flatnonzero(begins)
        rows = np.searchsorted(whole.lengths.cumsum(), starts, side="right")
        of_row = np.bincount(rows, minlength=len(whole.lengths))
        return cls(starts, np.diff(starts, append=len(parts)), rows, parts[starts], of_row)

    def rooms(self, max_length: int | None) -> Array:
        """The most tokens of each run that a window holds."""
        if max_length is None:
            return self.lengths
        is_text, count = self.parts > 0, len(self.of_row)
        fixed = np.bincount(self.rows, self.lengths * ~is_text, count).astype(np.int64)
        texts = np.bincount(self.rows[is_text], minlength=count)
        if (is_full := fixed + texts > max_length).any():
            row = int(is_full.argmax())
            raise BadRow(
                f"max_length={max_length} leaves no room beside the {fixed[row]} tokens that each window repeats", row
            )
        places = self.rows[is_text], spans(np.zeros_like(texts), texts)
        sizes, rooms = np.zeros((count, texts.max(initial=0)), np.int64), self.lengths.copy()
        sizes[places] = self.lengths[is_text]
        rooms[is_text] = fair_shares(sizes, max_length - fixed)[places]
        return rooms

    def slices(self, rooms: Array, overlap: int, breaks: Array | None, side: Side | None) -> tuple[Array, Array, Array]:
        """How many slices each run has, and where all of them start and stop."""
        counts = np.ones(len(rooms), np.int64)
        if side is not None:
            starts = self.starts + (self.lengths - rooms) * (side == "left")
            return counts, starts, starts + rooms
        is_long, found = self.lengths > rooms, list[tuple[int, int]]()
        for run in np.flatnonzero(is_long).tolist():
            start, stop, room = int(self.starts[run]), int(self.starts[run] + self.lengths[run]), int(rooms[run])
            places: Sequence[int] = range(start, stop + 1)
            if breaks is not None:
                places = [start, *(np.flatnonzero(breaks[start:stop]) + start).tolist(), stop]
            own = list(_slide(start, stop, room, overlap if overlap < room else room // 2, places))
            counts[run] = len(own)
            found += own
        bounds = np.repeat(np.stack([self.starts, self.starts + self.lengths], axis=1), counts, axis=0)
        bounds[np.repeat(is_long, counts)] = np.reshape(found, (-1, 2))
        return counts, bounds[:, 0], bounds[:, 1]


def _slide(start: int, end: int, room: int, overlap: int, breaks: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Slices that cover the tokens from ``start`` to ``end``."""
    covered = start
    while covered < end:
        stop = breaks[bisect_right(breaks, start + room) - 1]
        if stop <= covered:  # the next word does not fit behind the overlap
            start = covered
            last = breaks[bisect_right(breaks, start + room) - 1]
            stop = last if last > start else start + room
        yield start, stop
        start, covered = min(breaks[bisect_left(breaks, max(stop - overlap, start + 1))], stop), stop


def _owned(starts: Array, stops: Array, at: Array, step: Array, steps: Array, is_owner: Array) -> _Slices:
    """The slices ``at``, each of which is number ``step`` of its run. One that is no owner has nothing of its own."""
    middles = (stops + np.roll(starts, -1) + 1) // 2
    own = (
        np.where(step > 0, stops[at - 1], starts[at]),
        np.where(step > 0, middles[at - 1], starts[at]),
        np.where(step < steps - 1, middles[at], stops[at]),
    )
    return _Slices(starts[at], stops[at], *(np.where(is_owner, each, stops[at]) for each in own))
