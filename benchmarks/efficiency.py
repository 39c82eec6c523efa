"""Step efficiency, steps and mate repeat of our policies beside other samplers, on public corpora.

    python -m benchmarks.efficiency [--data ../shared] [--ranks 8] [--plot docs/efficiency.png]

The transformers and lhotse samplers are the real ones. fairseq's method is written out here: sort by source and
then target, with ties broken once for all epochs, and cut greedily. Samplers of a fixed batch size get the size
that gives fairseq's number of batches, and the sum of a row's fields as its length. All are scored by the same
code, from the rows that they yield.
"""

import argparse
import warnings
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from pathlib import Path

import numpy as np
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from matplotlib.figure import Figure
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from lightning_text_buckets.batching import Buckets, MaxTokens, Planner, SortedPool
from lightning_text_buckets.batching.measures import shared_pairs

BUDGETS = {"scitldr": 4096, "ntrex": 2048, "banking77": 1024, "goemotions": 2048}


@dataclass
class Task:
    """Each sampler below turns a task and an epoch into steps, and a step is a list of each rank's rows."""

    lengths: np.ndarray
    max_tokens: int
    ranks: int

    def __post_init__(self):
        self.fairseq_batches = fairseq_batches(self.lengths, self.max_tokens)
        self.batch_size = -(-len(self.lengths) // len(self.fairseq_batches))

    def area(self, rows):
        return len(rows) * self.lengths[rows].max(axis=0, initial=0).sum()


def fairseq_batches(lengths, max_tokens):
    order = np.random.default_rng(0).permutation(len(lengths))
    for column in lengths.T[::-1]:
        order = order[np.argsort(column[order], kind="stable")]
    batches, width = [[]], 0
    for row, length in zip(order.tolist(), lengths[order].max(axis=1).tolist(), strict=True):
        width = max(width, length)
        if (len(batches[-1]) + 1) * width > max_tokens:
            batches.append([])
            width = length
        batches[-1].append(row)
    return batches


def runs_of(size, items):
    return [items[start : start + size] for start in range(0, len(items), size)]


def random_batches(task, epoch):
    rows = np.random.default_rng(epoch).permutation(len(task.lengths)).tolist()
    return runs_of(task.ranks, runs_of(task.batch_size, rows))


def group_by_length(task, epoch):
    # As in transformers' Trainer, ranks take batches in turn.
    generator = torch.Generator().manual_seed(epoch)
    sampler = LengthGroupedSampler(task.batch_size, lengths=task.lengths.sum(axis=1).tolist(), generator=generator)
    return runs_of(task.ranks, runs_of(task.batch_size, list(sampler)))


def batch_rebalance(task, epoch):
    lengths, step_rows = task.lengths.sum(axis=1).tolist(), task.batch_size * task.ranks
    samplers = [
        BatchRebalanceSampler(lengths, step_rows, task.ranks, grad_accum=1, rank=rank, drop_last=False)
        for rank in range(task.ranks)
    ]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return list(zip(*samplers, strict=True))


def lhotse_buckets(task, epoch):
    # lhotse batches by duration, so a row becomes a cut that lasts as long as its longest field.
    longest = task.lengths.max(axis=1).tolist()
    cuts = CutSet.from_cuts(MonoCut(str(row), 0, length, channel=0) for row, length in enumerate(longest))

    def batches_of(rank):
        sampler = DynamicBucketingSampler(
            cuts, max_duration=task.max_tokens, num_buckets=30, shuffle=True, world_size=task.ranks, rank=rank
        )
        sampler.set_epoch(epoch)
        return [[int(cut.id.split("_")[0]) for cut in batch] for batch in sampler]  # repeats end in "_dup"

    return list(zip_longest(*map(batches_of, range(task.ranks)), fillvalue=[]))


def fairseq(task, epoch):
    order = np.random.default_rng(epoch).permutation(len(task.fairseq_batches))
    return runs_of(task.ranks, [task.fairseq_batches[batch] for batch in order])


def fairseq_dealt_by_cost(task, epoch):
    return runs_of(task.ranks, sorted(task.fairseq_batches, key=task.area, reverse=True))


def ours(policy):
    def sampler(task, epoch):
        plan = Planner(task.lengths, policy(max_tokens=task.max_tokens), world_size=task.ranks).plan(epoch)
        return [[plan.batch(step, rank).rows for rank in range(task.ranks)] for step in range(plan.steps)]

    return sampler


PEERS = {
    "random": random_batches,
    "transformers group_by_length": group_by_length,
    "transformers batch_rebalance": batch_rebalance,
    "lhotse, 30 buckets": lhotse_buckets,
    "fairseq's method": fairseq,
    "fairseq's, dealt by cost": fairseq_dealt_by_cost,
}
OURS = {policy.__name__: ours(policy) for policy in (SortedPool, Buckets, MaxTokens)}


def score(task, sampler, epochs):
    """Mean step efficiency, steps and mate repeat, and the largest padded field as a share of the budget."""
    efficiencies, steps, groupings, largest = [], [], [], 0
    for epoch in range(epochs):
        plan = sampler(task, epoch)
        batches = [rows for step in plan for rows in step if len(rows)]
        rows = np.concatenate(batches)
        paid = task.ranks * sum(max(map(task.area, step)) for step in plan)
        efficiencies.append(task.lengths[np.unique(rows)].sum() / paid)
        steps.append(len(plan))
        groupings.append((rows, np.array([len(batch) for batch in batches])))
        largest = max(largest, *(len(batch) * task.lengths[batch].max() for batch in batches))
    repeat = np.mean([shared_pairs(*pair) for pair in pairwise(groupings)])
    return np.mean(efficiencies), np.mean(steps), repeat, largest / task.max_tokens


def plot(scores, ranks, path):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(scores), sharey=True)
    for panel, (corpus, by_sampler) in zip(panels, scores.items(), strict=True):
        colours = ["#1f6fb2" if name in OURS else "#b4b9bf" for name in by_sampler]
        bars = panel.barh(list(by_sampler), [figures[0] for figures in by_sampler.values()], color=colours)
        panel.bar_label(bars, fmt="%.3f", padding=2, fontsize=9)
        panel.set(xlim=(0, 1.2), xticks=[0, 0.5, 1])
        panel.set_title(f"{corpus}, {BUDGETS[corpus]} tokens", fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"Step efficiency on {ranks} ranks (1 is no padding and no waiting). Ours in blue.", size=11)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=3, help="to average over; at least 2")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs" / "efficiency.png")
    options = parser.parse_args()
    if options.epochs < 2:
        parser.error(f"--epochs must be at least 2 to measure mate repeat, got {options.epochs}")

    warnings.filterwarnings("ignore", "You are using DynamicBucketingSampler with an eagerly read CutSet")
    scores = {}
    for corpus, max_tokens in BUDGETS.items():
        lengths = np.load(options.data / "lengths" / f"{corpus}.npy").astype(np.int64)
        task = Task(lengths, max_tokens, options.ranks)
        scores[corpus] = {name: score(task, sampler, options.epochs) for name, sampler in (PEERS | OURS).items()}

    print(f"Step efficiency (steps, mate repeat) on {options.ranks} ranks, mean of {options.epochs} epochs:\n")
    headings = [f"{corpus}, {max_tokens}" for corpus, max_tokens in BUDGETS.items()]
    print("| Sampler |", " | ".join(headings), "| Largest batch ÷ budget |")
    print("|---" * (len(headings) + 2) + "|")
    for name in PEERS | OURS:
        row = [by_sampler[name] for by_sampler in scores.values()]
        cells = [f"{efficiency:.3f} ({steps:.0f}, {repeat:.2f})" for efficiency, steps, repeat, _ in row]
        print(f"| {name} |", " | ".join(cells), f"| {max(figures[3] for figures in row):.2f} |")
    plot(scores, options.ranks, options.plot)


if __name__ == "__main__":
    main()
