"""An epoch planned as consecutive rounds. A plain epoch has one; a mix has one for each cycle of a small corpus."""

import bisect
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from lightning_text_buckets.batching import Plan, PlannedBatch, Planner, worst_batches
from lightning_text_buckets.loading.examples import Array

# A shorter round would lose more to padding and to uneven steps than its order is worth.
_FEWEST_BATCHES = 8
_FEWEST_STEPS = 4


class RoundPlanner:
    """Plans each round apart, since a plan over all would put the copies of a row in one batch.

    Args:
        cycle_starts: The rows of ``lengths`` at which a new round is wanted. Rounds too short are joined.
    """

    def __init__(self, lengths: Array, cycle_starts: Sequence[int], new_planner: Callable[[Array], Planner]) -> None:
        whole = new_planner(lengths)
        self._edges = [0]
        # Rounds would each choose their own static shapes, or each drop their last batch.
        if not any(getattr(whole.policy, option, False) for option in ("static_shapes", "drop_last")):
            fewest_steps = max(_FEWEST_STEPS, _FEWEST_BATCHES / whole.world_size)
            fewest_rows = len(lengths) * fewest_steps / max(whole.steps, 1)
            for start in cycle_starts:
                if start - self._edges[-1] >= fewest_rows and len(lengths) - start >= fewest_rows / _FEWEST_STEPS:
                    self._edges.append(start)
        self._edges.append(len(lengths))
        self._planners = [whole] if len(self._edges) == 2 else list(map(new_planner, self._split(lengths)))
        self.steps = sum(planner.steps for planner in self._planners)

    def plan(self, epoch: int, lengths: Array | None = None) -> "RoundPlan":
        parts = [None] * len(self._planners) if lengths is None else self._split(lengths)
        turns = itertools.count(epoch * len(self._planners))
        plans = [planner.plan(next(turns), part) for planner, part in zip(self._planners, parts, strict=True)]
        return RoundPlan(plans, self._edges[:-1])

    def _split(self, lengths: Array) -> list[Array]:
        return np.split(lengths, self._edges[1:-1])


class RoundPlan:
    """Several plans, one after another, as one."""

    def __init__(self, plans: Sequence[Plan], first_rows: Sequence[int]) -> None:
        self._first_steps = [0, *itertools.accumulate(plan.steps for plan in plans[:-1])]
        self._rounds = list(zip(plans, self._first_steps, first_rows, strict=True))
        self.dropped = sum(plan.dropped for plan in plans)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest("".join(plan.digest for plan, _, _ in self._rounds).encode())

    def batch(self, step: int, rank: int) -> PlannedBatch:
        plan, first_step, first_row = self._rounds[bisect.bisect_right(self._first_steps, step) - 1]
        planned = plan.batch(step - first_step, rank)
        return planned._replace(rows=planned.rows + first_row) if first_row else planned

    def rows_from(self, step: int) -> Array:
        return np.concatenate(
            [
                plan.rows_from(min(max(step - first_step, 0), plan.steps)) + np.int64(first_row)
                for plan, first_step, first_row in self._rounds
            ]
        )

    def worst_batches(self) -> list[tuple[int, int]]:
        return [(first + step, rank) for plan, first, _ in self._rounds for step, rank in worst_batches(plan)]
