"""Plans whole epochs, and what is left of one that was begun under other settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xxhash

from .arrays import Ints
from .default_budget import with_budget
from .description import describe_policy
from .mixing import EpochRows
from .packed import Packed
from .plan import Plan, PlannedBatch
from .planner import Planner
from .policy import BatchingPolicy

# A shorter round would lose more to padding and to uneven steps than its order is worth.
_FEWEST_BATCHES = 8
_FEWEST_STEPS = 4


@dataclass(frozen=True)
class Segment:
    """The steps of an epoch from `first_step` on. An epoch is one segment, until it is resumed under other settings.

    Attributes:
        plan: The batches, which hold slots of the epoch.
        rows: The row in each slot.
        settings: The policy, the seed and the number of ranks, in plain values.
        digest: Tells whether a later run plans the same batches.
        earlier: The `history` of the segments before this one.
    """

    epoch: int
    plan: Plan
    rows: Ints
    settings: dict[str, Any]
    digest: str
    first_step: int = 0
    earlier: tuple[dict[str, Any], ...] = ()

    def batch(self, step: int, rank: int) -> PlannedBatch:
        """What `rank` loads in a step of the epoch."""
        rows, size, widths, sequence_bounds = self.plan.batch(step - self.first_step, rank)
        return PlannedBatch(self.rows.take(rows), size, widths, sequence_bounds)

    def history(self, steps_done: int) -> tuple[dict[str, Any], ...]:
        """Plain values from which the rows that are left after `steps_done` steps can be found again."""
        this = self.settings | {"digest": self.digest, "steps": steps_done}
        return (*self.earlier, this) if steps_done else self.earlier


class EpochPlanner:
    """Plans the epochs of a split under one policy, seed and number of ranks.

    Attributes:
        steps: The number of steps in every epoch.
    """

    def __init__(self, rows: EpochRows, policy: BatchingPolicy, *, seed: int, world_size: int, training: bool) -> None:
        self._epoch_rows, self._seed = rows, seed
        self.settings = {"policy": describe_policy(policy), "seed": seed, "world_size": world_size}
        policy = with_budget(policy, rows.longest)
        if isinstance(policy, Packed):
            policy = policy._with_width_for(rows.longest)
        self._new_planner = partial(
            Planner, policy=policy, world_size=world_size, seed=seed, shuffle=training, fields=rows.fields
        )
        self._rounds = _Rounds(rows.longest, rows.cycle_starts, partial(self._new_planner, keep_all=not training))
        self.steps = self._rounds.steps

    def plan(self, epoch: int) -> Segment:
        """Plan a whole epoch."""
        return self._plan_all(epoch, self._epoch_rows.of_epoch(epoch, self._seed))

    def plan_rest(self, last: Segment, steps_done: int) -> Segment:
        """Plan what `last` has left after `steps_done` of its steps, to end on the same step as a whole epoch."""
        earlier, slots = last.history(steps_done), np.sort(last.plan.rows_from(steps_done))
        cycle_starts = np.searchsorted(slots, self._epoch_rows.cycle_starts).tolist()
        rest = _Rounds(
            self._epoch_rows.lengths_of(last.rows[slots]), cycle_starts, partial(self._new_planner, keep_all=True)
        )
        if rest.steps <= self.steps:
            plan, digest = rest.plan(last.epoch)
            first_step = self.steps - rest.steps
            return Segment(last.epoch, plan.renumber(slots), last.rows, self.settings, digest, first_step, earlier)
        # The rest would take more steps than the whole. So the whole is planned, and rows already seen become filler.
        whole = self._plan_all(last.epoch, last.rows)
        return replace(whole, plan=whole.plan.keep(np.isin(np.arange(len(last.rows)), slots)), earlier=earlier)

    def _plan_all(self, epoch: int, rows: Ints) -> Segment:
        plan, digest = self._rounds.plan(epoch, self._epoch_rows.lengths_of(rows) if self._epoch_rows.varies else None)
        return Segment(epoch, plan, rows, self.settings, digest)


class _Rounds:
    """Plans a mix in consecutive rounds, since one plan over all of it would put the copies of a row in one batch.

    A round begins at each of `cycle_starts`, unless that would make it too short. A plain epoch is one round.
    """

    def __init__(self, lengths: Ints, cycle_starts: Sequence[int], new_planner: Callable[[Ints], Planner]) -> None:
        whole = new_planner(lengths)
        self._starts = [0]
        # Rounds would each choose their own static shapes, or each drop their last batch.
        if not any(getattr(whole.policy, option, False) for option in ("static_shapes", "drop_last")):
            fewest_steps = max(_FEWEST_STEPS, _FEWEST_BATCHES / whole.world_size)
            fewest_rows = len(lengths) * fewest_steps / max(whole.steps, 1)
            for start in cycle_starts:
                if start - self._starts[-1] >= fewest_rows and len(lengths) - start >= fewest_rows / _FEWEST_STEPS:
                    self._starts.append(start)
        self._planners = list(map(new_planner, np.split(lengths, self._starts[1:]))) if self._starts[1:] else [whole]
        self.steps = sum(planner.steps for planner in self._planners)

    def plan(self, epoch: int, lengths: Ints | None = None) -> tuple[Plan, str]:
        """The rounds as one plan, and the digest of them that checkpoints hold."""
        count = len(self._planners)
        by_round = [None] * count if lengths is None else np.split(lengths, self._starts[1:])
        plans = [planner.plan(epoch * count + at, by_round[at]) for at, planner in enumerate(self._planners)]
        digest = xxhash.xxh3_64_hexdigest("".join(plan.digest for plan in plans).encode())
        return Plan.join(plans, self._starts), digest
