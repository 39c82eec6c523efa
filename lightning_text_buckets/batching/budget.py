"""The caps on a batch, and the greedy cut that fills batches up to them.

Every cap on padded size comes down to one number a row, its *capacity*: the most rows that a batch holding
it may have. A batch is within all those caps exactly when its size is at most its rows' least capacity.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from .arrays import Ints, chunks, map_lengths, round_up
from .fields import FieldNames, RowTooLong
from .groups import Groups

_UNBOUNDED = 2**31 - 1
_SAMPLE_ROWS = 50_000


@dataclass(frozen=True)
class Budget:
    """All the caps of a policy, resolved against a corpus's fields."""

    max_tokens: Sequence[int | None] = ()  # by field
    max_rows: int | None = None
    max_real_tokens: int | None = None
    quadratic_length: int | None = None
    row_multiple: int = 1
    width_multiple: int = 1

    def padded(self, lengths: Ints) -> Ints:
        """The width that lengths are padded to. It is never 0, which few models could take."""
        return round_up(np.maximum(lengths, 1, dtype=np.int64), self.width_multiple)

    def in_width_units(self, columns: Ints) -> Ints:
        """Lengths in units of `width_multiple`, so that rows which pad to one width count as equals."""
        if self.width_multiple == 1:
            return columns
        return -(-columns // min(self.width_multiple, np.iinfo(columns.dtype).max))

    def row_cost(self, widths: Ints) -> Ints:
        """What a row of this padded width takes from `max_tokens`, times `quadratic_length` if set."""
        return widths if self.quadratic_length is None else widths * (widths + self.quadratic_length)

    def cost_alone(self, length: int) -> int:
        """The least `max_tokens` that holds a row of this length."""
        return -(-int(self.row_cost(self.padded(np.array(length)))) // (self.quadratic_length or 1))

    def capacities(self, columns: Ints) -> Ints:
        capacities = np.full(columns.shape[1], min(self.max_rows or _UNBOUNDED, _UNBOUNDED), np.int32)
        for column, max_tokens in zip(columns, self.max_tokens, strict=False):
            if max_tokens is not None:
                for chunk in chunks(len(column)):
                    fitting = map_lengths(partial(self._rows_within, max_tokens), column[chunk])
                    np.minimum(capacities[chunk], fitting, out=capacities[chunk])
        return capacities

    def _rows_within(self, max_tokens: int, lengths: Ints) -> Ints:
        allowance = min(max_tokens * (self.quadratic_length or 1), 2**63 - 1)
        return np.minimum(allowance // self.row_cost(self.padded(lengths)), _UNBOUNDED).astype(np.int32)

    def mean_size(self, columns: Ints) -> float:
        """Roughly how many rows a full batch has, on average. A sample of the rows is enough to tell."""
        sample = columns[:, :: columns.shape[1] // _SAMPLE_ROWS + 1]
        shares = 1 / self.capacities(sample)
        if self.max_real_tokens is not None:
            shares = np.maximum(shares, sample.sum(axis=0) / self.max_real_tokens)
        return 1 / float(shares.mean()) if shares.size else 1.0

    def require_fit(self, columns: Ints, fields: FieldNames, option: str = "max_tokens") -> None:
        """Raise `RowTooLong` for the longest row, if it cannot even be a batch of its own."""
        if not columns.size:
            return

        def too_long(row: int, field: int, needed: int, cap: str) -> RowTooLong:
            label, length = fields.labels[field], int(columns[field, row])
            return RowTooLong(
                f"Row {row} has {length} tokens in field {label!r} and alone needs a budget of {needed}, "
                f"but {cap}. Raise that to at least {needed}, or truncate or drop long rows (max_length).",
                row,
                label,
                length,
            )

        for field, max_tokens in enumerate(self.max_tokens):
            row = int(columns[field].argmax())
            needed = self.cost_alone(int(columns[field, row]))
            if max_tokens is not None and needed > max_tokens:
                raise too_long(row, field, needed, f"{option} for that field is {max_tokens}")
        if self.max_real_tokens is not None:
            totals = columns.sum(axis=0)
            row = int(totals.argmax())
            if totals[row] > self.max_real_tokens:
                cap = f"max_real_tokens is {self.max_real_tokens}"
                raise too_long(row, int(columns[:, row].argmax()), int(totals[row]), cap)

    def cut(self, columns: Ints, capacities: Ints) -> Ints:
        """The bounds of batches that each take as many of the next rows as the caps allow."""
        count = len(capacities)
        ramp = np.arange(1, min(count, capacities.max(initial=0)) + 1, dtype=capacities.dtype)
        run_ends = np.append(np.flatnonzero(capacities[1:] != capacities[:-1]) + 1, count)
        real = None if self.max_real_tokens is None else np.append(0, columns.sum(axis=0).cumsum())
        bounds = [0]
        while (start := bounds[-1]) < count:
            reach = capacities.item(start)
            if real is not None:
                reach = min(
                    reach,
                    int(real.searchsorted(real.item(start) + self.max_real_tokens, "right")) - 1 - start,
                )
            elif start + 2 * reach < count and capacities.item(start + 2 * reach) == reach:
                # A large corpus is mostly long runs of one capacity. Their batches need no search.
                size = self._round_down(reach)
                last_start = run_ends.item(run_ends.searchsorted(start, "right")) - reach
                if last_start >= start:
                    bounds.extend(range(start + size, last_start + size + 1, size))
                    continue
            least = np.minimum.accumulate(capacities[start : start + reach])
            size = int(np.count_nonzero(least >= ramp[: len(least)]))
            bounds.append(count if start + size == count else start + self._round_down(size))
        return np.array(bounds)

    def _round_down(self, size: int) -> int:
        return size - size % self.row_multiple or size

    def is_full(self, columns: Ints, capacities: Ints) -> bool:
        """Whether a batch of these rows has no room for more like its last."""
        size = len(capacities)
        if size != self._round_down(size):
            return False
        grown = size + (self.row_multiple if size >= self.row_multiple else 1)
        real = int(columns.sum()) + (grown - size) * int(columns[:, -1].sum())
        return grown > capacities.min() or (self.max_real_tokens is not None and real > self.max_real_tokens)


def fill_batches(
    budget: Budget,
    rows: Ints,
    lengths: Ints,
    *,
    segments: Sequence[int] | None = None,
    capacities: Ints | None = None,
    drop_last: bool,
    rng: np.random.Generator | None,
) -> Groups:
    """Cut ordered rows into batches, none of which crosses a bound in `segments`.

    Each segment leaves one batch short. `drop_last` drops it, and with an `rng` moves it to a random place
    first: at the end of sorted rows it would hold the same longest rows in every epoch.
    """
    capacities = budget.capacities(lengths) if capacities is None else capacities
    bounds, short = [np.zeros(1, np.int64)], []
    for start, stop in pairwise((0, len(rows)) if segments is None else segments):
        if start == stop:
            continue
        cuts = start + budget.cut(lengths[:, start:stop], capacities[start:stop])
        if drop_last:
            last = len(cuts) - 2
            if rng is not None:
                last = int(rng.integers(last + 1))
                rest = slice(cuts[last], stop)
                backwards = budget.cut(lengths[:, rest][:, ::-1], capacities[rest][::-1])
                cuts = np.append(cuts[:last], stop - backwards[::-1])
            leftover = slice(cuts[last], cuts[last + 1])
            if not budget.is_full(lengths[:, leftover], capacities[leftover]):
                short.append(leftover.start)
        bounds.append(cuts[1:])
    groups = Groups(rows, lengths, np.concatenate(bounds))
    return groups.select(~np.isin(groups.bounds[:-1], short)) if short else groups
