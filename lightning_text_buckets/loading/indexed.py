"""Batches of a split whose lengths are all known: planned by the epoch, and resumable on any number of ranks."""

import itertools
from collections.abc import Iterator
from typing import Any

from lightning_text_buckets.batching import BatchingPolicy, describe_policy, restore_policy, worst_batches
from lightning_text_buckets.batching.epochs import EpochPlanner, Segment
from lightning_text_buckets.batching.mixing import EpochRows
from lightning_text_buckets.common.states import refuse_other_batches
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.feed import Feed, Position, Run
from lightning_text_buckets.loading.sources import BatchSource


class IndexedFeed(Feed):
    """Plans each epoch over the rows of a source, and loads this rank's share."""

    def __init__(
        self,
        source: BatchSource,
        rows: EpochRows,
        policy: BatchingPolicy,
        run: Run,
        *,
        seed: int,
        training: bool,
    ) -> None:
        super().__init__(rows, run, training=training)
        self._source, self._epoch_rows = source, rows
        self._policy, self._seed = policy, seed
        self._planners: dict[int, EpochPlanner] = {}
        self._segment: Segment | None = None

    def __len__(self) -> int:
        return self._planner.steps

    def batches(self, start: Position) -> Iterator[Batch]:
        return self._gather(self._segment_of(start.epoch), start.step)

    def trial_batches(self) -> Iterator[Batch]:
        for epoch in itertools.count():
            yield from self._gather(self._planner.plan(epoch), 0)

    def worst_batches(self) -> list[Batch]:
        segment = self._planner.plan(0)
        mean_weight = self._mean_weight(segment)
        planned = (segment.batch(step, rank) for step, rank in worst_batches(segment.plan))
        return [self._source.load(batch, 0, mean_weight) for batch in planned]

    def digest(self) -> str:
        """Identifies the first epoch's plan, which all ranks must share."""
        return self._segment_of(0).digest

    def earliest_step(self, epoch: int) -> int:
        return self._segment.first_step if self._segment is not None and self._segment.epoch == epoch else 0

    def state_at(self, position: Position) -> dict[str, Any]:
        epoch, step = position
        if not step and (self._segment is None or self._segment.epoch != epoch):
            return {"epoch": epoch, "legs": []}
        segment = self._segment_of(epoch)
        return {"epoch": epoch, "legs": list(segment.history(max(step - segment.first_step, 0)))}

    def restore(self, state: dict[str, Any]) -> Position:
        """Plan each saved segment of the epoch again, which tells the rows that are left."""
        epoch, steps_done = state["epoch"], 0
        self._segment = segment = None
        for saved in state["legs"]:  # the stored format's name for segments
            planner = self._planner_that_made(saved)
            segment = planner.plan(epoch) if segment is None else planner.plan_rest(segment, steps_done)
            steps_done = saved["steps"]
            if segment.digest != saved["digest"]:
                refuse_other_batches(f"epoch {epoch}", "that epoch")
                return Position(epoch, 0)
        if segment is None:
            return Position(epoch, 0)
        if segment.settings != self._planner.settings:
            segment, steps_done = self._planner.plan_rest(segment, steps_done), 0
        self._segment = segment
        return Position(epoch, segment.first_step + steps_done)

    @property
    def _planner(self) -> EpochPlanner:
        world_size = self.run.world_size  # which changes if the process group starts after the loader is made
        if world_size not in self._planners:
            self._planners[world_size] = self._new_planner(self._policy, self._seed, world_size)
        return self._planners[world_size]

    def _planner_that_made(self, saved: dict[str, Any]) -> EpochPlanner:
        policy = restore_policy(saved["policy"], like=self._policy) or self._policy
        settings = {"policy": describe_policy(policy), "seed": saved["seed"], "world_size": saved["world_size"]}
        is_current = settings == self._planner.settings
        return self._planner if is_current else self._new_planner(policy, saved["seed"], saved["world_size"])

    def _new_planner(self, policy: BatchingPolicy, seed: int, world_size: int) -> EpochPlanner:
        return EpochPlanner(self._epoch_rows, policy, seed=seed, world_size=world_size, training=self.training)

    def _segment_of(self, epoch: int) -> Segment:
        segment = self._segment
        if segment is None or segment.epoch != epoch or segment.plan.world_size != self.run.world_size:
            self._segment = segment = None  # a large plan is freed before the next is made
            self._segment = segment = self._planner.plan(epoch)
        return segment

    def _gather(self, segment: Segment, first_step: int) -> Iterator[Batch]:
        rank, mean_weight = self.run.rank, self._mean_weight(segment)
        steps = range(max(first_step, segment.first_step), len(self))
        planned = (segment.batch(step, rank) for step in steps)
        return self._source.load_all(planned, segment.epoch, mean_weight, pin=self.run.pins)

    def _mean_weight(self, segment: Segment) -> float:
        """The weight of an average batch of the whole epoch, which leaves out the rows that ``drop_last`` does."""
        drops = segment.plan.dropped and not segment.earlier
        rows = segment.rows[segment.plan.rows_from(0)] if drops else segment.rows
        return self._source.total_weight(rows) / (len(self) * segment.plan.world_size)
