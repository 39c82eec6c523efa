"""Runs a user's own policy, and checks what it returns."""

from collections.abc import Iterable

import numpy as np

from .arrays import Ints, gather
from .groups import Groups
from .policy import BatchingPolicy, Grouper


class CustomGrouper(Grouper):
    def __init__(self, policy: BatchingPolicy) -> None:
        self._policy = policy

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        count = columns.shape[1]
        returned = self._policy.group(columns.T.astype(np.int64, order="C"), rng) if count else []
        if not isinstance(returned, Iterable):
            raise self._error(f"returned {returned!r}")
        batches = [batch for batch in map(np.asarray, returned) if batch.size]
        for batch in batches:
            if batch.ndim != 1 or batch.dtype.kind not in "iu":
                raise self._error(f"one batch has shape {list(batch.shape)} and type {batch.dtype}")
        rows = np.concatenate([np.empty(0, np.int64), *batches], dtype=np.int64)
        if (outside := rows[(rows < 0) | (rows >= count)]).size:
            raise self._error(f"it returned row {outside[0]}, and rows go from 0 to {count - 1}")
        times = np.bincount(rows, minlength=count)
        if (wrong := np.flatnonzero(times != 1)).size:
            raise self._error(f"row {wrong[0]} appears {times[wrong[0]]} times (rows at fault: {len(wrong)})")
        return Groups(rows, gather(columns, rows), np.cumsum([0, *map(len, batches)]))

    def _error(self, fault: str) -> ValueError:
        return ValueError(
            f"{type(self._policy).__name__}.group must return a sequence of one-dimensional integer arrays "
            f"that hold every row exactly once, but {fault}"
        )
