"""Batches of a corpus whose lengths are all known: planned by the epoch, resumable on any number of ranks."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lightning_text_buckets.batching import (
    BatchingPolicy,
    PlannedBatch,
    Planner,
    describe_policy,
    restore_policy,
)
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.examples import Array, Examples
from lightning_text_buckets.loading.feed import Feed, Position, Run
from lightning_text_buckets.loading.prefetch import prefetch_batches
from lightning_text_buckets.loading.rounds import RoundPlan, RoundPlanner
from lightning_text_buckets.loading.selection import Selection


@dataclass(frozen=True)
class _Recipe:
    """What a plan depends on, beside the lengths and the epoch."""

    policy: BatchingPolicy
    seed: int
    world_size: int

    def describe(self) -> dict[str, Any]:
        return {"policy": describe_policy(self.policy), "seed": self.seed, "world_size": self.world_size}


@dataclass(frozen=True)
class _Leg:
    """A part of an epoch under one recipe. An epoch has one leg until it is resumed under another."""

    recipe: _Recipe
    epoch: int
    plan: RoundPlan
    rows: Array  # the row in each slot of the epoch
    first_step: int = 0
    slots: Array | None = None  # the slot for each row of the plan, where the plan covers only some
    unseen: Array | None = None  # by slot, where the plan covers more than is left
    earlier: tuple[dict[str, Any], ...] = ()

    def batch(self, step: int, rank: int) -> PlannedBatch:
        planned = self.plan.batch(step - self.first_step, rank)
        return PlannedBatch(self.rows.take(self._slots(planned.rows)), planned.size, planned.widths)

    def slots_after(self, steps_done: int) -> Array:
        return np.sort(self._slots(self.plan.rows_from(steps_done)))

    def history(self, steps_done: int) -> tuple[dict[str, Any], ...]:
        """The legs of this epoch so far, in plain values."""
        if not steps_done:
            return self.earlier
        return (*self.earlier, self.recipe.describe() | {"digest": self.plan.digest, "steps": steps_done})

    def _slots(self, planned: Array) -> Array:
        slots = planned if self.slots is None else self.slots[planned]
        return slots if self.unseen is None else slots[self.unseen[slots]]


class IndexedFeed(Feed):
    """Plans each epoch over a selection of tokenized rows, and gathers this rank's share."""

    def __init__(
        self,
        examples: Examples,
        selection: Selection,
        policy: BatchingPolicy,
        run: Run,
        *,
        seed: int,
        training: bool,
    ) -> None:
        super().__init__(run, training=training)
        self.examples = examples
        self.selection = selection
        self._policy = policy
        self._seed = seed
        self._planners: dict[int, RoundPlanner] = {}
        self._leg: _Leg | None = None

    @property
    def _recipe(self) -> _Recipe:
        return _Recipe(self._policy, self._seed, self.run.world_size)

    @property
    def rows(self) -> Selection:
        return self.selection

    def __len__(self) -> int:
        return self._planner(self._recipe).steps

    def batches(self, start: Position) -> Iterator[Batch]:
        return self._gather(self._current_leg(start.epoch), start.step)

    def rehearsal(self) -> Iterator[Batch]:
        for epoch in itertools.count():
            yield from self._gather(self._first_leg(self._recipe, epoch), 0)

    def worst_batches(self) -> list[Batch]:
        leg = self._first_leg(self._recipe, 0)
        mean_targets = self._mean_targets(leg)
        return [self.examples.collate(leg.batch(*place), mean_targets) for place in leg.plan.worst_batches()]

    def digest(self) -> str:
        """Identifies the first epoch's plan, which all ranks must share."""
        return self._current_leg(0).plan.digest

    def earliest_step(self, epoch: int) -> int:
        return self._leg.first_step if self._leg is not None and self._leg.epoch == epoch else 0

    def state_at(self, position: Position) -> dict[str, Any]:
        epoch, step = position
        if not step and (self._leg is None or self._leg.epoch != epoch):
            return {"epoch": epoch, "legs": []}
        leg = self._current_leg(epoch)
        return {"epoch": epoch, "legs": list(leg.history(step - leg.first_step))}

    def restore(self, state: dict[str, Any]) -> Position:
        epoch, saved_legs = state["epoch"], state["legs"]
        self._leg = leg = None
        steps_done = 0
        for saved in saved_legs:
            policy = restore_policy(saved["policy"], like=self._policy) or self._policy
            recipe = _Recipe(policy, saved["seed"], saved["world_size"])
            leg = self._first_leg(recipe, epoch) if leg is None else self._next_leg(leg, steps_done, recipe)
            steps_done = saved["steps"]
            if leg.plan.digest != saved["digest"]:
                warnings.warn(
                    f"The batches of epoch {epoch} are not those that the checkpoint was saved with (another "
                    "release of lightning-text-buckets or NumPy plans differently), so that epoch starts again.",
                    stacklevel=2,
                )
                return Position(epoch, 0)
        if leg is None:
            return Position(epoch, 0)
        if leg.recipe.describe() != self._recipe.describe():
            leg, steps_done = self._next_leg(leg, steps_done, self._recipe), 0
        self._leg = leg
        return Position(epoch, leg.first_step + steps_done)

    def _gather(self, leg: _Leg, first_step: int) -> Iterator[Batch]:
        rank, mean_targets = self.run.rank, self._mean_targets(leg)
        steps = range(max(first_step, leg.first_step), len(self))
        batches = (self.examples.collate(leg.batch(step, rank), mean_targets) for step in steps)
        return prefetch_batches(batches, pin=self.run.pins)

    def _mean_targets(self, leg: _Leg) -> float:
        whole_epoch_but_last = leg.plan.dropped and not leg.earlier
        rows = leg.rows[leg.slots_after(0)] if whole_epoch_but_last else leg.rows
        return self.examples.count_targets(rows) / (len(self) * leg.recipe.world_size)

    def _current_leg(self, epoch: int) -> _Leg:
        leg = self._leg
        if leg is None or leg.epoch != epoch or leg.recipe.world_size != self.run.world_size:
            self._leg = leg = None  # a large plan is freed before the next is made
            self._leg = leg = self._first_leg(self._recipe, epoch)
        return leg

    def _first_leg(self, recipe: _Recipe, epoch: int) -> _Leg:
        rows = self.selection.rows(epoch, recipe.seed)
        return _Leg(recipe, epoch, self._plan_all(recipe, epoch, rows), rows)

    def _next_leg(self, last: _Leg, steps_done: int, recipe: _Recipe) -> _Leg:
        """Plan what ``last`` left unseen, to end on the step on which a whole epoch would."""
        epoch, rows, earlier = last.epoch, last.rows, last.history(steps_done)
        slots = last.slots_after(steps_done)
        cycle_starts = np.searchsorted(slots, self.selection.cycle_starts).tolist()
        rest = self._new_planner(recipe, self.examples.lengths(rows[slots]), cycle_starts, keep_all=True)
        first_step = self._planner(recipe).steps - rest.steps
        if first_step >= 0:
            return _Leg(recipe, epoch, rest.plan(epoch), rows, first_step, slots=slots, earlier=earlier)
        # So little was seen that the rest packs no better than the whole: seen rows become filler.
        unseen = np.zeros(len(rows), dtype=bool)
        unseen[slots] = True
        return _Leg(recipe, epoch, self._plan_all(recipe, epoch, rows), rows, unseen=unseen, earlier=earlier)

    def _plan_all(self, recipe: _Recipe, epoch: int, rows: Array) -> RoundPlan:
        return self._planner(recipe).plan(epoch, self.examples.lengths(rows) if self.selection.varies else None)

    def _planner(self, recipe: _Recipe) -> RoundPlanner:
        is_current = recipe.policy is self._policy and recipe.seed == self._seed
        planners = self._planners if is_current else {}
        if recipe.world_size not in planners:
            slots = self.selection.bounds, self.selection.cycle_starts
            planners[recipe.world_size] = self._new_planner(recipe, *slots, keep_all=not self.training)
        return planners[recipe.world_size]

    def _new_planner(
        self, recipe: _Recipe, lengths: Array, cycle_starts: Sequence[int], *, keep_all: bool
    ) -> RoundPlanner:
        new_planner = partial(
            Planner,
            policy=recipe.policy,
            world_size=recipe.world_size,
            seed=recipe.seed,
            shuffle=self.training,
            fields=tuple(self.examples.fields),
            keep_all=keep_all,
        )
        return RoundPlanner(lengths, cycle_starts, new_planner)
