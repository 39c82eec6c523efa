"""Helpers that read a plan the slow, plain way."""

import numpy as np


def batches_of(plan):
    return [plan.batch(step, rank) for step in range(plan.steps) for rank in range(plan.world_size)]


def rows_of(plan):
    return [batch.rows.tolist() for batch in batches_of(plan)]


def draw_lengths(kind, rows, fields=1, seed=0, longest=64):
    rng, shape = np.random.default_rng(seed), (rows, fields)
    lengths = {
        "constant": lambda: np.full(shape, 7),
        "uniform": lambda: rng.integers(0, longest + 1, shape),
        "bimodal": lambda: rng.integers(0, 4, shape) + (rng.random((rows, 1)) < 0.3) * (longest - 4),
        "heavy": lambda: 3 * (1 + rng.pareto(1.2, shape)),
        "related": lambda: rng.lognormal(np.log(longest / 5), 0.5, (rows, 1)) * rng.uniform(0.8, 1.2, shape),
    }[kind]()
    return np.minimum(lengths, longest).astype(np.int64)
