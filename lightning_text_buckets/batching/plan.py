"""Every rank's batches for one epoch."""

import hashlib
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import Ints


class PlannedBatch(NamedTuple):
    """One rank's batch in one step."""

    rows: NDArray[np.int64]
    """The real rows. Empty for a batch of filler alone."""
    size: int
    """Rows in the tensor, filler included. At least 1."""
    widths: tuple[int, ...]
    """The padded width of each field. At least 1."""


class Plan:
    """The batches of one epoch, by step and rank. `Planner.plan` makes it.

    Attributes:
        steps: Steps in the epoch, the same for every rank.
        world_size: The number of ranks.
        dropped: Rows that `drop_last` left out.
        counts: Real rows in each batch, `[steps, world_size]`.
        sizes: Rows in each batch with its filler, `[steps, world_size]`.
        widths: Padded widths, `[steps, world_size, fields]`.
    """

    def __init__(self, rows: Ints, table: Ints, dropped: int) -> None:
        """`table[step, rank]` is a batch's start in `rows`, its count, its size, and then its widths."""
        table.flags.writeable = False
        self._rows, self._table = rows, table
        self.steps: int = table.shape[0]
        self.world_size: int = table.shape[1]
        self.dropped = dropped
        self.counts, self.sizes, self.widths = table[..., 1], table[..., 2], table[..., 3:]

    def __repr__(self) -> str:
        return f"<Plan of {self.steps} steps on {self.world_size} ranks>"

    def batch(self, step: int, rank: int) -> PlannedBatch:
        """What `rank` loads in `step`."""
        start, count, size, *widths = self._table[step, rank].tolist()
        return PlannedBatch(self._rows[start : start + count].astype(np.int64), size, tuple(widths))

    def rows_from(self, step: int) -> NDArray[np.int64]:
        """The real rows of all ranks from `step` on, in order of step and then rank."""
        starts, counts = self._table[step:, :, 0].ravel(), self.counts[step:].ravel()
        places = np.repeat(starts - (counts.cumsum() - counts), counts)
        places += np.arange(len(places))
        return self._rows[places].astype(np.int64)

    @cached_property
    def digest(self) -> str:
        """A short fingerprint. Where two are equal, so are the plans' batches and their order."""
        digest = hashlib.sha256(repr(self._table.shape).encode())
        digest.update(self._table.tobytes())
        digest.update(np.ascontiguousarray(self._rows).data)
        return digest.hexdigest()[:16]
