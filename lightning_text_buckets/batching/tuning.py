"""Fits the order of `MaxTokens` to a corpus, from a sample of it."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from .arrays import Ints, gather
from .budget import Budget, fill_batches
from .measures import shared_pairs
from .slabs import SlabOrder

_SAMPLE_ROWS = 50_000
_TRIAL_BATCHES = 400
_MATE_REPEAT_GOAL = 0.45
# The jitters to try, as shares of the mean length. About half of a jitter becomes padding, so 5% at most.
_JITTERS = (0.005, 0.01, 0.02, 0.03, 0.045, 0.06, 0.08, 0.1)


def choose_order(columns: Ints, budget: Budget, noise: float | None, rng: np.random.Generator) -> SlabOrder:
    """Slabs that suit the corpus and, with `noise=None`, the least jitter that gives rows new mates."""
    count, batch_size = columns.shape[1], budget.mean_size(columns)
    sample = _sample(columns, _SAMPLE_ROWS, rng)
    order = SlabOrder.fit(budget.in_width_units(sample), count / batch_size)
    if noise is not None:
        return replace(order, noise=noise)
    if count <= 2 * batch_size:  # in two batches, half of all pairs of rows meet again however they are drawn
        return order
    sample = _sample(sample, int(_TRIAL_BATCHES * batch_size), rng)
    # The corpus is denser than the sample, so its batches span fewer lengths, and less jitter mixes them.
    density = (count / sample.shape[1]) ** (1 / (len(order.axes) + 1))
    return replace(order, jitter=max(1.0, _least_jitter(sample, budget, batch_size, rng) / density))


def _sample(columns: Ints, size: int, rng: np.random.Generator) -> Ints:
    count = columns.shape[1]
    return columns if count <= size else columns[:, rng.choice(count, size, replace=False)]


def _least_jitter(columns: Ints, budget: Budget, batch_size: float, rng: np.random.Generator) -> float:
    units = budget.in_width_units(columns)
    order = SlabOrder.fit(units, columns.shape[1] / batch_size)

    def draw(jitter: float, phase: int) -> tuple[Ints, Ints]:
        rows = replace(order, jitter=jitter).sort(units, phase, rng)
        return rows, fill_batches(budget, rows, gather(columns, rows), drop_last=False, rng=None).counts

    def is_enough(jitter: float) -> bool:
        return shared_pairs(draw(jitter, 0), draw(jitter, 1)) <= _MATE_REPEAT_GOAL

    if is_enough(1.0):  # ties and shifting slabs mix most corpora for free
        return 1.0
    jitters = [1 + share * float(units.mean()) for share in _JITTERS]
    return jitters[bisect_left(jitters[:-1], True, key=is_enough)]
