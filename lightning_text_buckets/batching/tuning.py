"""Chooses the slabs and the jitter for a corpus, by trying a few on a sample of it."""

from dataclasses import replace

import numpy as np

from .arrays import Ints, gather
from .budget import Budget, fill_batches
from .groups import Groups
from .measures import shared_pairs
from .slabs import SlabOrder

_FINENESS = (1.0, 0.7, 1.4, 2.0)
_SAMPLE_BATCHES = 400
_SAMPLE_ROWS = 50_000
_MATE_REPEAT_GOAL = 0.45
_JITTER_SHARES = (
    0.005,
    0.01,
    0.02,
    0.035,
    0.05,
    0.075,
    0.1,
)  # of the mean length; half of it becomes padding


def choose_order(columns: Ints, budget: Budget, noise: float | None, rng: np.random.Generator) -> SlabOrder:
    """The order that pads least. With `noise=None`, it has the least jitter that keeps batches fresh."""
    count, batch_size = columns.shape[1], budget.mean_size(columns)
    sample_rows = int(min(_SAMPLE_ROWS, _SAMPLE_BATCHES * batch_size))
    sample = columns if count <= sample_rows else gather(columns, rng.integers(count, size=sample_rows))
    units = budget.in_width_units(sample)
    if count <= batch_size:
        return SlabOrder.fit(units, 1)

    def draw(order: SlabOrder) -> Groups:
        rows = order.sort(units, rng)
        return fill_batches(budget, rows, gather(sample, rows), drop_last=False, rng=None)

    def area(fineness: float) -> float:
        groups = draw(SlabOrder.fit(units, sample.shape[1] / batch_size, fineness))
        return float(groups.counts @ budget.padded(groups.longest()).sum(axis=1))

    fineness = min(_FINENESS, key=area) if len(columns) > 1 else 1.0
    order = SlabOrder.fit(units, count / batch_size, fineness)
    if noise is not None:
        return replace(order, noise=noise)

    trial = SlabOrder.fit(units, sample.shape[1] / batch_size, fineness)
    for share in (0, *_JITTER_SHARES):
        trial = replace(trial, jitter=1 + share * float(units.mean()))
        first, second = draw(trial), draw(trial)
        if shared_pairs((first.rows, first.counts), (second.rows, second.counts)) <= _MATE_REPEAT_GOAL:
            break
    # The whole corpus is denser than the sample, so its batches span fewer lengths and less jitter mixes them.
    density = (count / sample.shape[1]) ** (1 / (len(order.axes) + 1))
    return replace(order, jitter=max(1.0, trial.jitter / density))
