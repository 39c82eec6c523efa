"""Plans a training split as its loader would, under several policies."""

import math

import numpy as np

from lightning_text_buckets.batching import (
    BatchingPolicy,
    Buckets,
    FixedSize,
    MaxTokens,
    SortedPool,
    mate_repeat,
    step_efficiency,
)
from lightning_text_buckets.batching.default_budget import USUAL_BUDGET
from lightning_text_buckets.batching.epochs import EpochPlanner
from lightning_text_buckets.batching.measures import distinct_shapes
from lightning_text_buckets.batching.no_repeats import NoRepeats
from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.prepare.pipeline import Pipeline
from lightning_text_buckets.prepare.unknown_tokens import unknown_id
from lightning_text_buckets.report.findings import FieldSummary, PolicySummary, describe_saving
from lightning_text_buckets.report.report import Report
from lightning_text_buckets.report.sharing import shareable_share
from lightning_text_buckets.store.table import Selection

_ROWS_AT_ONCE = 1 << 16


class Comparison:
    """The user's policy, and others at a like batch size."""

    def __init__(self, pipeline: Pipeline, policy: BatchingPolicy, seed: int, world_size: int) -> None:
        self._pipeline, self._seed, self._world_size = pipeline, seed, whole_number("world_size", world_size)
        ((split, self._selection, self._rows),) = pipeline.prepare("train")
        rows = self._rows.of_epoch(0, seed)
        self._lengths = self._rows.lengths_of(rows)
        self._chosen = self._summarize(policy)
        self._rows_per_batch = math.ceil(len(self._rows) / (max(self._chosen.steps, 1) * world_size))
        self._random = self._summarize(FixedSize(self._rows_per_batch))
        self._shareable = 0.0
        if self._chosen.shared is None:
            collator, budget = pipeline.collator("train", split, seed), getattr(policy, "max_tokens", None)
            self._shareable = shareable_share(self._selection.table, rows, collator, budget or USUAL_BUDGET)

    def saving(self) -> str:
        return describe_saving(self._chosen, self._random, self._shareable)

    def report(self) -> Report:
        # The policy's own budget, or else one that gives about as many steps.
        longest, policy = self._rows.longest.max(axis=1), self._chosen.policy
        budget = getattr(policy, "max_tokens", None) or math.ceil(self._rows_per_batch * longest.mean())
        budget = max(budget, int(longest.max()), 1)
        others = MaxTokens(budget), Buckets(max_tokens=budget), SortedPool(max_tokens=budget)
        is_free = not isinstance(policy, NoRepeats)  # rows that are each other's negatives must not go by length
        policies = [
            self._chosen,
            *(self._summarize(each) for each in others if is_free and each != policy),
            self._random,
        ]
        table, rows = self._selection.table, self._rows.of_epoch(0, self._seed)
        rows = rows[table.pieces(rows) == 0]
        fields = {
            name: FieldSummary(np.bincount(table.whole_lengths(name)[rows]).tolist(), self._unknown_shares(name))
            for name in table.fields
        }
        dropped, truncated = dict(self._selection.dropped), dict(self._selection.truncated)
        lost = self._selection.lost.total()
        return Report(len(rows), self._world_size, dropped, truncated, fields, policies, lost, self._shareable)

    def _summarize(self, policy: BatchingPolicy) -> PolicySummary:
        planner = EpochPlanner(self._rows, policy, seed=self._seed, world_size=self._world_size, training=True)
        first, second = planner.plan(0), planner.plan(1)
        # Plans hold slots, and in a mix a slot holds another row each epoch.
        repeat = mate_repeat(first.plan.renumber(first.rows), second.plan.renumber(second.rows))
        largest = int((first.plan.sizes * first.plan.widths.sum(axis=2)).max(initial=0))
        efficiency = step_efficiency(first.plan, self._lengths)
        shared = None
        if getattr(policy, "share_prefixes", False):
            shared = first.plan.shared_tokens / int(self._lengths[first.plan.rows_from(0)].sum())
        return PolicySummary(policy, planner.steps, efficiency, repeat, largest, distinct_shapes(first.plan), shared)

    def _unknown_shares(self, field: str) -> dict[str, float]:
        if (unknown := unknown_id(self._pipeline.tokenizers[field])) is None:
            return {}
        names: tuple[SplitName, ...] = ("train", "val", "test")
        prepared = (each for name in names for each in self._pipeline.prepare(name))
        return {split.title: _share_of(unknown, selection, field) for split, selection, _ in prepared}


def _share_of(token: int, selection: Selection, field: str) -> float:
    column, found = selection.table.fields[field], 0
    for first in range(0, len(selection.rows), _ROWS_AT_ONCE):
        rows = selection.rows[first : first + _ROWS_AT_ONCE]
        found += int(np.count_nonzero(column.ids[spans(column.starts[rows], column.lengths[rows])] == token))
    return found / max(int(column.lengths[selection.rows].sum()), 1)
