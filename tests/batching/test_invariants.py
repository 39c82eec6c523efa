"""What must hold for every policy, option and corpus."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st

from lightning_text_buckets.batching import (
    BatchingPolicy,
    Buckets,
    FixedSize,
    MaxTokens,
    Packed,
    Planner,
    SortedPool,
    describe_policy,
    restore_policy,
)
from lightning_text_buckets.batching.budget import Budget
from tests.batching.plans import batches_of, check_packed, draw_lengths, rows_of


@dataclass(frozen=True)
class RandomCuts(BatchingPolicy):
    """A user's policy whose number of batches swings widely."""

    shuffle: bool = True
    sort_by: int | None = None
    drop_last: bool = False

    def group(self, lengths, rng):
        cuts = np.sort(rng.integers(len(lengths), size=rng.integers(1, 12)))
        return np.split(rng.permutation(len(lengths)), cuts)


def maybe(strategy):
    return st.none() | strategy


def policies(kind, fields):
    field, tokens, rows = st.integers(0, fields - 1), st.integers(150, 600), st.integers(1, 20)
    shared = {"shuffle": st.booleans(), "sort_by": maybe(field), "drop_last": st.booleans()}
    size = st.sampled_from([{"batch_size": rows}, {"max_tokens": tokens}, {"batch_size": rows, "max_tokens": tokens}])
    if kind is MaxTokens:
        return st.builds(
            MaxTokens,
            tokens,
            field=maybe(field),
            per_field=maybe(st.dictionaries(field, tokens)),
            max_rows=maybe(rows),
            max_real_tokens=maybe(st.integers(192, 400)),
            quadratic_length=maybe(st.integers(64, 500)),
            row_multiple=st.sampled_from([1, 2, 8]),
            width_multiple=st.sampled_from([1, 3, 8]),
            noise=maybe(st.floats(0, 1)),
            **shared,
        )
    if kind is Packed:
        width = st.integers(64, 150)
        widths = st.sampled_from([None, "auto"]) | width | st.lists(width, min_size=fields, max_size=fields)
        return st.builds(Packed, tokens, width=maybe(widths), static_shapes=st.booleans(), **shared)
    if kind == "tight":
        return st.builds(Packed, tokens, width=st.just("tight"), **shared)
    if kind is Buckets:
        given_bounds = st.sets(st.integers(1, 80), min_size=1, max_size=4).map(sorted)
        bounds = st.sampled_from([{"num_buckets": st.integers(1, 6)}, {"boundaries": given_bounds}])
        spacing = st.sampled_from(["optimal", "quantile", "uniform"])
        shared |= {"field": maybe(field), "spacing": spacing, "static_shapes": st.booleans()}
        return st.tuples(size, bounds).flatmap(lambda pair: st.builds(Buckets, **pair[0], **pair[1], **shared))
    if kind is SortedPool:
        shared |= {"field": maybe(field), "pool_batches": st.integers(1, 100)}
        return size.flatmap(lambda options: st.builds(SortedPool, **options, **shared))
    return st.builds(FixedSize, rows, **shared) if kind is FixedSize else st.builds(RandomCuts, **shared)


def check_caps(policy, batch, lengths):
    most_rows = getattr(policy, "max_rows", None) or getattr(policy, "batch_size", None)
    assert 1 <= batch.size <= (most_rows or np.inf)
    budgets = dict.fromkeys(range(lengths.shape[1]), getattr(policy, "max_tokens", None) or np.inf)
    quadratic = getattr(policy, "quadratic_length", None) or np.inf
    if isinstance(policy, MaxTokens):
        if policy.field is not None:
            budgets = {policy.field: policy.max_tokens}
        budgets |= dict(policy.per_field or ())
        assert lengths[batch.rows].sum() <= (policy.max_real_tokens or np.inf)
    for field, budget in budgets.items():
        width = batch.widths[field]
        assert batch.size * (width + width**2 / quadratic) <= budget + 1e-9


def check_plan(policy, plan, lengths):
    rows, batches = plan.rows_from(0).tolist(), batches_of(plan)
    assert rows == [row for batch in batches for row in batch.rows]
    assert len(set(rows)) == len(rows) == len(lengths) - plan.dropped
    assert set(rows) <= set(range(len(lengths)))
    assert sum(not len(batch.rows) for batch in batches) == max(0, len(batches) - len(rows))
    static, multiple = getattr(policy, "static_shapes", False), getattr(policy, "width_multiple", 1)
    for batch in batches:
        if isinstance(policy, Packed):
            check_packed(policy, batch, lengths)
            continue
        assert batch.sequence_bounds is None
        check_caps(policy, batch, lengths)
        padding = batch.widths - np.maximum(lengths[batch.rows].max(axis=0, initial=0), 1)
        assert padding.min() >= 0
        assert all(width % multiple == 0 for width in batch.widths)
        assert len(batch.rows) <= batch.size
        if len(batch.rows) and not static:
            assert batch.size == len(batch.rows)
            assert padding.max() < multiple
        if policy.sort_by is not None:
            assert (np.diff(lengths[batch.rows, policy.sort_by]) <= 0).all()


