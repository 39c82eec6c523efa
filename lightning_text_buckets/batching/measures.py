"""How good a plan is."""

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Ints
from .plan import Plan


def step_efficiency(plan: Plan, lengths: ArrayLike) -> float:
    """The share of real tokens among all that the ranks compute on or wait for.

    A step lasts as long as its largest padded batch, all fields added, so this counts padding, filler and
    idle ranks alike. A token that rows share counts once. It is 1 for a plan with no steps.
    """
    if not plan.steps:
        return 1.0
    lengths = np.asarray(lengths)
    real = (lengths[plan.rows_from(0)] if plan.dropped else lengths).sum(dtype=np.int64) - plan.shared_tokens
    areas = plan.sizes * plan.widths.sum(axis=2)
    return float(real / (plan.world_size * areas.max(axis=1).sum()))


def distinct_shapes(plan: Plan) -> int:
    """The number of different shapes of batch, on the rank that meets most. Some kernels are built anew for each."""
    shapes = np.dstack([plan.sizes, plan.widths])
    return max(len(np.unique(shapes[:, rank], axis=0)) for rank in range(plan.world_size))


def mate_repeat(plan: Plan, next_plan: Plan) -> float:
    """Of the pairs of rows that share a batch in `plan`, the share that do so again in `next_plan`."""
    return shared_pairs((plan.rows_from(0), plan.counts.ravel()), (next_plan.rows_from(0), next_plan.counts.ravel()))


def worst_batches(plan: Plan) -> list[tuple[int, int]]:
    """The `(step, rank)` of the batches likeliest to run out of memory, each once.

    They are the widest in each field, the one with most rows, the one with most sequences if packed, and the largest.
    Ties go to the larger batch.
    """
    if not plan.steps:
        return []
    areas = plan.sizes * plan.widths.sum(axis=2)
    extremes = (*np.moveaxis(plan.widths, 2, 0), plan.sizes, areas, *([plan.counts] if plan.packed else []))
    worst = (int(np.where(values == values.max(), areas, 0).argmax()) for values in extremes)
    return [divmod(batch, plan.world_size) for batch in dict.fromkeys(worst)]


def shared_pairs(first: tuple[Ints, Ints], second: tuple[Ints, Ints]) -> float:
    """`mate_repeat` for two groupings, each given as its rows and the sizes of its batches."""
    (rows, counts), (next_rows, next_counts) = first, second
    if not (pairs := _pairs_within(counts)):
        return 0.0
    next_batch = np.full(max(rows.max(), next_rows.max(initial=0)) + 1, -1)
    next_batch[next_rows] = np.repeat(np.arange(len(next_counts)), next_counts)
    went_to = next_batch[rows]
    routes = np.repeat(np.arange(len(counts)) * len(next_counts), counts) + went_to
    return _pairs_within(np.unique(routes[went_to >= 0], return_counts=True)[1]) / pairs


def _pairs_within(counts: Ints) -> int:
    return int(counts @ (counts - 1)) // 2
