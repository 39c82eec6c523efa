"""Random steps in which no two rows share a key, on any rank: for a loss that sets each row against all the others.

The rows are shuffled and cut into steps. A row that repeats a key in its step then changes places with a random row
of another step, where that adds no repeat. To find the best such steps is to colour a graph, so the search ends when
it stalls, and the loss must mask what it leaves.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.common.frozen import loggable
from lightning_text_buckets.common.spans import spans

from .arrays import Ints, gather, row_numbers
from .budget import Budget
from .groups import Groups
from .policy import BuiltInPolicy, Fitting, Grouper

TEXT_KEYS = "text_keys"  # a ragged column of numbers
_FEWEST_TRIES = 8192  # exchanges weighed in a round, over all rows that are to move
_PATIENCE = 12  # rounds that do not bring the repeats under `_PROGRESS` of what they were
_PROGRESS = 0.95


@loggable
@dataclass(frozen=True)
class NoRepeats(BuiltInPolicy):
    """Random batches of `batch_size` rows, with no key of the table's column `text_keys` twice in a step.

    A key that more rows have than there are steps falls where it may.

    Args:
        batch_size: Rows in a batch, per rank. The last step shares what is left among the ranks.
    """

    batch_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(whole_number, "batch_size")

    @property
    def key_column(self) -> str:
        return TEXT_KEYS

    def _fit(self, fitting: Fitting) -> Grouper:
        return _NoRepeatsGrouper(self.batch_size, fitting, fitting.keys)


class _NoRepeatsGrouper(Grouper):
    count_varies = False
    makes_steps = True

    def __init__(self, batch_size: int, fitting: Fitting, keys: Any) -> None:
        self.budget = Budget(max_rows=batch_size)
        self._batch_size, self._fitting, self._keys = batch_size, fitting, keys

    def for_rows(self, columns: Ints, keys: Any) -> Grouper:
        return _NoRepeatsGrouper(self._batch_size, self._fitting, keys)

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        ranks, rows = self._fitting.world_size, row_numbers(columns.shape[1])
        step_size = self._batch_size * ranks
        if self._fitting.shuffle:
            rng.shuffle(rows)
        if self._fitting.drop_last:
            rows = rows[: len(rows) - len(rows) % step_size]
        steps = np.arange(len(rows)) // step_size
        if len(rows) > step_size and self._keys is not None:
            steps = _SharedKeys(self._keys.take(rows), int(steps[-1]) + 1).separate(steps, rng)
        # The loss is the same whichever rank has a row, so they are dealt to and fro by length, for equal work.
        rows = rows[np.lexsort((gather(columns, rows).sum(axis=0), steps))]
        lap, seat = np.divmod(np.arange(len(rows)) % step_size, ranks)
        batches = np.sort(steps) * ranks + np.where(lap % 2, ranks - 1 - seat, seat)
        rows = rows[batches.argsort(kind="stable")]
        return Groups(rows, gather(columns, rows), np.append(0, np.bincount(batches).cumsum()))


class _SharedKeys:
    """The keys that several rows have, and that there are enough steps to keep apart."""

    def __init__(self, keys: Any, steps: int) -> None:
        count = len(keys.lengths)
        numbers = np.unique(keys.values, return_inverse=True)[1]
        pairs = np.sort(np.repeat(np.arange(count), keys.lengths) * len(numbers) + numbers)
        rows, numbers = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], max(len(numbers), 1))
        copies = np.bincount(numbers)[numbers]
        is_shared = (copies > 1) & (copies <= steps)
        self._rows, self._codes = rows[is_shared], numbers[is_shared] * steps  # plus a step, a key in that step
        self._counts = np.bincount(self._rows, minlength=count)
        self._starts = self._counts.cumsum() - self._counts

    def separate(self, steps: Ints, rng: np.random.Generator) -> Ints:
        """The step of each row after the exchanges. Every step keeps its size."""
        best, fewest, stalled = steps, len(self._rows) + 1, 0
        while stalled < _PATIENCE:
            shuffled = rng.permutation(len(self._rows))  # so that any of a key's copies may be the one that stays
            codes = (self._codes + steps[self._rows])[shuffled]
            order = codes.argsort(kind="stable")
            placed = codes[order]
            repeats = self._rows[shuffled[order[np.diff(placed, prepend=-1) == 0]]]
            stalled = 0 if len(repeats) < _PROGRESS * fewest else stalled + 1
            if len(repeats) < fewest:
                best, fewest = steps, len(repeats)
            if not fewest:
                break
            steps = self._exchanged(steps, np.unique(repeats), placed, rng)
        return best

    def _exchanged(self, steps: Ints, movers: Ints, placed: Ints, rng: np.random.Generator) -> Ints:
        """Each mover takes the best of some random partners, unless that would add a repeat."""
        tries = max(max(_FEWEST_TRIES, len(steps) // 4) // len(movers), 2)
        rows, partners = movers.repeat(tries), rng.integers(len(steps), size=len(movers) * tries)
        added = self._added(rows, steps[rows], steps[partners], placed)
        added += self._added(partners, steps[partners], steps[rows], placed)
        chosen = np.arange(len(movers)) * tries + added.reshape(-1, tries).argmin(axis=1)
        chosen = chosen[added[chosen] <= 0]
        pairs = np.column_stack([rows[chosen], partners[chosen]])
        is_first_use = np.zeros(pairs.size, bool)
        is_first_use[np.unique(pairs, return_index=True)[1]] = True
        pairs, steps = pairs[is_first_use.reshape(-1, 2).all(axis=1)], steps.copy()
        steps[pairs] = steps[pairs[:, ::-1]]
        return steps

    def _added(self, rows: Ints, source: Ints, target: Ints, placed: Ints) -> Any:
        """The repeats that each row would add in its target step, less those that it would end in its source."""
        counts = self._counts[rows]
        codes, moves = self._codes[spans(self._starts[rows], counts)], np.arange(len(rows)).repeat(counts)
        here, there, padded = codes + source[moves], codes + target[moves], np.append(placed, -1)
        meets = padded[placed.searchsorted(there)] == there
        leaves = padded[placed.searchsorted(here) + 1] == here
        return np.bincount(moves, meets.astype(float) - leaves, len(rows))