@pytest.mark.parametrize("kind", [MaxTokens, Buckets, SortedPool, FixedSize, Packed, "tight", RandomCuts])
@settings(max_examples=80)
@given(data=st.data())
def test_every_plan_keeps_the_promises(kind, data):
    fields, seed = data.draw(st.integers(1, 3)), data.draw(st.integers(0, 1000))
    shape = data.draw(st.sampled_from(["constant", "uniform", "bimodal", "heavy", "related"]))
    lengths = draw_lengths(shape, data.draw(st.sampled_from([150, 0, 1, 2, 5, 23, 64, 257])), fields, seed)
    policy = data.draw(policies(kind, fields))
    options = {"world_size": data.draw(st.sampled_from([1, 2, 3, 8, 40])), "seed": seed}
    options["keep_all"] = data.draw(st.booleans())
    try:
        natural = Planner(lengths, policy, **options).steps
    except ValueError as error:
        assume("drop_last leaves nothing" not in str(error) or not policy.drop_last)
        raise
    if extra := data.draw(st.sampled_from([0, 0, 1, 9])):
        options["steps"] = natural + extra
    planner = Planner(lengths, policy, **options)
    shorter = np.random.default_rng(seed).integers(lengths + 1)

    plans = [planner.plan(0), planner.plan(7), planner.plan(3, shorter)]
    for plan, planned_lengths in zip(plans, [lengths, lengths, shorter], strict=True):
        assert (plan.steps, plan.world_size) == (natural + extra, options["world_size"])
        assert not plan.dropped or (policy.drop_last and not options["keep_all"])
        check_plan(policy, plan, planned_lengths)

    if getattr(policy, "static_shapes", False):
        shapes = {(batch.size, batch.widths) for plan in plans for batch in batches_of(plan)}
        assert len(shapes) <= (1 if kind is Packed else policy.num_buckets or len(policy.boundaries) + 1)
    if not policy.shuffle:
        assert plans[0].digest == plans[1].digest

    restored = restore_policy(json.loads(json.dumps(describe_policy(policy))), like=policy)
    assert restored == policy
    again = Planner(lengths.astype(np.uint8), restored, **options).plan(7)
    assert (again.digest, rows_of(again)) == (plans[1].digest, rows_of(plans[1]))


@pytest.mark.parametrize(
    "policy",
    [
        MaxTokens(256),
        Buckets(max_tokens=256),
        SortedPool(max_tokens=256, pool_batches=8),
        Packed(256),
        Packed(256, width=None),
        Packed(256, width="tight"),
        RandomCuts(),
    ],
    ids=lambda policy: type(policy).__name__,
)
def test_the_step_count_holds_over_200_epochs(policy):
    lengths = draw_lengths("heavy", 600, fields=2)
    planner = Planner(lengths, policy)
    digests = set()
    for epoch in range(200):
        plan = planner.plan(epoch)
        assert plan.steps == planner.steps
        assert plan.counts.min() > 0
        assert np.array_equal(np.sort(plan.rows_from(0)), np.arange(600))
        assert (plan.sizes[..., None] * plan.widths).max() <= getattr(policy, "max_tokens", np.inf)
        digests.add(plan.digest)
    assert len(digests) == 200


def naive_cut(lengths, max_tokens, max_real_tokens, row_multiple):
    def fits(rows):
        return len(rows) * rows.max() <= max_tokens and rows.sum() <= (max_real_tokens or np.inf)

    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        size = 1
        while start + size < len(lengths) and fits(lengths[start : start + size + 1]):
            size += 1
        if start + size < len(lengths) and size > row_multiple:
            size -= size % row_multiple
        bounds.append(start + size)
    return bounds


@given(
    runs=st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30), st.integers(1, 40)), min_size=1, max_size=8),
    max_tokens=st.integers(30, 200),
    max_real_tokens=maybe(st.integers(60, 200)),
    row_multiple=st.integers(1, 4),
)
def test_the_fast_cut_equals_a_naive_one(runs, max_tokens, max_real_tokens, row_multiple):
    lengths = np.repeat([run[:2] for run in runs], [run[2] for run in runs], axis=0)
    budget = Budget([max_tokens] * 2, max_real_tokens=max_real_tokens, row_multiple=row_multiple)
    bounds = budget.cut(lengths.T, budget.capacities(lengths.T))
    assert bounds.tolist() == naive_cut(lengths, max_tokens, max_real_tokens, row_multiple)
