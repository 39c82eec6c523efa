"""What a training split looks like, and what each policy would make of it."""

import math
import os
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_text_buckets.batching import (
    BatchingPolicy,
    Buckets,
    FixedSize,
    MaxTokens,
    Plan,
    Planner,
    SortedPool,
    step_efficiency,
)
from lightning_text_buckets.batching.arguments import whole_number
from lightning_text_buckets.batching.measures import shared_pairs
from lightning_text_buckets.datamodules.feeds import FeedOptions, make_feeds
from lightning_text_buckets.datamodules.preparation import Preparation, Split, Stage
from lightning_text_buckets.loading.examples import Array
from lightning_text_buckets.loading.feed import Run
from lightning_text_buckets.loading.rounds import RoundPlanner
from lightning_text_buckets.tokens.ragged import spans

if TYPE_CHECKING:
    from rich.console import RenderableType

_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class FieldSummary:
    """One field.

    Attributes:
        histogram: How many training rows have each length, from 0, after truncation.
        unknown: For each split, the share of its tokens that are unknown. Empty if the tokenizer has no such token.
    """

    histogram: list[int]
    unknown: dict[str, float]

    def length_at(self, share: float) -> int:
        """The least length that ``share`` of the rows do not exceed: 0.5 gives the median."""
        reached = np.cumsum(self.histogram)
        return int(np.searchsorted(reached, max(share * reached[-1], 1)))


@dataclass(frozen=True)
class PolicySummary:
    """One policy's first epoch.

    Attributes:
        step_efficiency: The share of real tokens among all that the ranks compute on or wait for.
        mate_repeat: The share of pairs of rows in one batch that meet again in the next epoch.
        largest_batch: The padded tokens of the largest batch, all fields added.
    """

    policy: BatchingPolicy
    steps: int
    step_efficiency: float
    mate_repeat: float
    largest_batch: int

    @property
    def name(self) -> str:
        """The policy as one would write it, without the options that have their defaults."""
        policy: Any = self.policy
        options = [each for each in fields(policy) if each.repr] if is_dataclass(policy) else []
        values = ((each.name, getattr(policy, each.name), each.default) for each in options)
        shown = ", ".join(f"{name}={value!r:.40}" for name, value, default in values if repr(value) != repr(default))
        return f"{type(policy).__name__}({shown})"


@dataclass(frozen=True, repr=False)
class Report:
    """What ``data.report()`` returns. Print it, or :meth:`plot` it.

    Attributes:
        rows: The rows of an epoch.
        dropped, truncated: Counts of training rows, by reason.
        policies: The DataModule's policy first, and last random batches that take as many steps.
    """

    rows: int
    world_size: int
    dropped: dict[str, int]
    truncated: dict[str, int]
    fields: dict[str, FieldSummary]
    policies: list[PolicySummary]

    @property
    def saving(self) -> str:
        """A sentence on how the DataModule's policy compares with random batches."""
        return _describe_saving(self.policies[0], self.policies[-1])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the lengths and the policies into an image file, such as ``report.png``."""
        from lightning_text_buckets.datamodules.report_plot import plot_report

        plot_report(self, path)

    def __rich__(self) -> "RenderableType":
        from lightning_text_buckets.datamodules.report_table import tabulate_report

        return tabulate_report(self)

    def __repr__(self) -> str:
        from lightning_text_buckets.datamodules.report_table import as_text

        return as_text(self)


def make_report(preparation: Preparation, options: FeedOptions, world_size: int) -> Report:
    """Plan two epochs under the DataModule's policy, and under the others at a like batch size."""
    trials = _Trials(preparation, options, world_size)
    chosen = trials.run(options.batching)
    budget = trials.like_budget(chosen)
    others = MaxTokens(budget), Buckets(max_tokens=budget), SortedPool(max_tokens=budget)
    policies = [chosen, *(trials.run(other) for other in others if other != chosen.policy), trials.random(chosen)]
    summaries = {
        name: FieldSummary(np.bincount(lengths).tolist(), _unknown_shares(preparation, name))
        for name, lengths in zip(trials.split.examples.fields, trials.lengths[0].T, strict=True)
    }
    split = trials.split
    return Report(len(split.selection), world_size, dict(split.dropped), dict(split.truncated), summaries, policies)


def saving_over_random(preparation: Preparation, options: FeedOptions, world_size: int) -> str:
    """:attr:`Report.saving` alone, which takes less planning."""
    trials = _Trials(preparation, options, world_size)
    chosen = trials.run(options.batching)
    return _describe_saving(chosen, trials.random(chosen))


