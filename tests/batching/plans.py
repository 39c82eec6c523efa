"""Helpers that read a plan the slow, plain way."""

from itertools import pairwise

import numpy as np


def batches_of(plan):
    return [plan.batch(step, rank) for step in range(plan.steps) for rank in range(plan.world_size)]


def rows_of(plan):
    return [batch.rows.tolist() for batch in batches_of(plan)]


def sequences_of(batch):
    return [batch.rows[start:stop] for start, stop in pairwise(batch.sequence_bounds)]


def check_packed(policy, batch, lengths, *, kept=False):
    """With `kept`, rows were taken out after planning, and the shape may be larger than they need."""
    sequences = sequences_of(batch)
    assert (batch.sequence_bounds[0], batch.sequence_bounds[-1]) == (0, len(batch.rows))
    assert all(map(len, sequences))
    assert max(len(sequences), 1) <= batch.size
    assert batch.size * max(batch.widths) <= policy.max_tokens
    fullest = np.max([np.ones(lengths.shape[1], int), *(lengths[rows].sum(axis=0) for rows in sequences)], axis=0)
    assert (fullest <= batch.widths).all()
    if policy.width is None:
        assert batch.size == 1
    elif policy.width not in ("auto", "tight"):
        assert (np.array(batch.widths) <= policy.width).all()
        assert batch.size <= policy.max_tokens // np.max(policy.width)
    if sequences and not policy.static_shapes and not kept:
        assert batch.size == len(sequences)
        if policy.width in (None, "tight") or lengths.shape[1] > 1:
            assert batch.widths == tuple(fullest)
    if policy.sort_by is not None:
        assert all((np.diff(lengths[rows, policy.sort_by]) <= 0).all() for rows in sequences)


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
