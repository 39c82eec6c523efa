"""Plans whole epochs, and what is left of one that was begun under other settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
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
from .policy import BatchingPolicy, NoRoom, RowKeys, key_column_of

# A shorter round would lose more to padding and to uneven steps than its order is worth.
_FEWEST_BATCHES = 8
_FEWEST_STEPS = 4
_FEWEST_PROBES, _MOST_PROBES, _ROWS_TO_PROBE = 2, 32, 1_000_000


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
        planned = self.plan.batch(step - self.first_step, rank)
        return planned._replace(rows=self.rows.take(planned.rows))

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
        self._key_column = key_column_of(policy)
        policy, keys = with_budget(policy, rows.longest), self._keys_in(0)
        if isinstance(policy, Packed):
            policy = policy._with_width_for(rows.longest, keys)
        self._new_planner = partial(
            Planner, policy=policy, world_size=world_size, seed=seed, shuffle=training, fields=rows.fields
        )
        self._rounds = _Rounds(rows.longest, keys, rows.cycle_starts, partial(self._new_planner, keep_all=not training))
        if rows.varies and getattr(policy, "share_prefixes", False) and not getattr(policy, "drop_last", False):
            self._rounds.lengthen(self._steps_for_any_epoch())
        self.steps = self._rounds.steps

    def plan(self, epoch: int) -> Segment:
        """Plan a whole epoch."""
        try:
            return self._plan_all(epoch, self._epoch_rows.of_epoch(epoch, self._seed))
        except NoRoom as error:  # a mix has drawn rows that share far less than in the epochs that were tried
            raise ValueError(f"{error}. Go on from the last checkpoint without share_prefixes.") from None

    def plan_rest(self, last: Segment, steps_done: int) -> Segment:
        """Plan what `last` has left after `steps_done` of its steps, to end on the same step as a whole epoch."""
        earlier, slots = last.history(steps_done), np.sort(last.plan.rows_from(steps_done))
        cycle_starts = np.searchsorted(slots, self._epoch_rows.cycle_starts).tolist()
        rest = _Rounds(*self._describe(last.rows[slots]), cycle_starts, partial(self._new_planner, keep_all=True))
        if rest.steps <= self.steps:
            plan, digest = rest.plan(last.epoch)
            first_step = self.steps - rest.steps
            return Segment(last.epoch, plan.renumber(slots), last.rows, self.settings, digest, first_step, earlier)
        # The rest would take more steps than the whole. So the whole is planned, and rows already seen become filler.
        try:
            whole = self._plan_all(last.epoch, last.rows)
        except NoRoom as error:
            raise ValueError(f"{error}. Finish this epoch with the batching, seed and ranks that began it.") from None
        return replace(whole, plan=whole.plan.keep(np.isin(np.arange(len(last.rows)), slots)), earlier=earlier)

    def _plan_all(self, epoch: int, rows: Ints) -> Segment:
        lengths, keys = self._describe(rows) if self._epoch_rows.varies else (None, None)
        plan, digest = self._rounds.plan(epoch, lengths, keys)
        return Segment(epoch, plan, rows, self.settings, digest)

    def _describe(self, rows: Ints) -> tuple[Ints, RowKeys | None]:
        return self._epoch_rows.lengths_of(rows), self._epoch_rows.keys_of(self._key_column, rows)

    def _keys_in(self, epoch: int) -> RowKeys | None:
        if self._key_column is None:
            return None
        return self._epoch_rows.keys_of(self._key_column, self._epoch_rows.of_epoch(epoch, self._seed))

    def _steps_for_any_epoch(self) -> int:
        """What a mix's rows share changes with the rows. The first epochs are tried, and their spread is the margin."""
        longest = self._epoch_rows.longest
        epochs = range(min(max(_ROWS_TO_PROBE // len(longest), _FEWEST_PROBES), _MOST_PROBES))
        steps = [self._new_planner(longest, shuffle=False, keys=self._keys_in(epoch)).steps for epoch in epochs]
        return 2 * max(steps) - min(steps) + max(steps) // 64


class _Rounds:
    """Plans a mix in consecutive rounds, since one plan over all of it would put the copies of a row in one batch.

    A round begins at each of `cycle_starts`, unless that would make it too short. A plain epoch is one round.
    """

    def __init__(
        self, lengths: Ints, keys: RowKeys | None, cycle_starts: Sequence[int], new_planner: Callable[..., Planner]
    ) -> None:
        whole = new_planner(lengths, keys=keys)
        self._starts = [0]
        # Rounds would each choose their own static shapes, each drop their last batch, or part rows that begin alike.
        if not any(getattr(whole.policy, each, False) for each in ("static_shapes", "drop_last", "share_prefixes")):
            fewest_steps = max(_FEWEST_STEPS, _FEWEST_BATCHES / whole.world_size)
            fewest_rows = len(lengths) * fewest_steps / max(whole.steps, 1)
            for start in cycle_starts:
                if start - self._starts[-1] >= fewest_rows and len(lengths) - start >= fewest_rows / _FEWEST_STEPS:
                    self._starts.append(start)
        self._planners = [whole]
        if self._starts[1:]:
            self._planners = [new_planner(part, keys=own) for part, own in self._by_round(lengths, keys)]
        self.steps = sum(planner.steps for planner in self._planners)

    def lengthen(self, steps: int) -> None:
        """Take at least this many steps."""
        self._planners[-1].steps += max(steps - self.steps, 0)
        self.steps = max(steps, self.steps)

    def plan(self, epoch: int, lengths: Ints | None = None, keys: RowKeys | None = None) -> tuple[Plan, str]:
        """The rounds as one plan, and the digest of them that checkpoints hold."""
        count = len(self._planners)
        by_round = [(None, None)] * count if lengths is None else self._by_round(lengths, keys)
        plans = [planner.plan(epoch * count + at, *by_round[at]) for at, planner in enumerate(self._planners)]
        digest = xxhash.xxh3_64_hexdigest("".join(plan.digest for plan in plans).encode())
        return Plan.join(plans, self._starts), digest

    def _by_round(self, lengths: Ints, keys: RowKeys | None) -> list[tuple[Ints, RowKeys | None]]:
        bounds = pairwise([*self._starts, len(lengths)])
        return [
            (lengths[start:stop], None if keys is None else keys.take(np.arange(start, stop))) for start, stop in bounds
        ]
