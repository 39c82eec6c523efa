"""Every rank's batches for one epoch."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_text_buckets.common.spans import spans

from .arrays import Ints, distinct


class PlannedBatch(NamedTuple):
    """One rank's batch in one step."""

    rows: NDArray[np.int64]
    """The real rows. Empty for a batch of filler alone."""
    size: int
    """Rows in the tensor, filler included, or sequences if the batch is packed. At least 1."""
    widths: tuple[int, ...]
    """The padded width of each field. At least 1."""
    sequence_bounds: NDArray[np.int64] | None = None
    """None for a padded batch. In a packed one, sequence `i` holds `rows[bounds[i]:bounds[i + 1]]` end to end, in
    every field. None of these is empty. If they are fewer than `size`, the sequences after them are filler."""
    shared: NDArray[np.int64] | None = None
    """None unless prefixes are shared. For each row, how many of its first tokens are those of the row before it in
    its sequence. The sequence holds only the rest of the row."""


class Plan:
    """The batches of one epoch, by step and rank. `Planner.plan` makes it.

    Attributes:
        steps: Steps in the epoch, the same for every rank.
        world_size: The number of ranks.
        dropped: Rows that `drop_last` left out.
        packed: Whether the rows of a batch lie end to end in sequences.
        shared_tokens: The tokens of rows that are not computed, since another row has them.
        counts: Real rows in each batch, `[steps, world_size]`.
        sizes: Rows in each batch with its filler, or sequences if packed, `[steps, world_size]`.
        widths: Padded widths, `[steps, world_size, fields]`.
    """

    def __init__(
        self, rows: Ints, batches: Ints, dropped: int, sequence_bounds: Ints | None = None, shared: Ints | None = None
    ) -> None:
        """`batches[step, rank]` is a batch's start in `rows`, its count, its size, and then its widths.

        `sequence_bounds` has each place in `rows` at which a packed sequence starts or ends, ascending. `shared`
        has a number for each of `rows`, as `PlannedBatch` does.
        """
        batches.flags.writeable = False
        self._rows, self._batches, self._sequence_bounds, self._shared = rows, batches, sequence_bounds, shared
        self.shared_tokens = 0 if shared is None else int(shared.sum())
        self.packed = sequence_bounds is not None
        self.steps: int = batches.shape[0]
        self.world_size: int = batches.shape[1]
        self.dropped = dropped
        self.counts, self.sizes, self.widths = batches[..., 1], batches[..., 2], batches[..., 3:]

    @classmethod
    def join(cls, plans: Sequence["Plan"], first_rows: Sequence[int]) -> "Plan":
        """The plans one after another. Each numbers its rows from 0, and `first_rows` says which row that is."""
        if len(plans) == 1:
            return plans[0]
        rows = np.concatenate([plan._rows + np.int64(first) for plan, first in zip(plans, first_rows, strict=True)])
        batches = np.concatenate([plan._batches for plan in plans])
        starts = np.cumsum([0, *(len(plan._rows) for plan in plans[:-1])])
        batches[..., 0] += np.repeat(starts, [plan.steps for plan in plans])[:, None]
        bounds = [
            plan._sequence_bounds[1:] + start
            for plan, start in zip(plans, starts, strict=True)
            if plan._sequence_bounds is not None
        ]
        dropped, shared = sum(plan.dropped for plan in plans), [plan._shared for plan in plans]
        assert all(each is None for each in shared), "rows that share prefixes are planned at once"
        return cls(rows, batches, dropped, np.hstack([0, *bounds]) if bounds else None)

    def __repr__(self) -> str:
        return f"<Plan of {self.steps} steps on {self.world_size} ranks>"

    def batch(self, step: int, rank: int) -> PlannedBatch:
        """What `rank` loads in `step`."""
        start, count, size, *widths = self._batches[step, rank].tolist()
        bounds = self._sequence_bounds
        if bounds is not None:
            bounds = bounds[bounds.searchsorted(start) : bounds.searchsorted(start + count, "right")] - start
        shared = None if self._shared is None else self._shared[start : start + count].astype(np.int64)
        return PlannedBatch(self._rows[start : start + count].astype(np.int64), size, tuple(widths), bounds, shared)

    def rows_from(self, step: int) -> NDArray[np.int64]:
        """The real rows of all ranks from `step` on, in order of step and then rank."""
        starts, counts = self._batches[step:, :, 0].ravel(), self.counts[step:].ravel()
        return self._rows[spans(starts, counts)].astype(np.int64)

    def renumber(self, rows: Ints) -> "Plan":
        """A copy with `rows[n]` in the place of each row `n`."""
        return Plan(rows[self._rows], self._batches, self.dropped, self._sequence_bounds, self._shared)

    def reorder(self, steps: list[int]) -> "Plan":
        """A copy with its steps in another order."""
        return Plan(self._rows, self._batches[steps], self.dropped, self._sequence_bounds, self._shared)

    def keep(self, wanted: NDArray[np.bool_]) -> "Plan":
        """A copy that keeps its shapes, with filler in the place of each row that is not `wanted`."""
        kept = wanted[self._rows]
        kept_before, batches = np.append(0, kept.cumsum()), self._batches.copy()
        starts = self._batches[..., 0]
        batches[..., 0], batches[..., 1] = kept_before[starts], kept_before[starts + self.counts] - kept_before[starts]
        bounds = None if self._sequence_bounds is None else distinct(kept_before[self._sequence_bounds])
        if (shared := self._shared) is not None:  # a row takes the least that any did since the last row that is kept
            after = np.append(0, np.flatnonzero(kept) + 1)
            shared = np.minimum.reduceat(shared[: after[-1]], after[:-1])
        return Plan(self._rows[kept], batches, self.dropped, bounds, shared)

    @cached_property
    def digest(self) -> str:
        """A short fingerprint. Where two are equal, so are the plans' batches and their order."""
        digest = hashlib.sha256(repr(self._batches.shape).encode())
        digest.update(self._batches.tobytes())
        digest.update(np.ascontiguousarray(self._rows).data)
        if self._sequence_bounds is not None:
            digest.update(self._sequence_bounds.tobytes())
        return digest.hexdigest()[:16]