class _Trials:
    """Plans the training split as its loader would, under any policy."""

    def __init__(self, preparation: Preparation, options: FeedOptions, world_size: int) -> None:
        whole_number("world_size", world_size, 1)
        preparation.training_source("A report", "give it a train split, or a sample of one, that is not streamed")
        make_feeds(preparation, "train", options, Run())  # which names the file and line of a row that cannot fit
        (self.split,) = preparation.splits("train")
        self.world_size, self.seed = world_size, options.seed
        selection = self.split.selection
        self.lengths = [
            self.split.examples.lengths(selection.rows(epoch, self.seed)) if selection.varies else selection.bounds
            for epoch in range(2)
        ]

    def run(self, policy: BatchingPolicy) -> PolicySummary:
        selection, names = self.split.selection, tuple(self.split.examples.fields)
        new_planner = partial(Planner, policy=policy, world_size=self.world_size, seed=self.seed, fields=names)
        planner = RoundPlanner(selection.bounds, selection.cycle_starts, new_planner)
        first, second = (self._plan(planner, epoch) for epoch in range(2))
        largest = int((first.sizes * first.widths.sum(axis=2)).max(initial=0))
        efficiency = step_efficiency(first, self.lengths[0])
        return PolicySummary(policy, first.steps, efficiency, self._mate_repeat(first, second), largest)

    def random(self, like: PolicySummary) -> PolicySummary:
        return self.run(FixedSize(self._mean_rows(like)))

    def like_budget(self, like: PolicySummary) -> int:
        """The policy's own budget, or else one that gives about as many steps."""
        longest = self.split.selection.bounds.max(axis=1)
        budget = getattr(like.policy, "max_tokens", None) or math.ceil(self._mean_rows(like) * longest.mean())
        return max(budget, int(longest.max()), 1)

    def _plan(self, planner: RoundPlanner, epoch: int) -> Plan:
        """The rounds of an epoch, joined into one plan that can be measured."""
        rounds = planner.plan(epoch, self.lengths[epoch] if self.split.selection.varies else None)
        table = np.zeros((planner.steps, self.world_size, 3 + len(self.split.examples.fields)), dtype=np.int64)
        start = 0
        for step, rank in np.ndindex(planner.steps, self.world_size):
            rows, size, widths = rounds.batch(step, rank)
            table[step, rank] = start, len(rows), size, *widths
            start += len(rows)
        return Plan(rounds.rows_from(0), table, rounds.dropped)

    def _mate_repeat(self, *plans: Plan) -> float:
        """Plans number an epoch's slots, and in a mix a slot holds another row each epoch."""
        first, second = (
            (self.split.selection.rows(epoch, self.seed)[plan.rows_from(0)], plan.counts.ravel())
            for epoch, plan in enumerate(plans)
        )
        return shared_pairs(first, second)

    def _mean_rows(self, summary: PolicySummary) -> int:
        return math.ceil(len(self.split.selection) / (max(summary.steps, 1) * self.world_size))


def _describe_saving(chosen: PolicySummary, random: PolicySummary) -> str:
    ratio = chosen.step_efficiency / random.step_efficiency if random.step_efficiency else 1.0
    waste = f"Padding and waiting take {1 - chosen.step_efficiency:.1%} of each step"
    against = f"against {1 - random.step_efficiency:.1%} with random batches"
    return f"{waste}, {against}" + (f", which compute on {ratio:.1f} times as many tokens." if ratio >= 1.05 else ".")


def _unknown_shares(preparation: Preparation, field: str) -> dict[str, float]:
    tokenizer = preparation.tokenizers[field]
    if tokenizer.unk_id in (None, tokenizer.eos_id):  # GPT-2 has one token for both, and knows every byte
        return {}
    stages: tuple[Stage, ...] = ("train", "val", "test")
    splits = (split for stage in stages for split in preparation.splits(stage))
    return {split.source.title: _share_of(tokenizer.unk_id, split, field) for split in splits}


def _share_of(token: int | None, split: Split, field: str) -> float:
    column, found = split.examples.fields[field], 0
    for first in range(0, len(split.rows), _ROWS_AT_ONCE):
        rows: Array = split.rows[first : first + _ROWS_AT_ONCE]
        found += int(np.count_nonzero(column.ids[spans(column.starts[rows], column.lengths[rows])] == token))
    return found / max(int(column.lengths[split.rows].sum()), 1)
