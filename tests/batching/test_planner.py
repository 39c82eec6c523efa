"""The planner's own arguments and errors, users' policies, descriptions and measures."""

import json
import pickle
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pytest

from lightning_text_buckets.batching import (
    BatchingPolicy,
    Buckets,
    FixedSize,
    MaxTokens,
    Planner,
    RowTooLong,
    SortedPool,
    describe_policy,
    mate_repeat,
    restore_policy,
    step_efficiency,
    worst_batches,
)
from tests.batching.plans import batches_of, draw_lengths, rows_of


@dataclass(frozen=True)
class Given(BatchingPolicy):
    batches: object
    shuffle: bool = False

    def group(self, lengths, rng):
        return self.batches


def test_seeds_and_epochs_give_other_plans():
    lengths = draw_lengths("uniform", 300)
    plans = [Planner(lengths, MaxTokens(256), seed=seed).plan(epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len({plan.digest for plan in plans}) == len({str(rows_of(plan)) for plan in plans}) == 4


def test_a_planner_owns_its_data_and_survives_pickling():
    lengths = draw_lengths("uniform", 300).astype(np.int16)
    planner = Planner(lengths, MaxTokens(256))
    expected = [rows_of(planner.plan(epoch)) for epoch in (0, 1)]
    lengths[:] = 1
    planner.plan(0).batch(0, 0).rows[:] = 0
    planner = pickle.loads(pickle.dumps(planner))
    assert [rows_of(planner.plan(epoch)) for epoch in (0, 1)] == expected


def test_rows_from_gives_what_is_left_of_the_epoch():
    plan = Planner(draw_lengths("heavy", 200), MaxTokens(128), world_size=3).plan(2)
    for step in range(plan.steps + 1):
        assert plan.rows_from(step).tolist() == [row for rows in rows_of(plan)[3 * step :] for row in rows]


def test_filler_has_the_shape_of_the_shortest_row():
    plan = Planner([[9, 9], [3, 5]], MaxTokens(64, width_multiple=4), world_size=3, shuffle=False).plan(0)
    rows, size, widths, *_ = plan.batch(0, 2)
    assert (rows.tolist(), size, widths) == ([], 1, (4, 8))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("policy", [MaxTokens(512), FixedSize(16)], ids=["MaxTokens", "FixedSize"])
def test_planners_given_the_same_steps_rank_their_costs_alike(policy, shuffle):
    def costs(rows, kind):
        plan = Planner(draw_lengths(kind, rows, 2), policy, seed=5, steps=60, shuffle=shuffle).plan(3)
        return (plan.counts * plan.widths.sum(axis=2)).ravel()

    ours = costs(400, "uniform")
    for theirs in (costs(600, "heavy"), costs(30, "bimodal"), costs(0, "constant")):
        assert (np.subtract.outer(ours, ours) * np.subtract.outer(theirs, theirs) >= 0).all()


def test_asking_for_the_natural_steps_changes_nothing():
    lengths = draw_lengths("uniform", 400, fields=2)
    natural = Planner(lengths, MaxTokens(512))
    assert Planner(lengths, MaxTokens(512), steps=natural.steps).plan(1).digest == natural.plan(1).digest


def test_shorter_lengths_are_grouped_anew():
    shorter = draw_lengths("uniform", 3000)
    planner = Planner(np.full(3000, 64), MaxTokens(1024), world_size=4)
    assert step_efficiency(planner.plan(0, shorter), shorter) > 0.95


@pytest.mark.parametrize(
    ("policy", "needed"),
    [
        (MaxTokens(59), 60),
        (MaxTokens(60, width_multiple=8), 64),
        (MaxTokens(100, quadratic_length=60), 120),
        (MaxTokens(100, per_field={"target": 50}), 60),
        (MaxTokens(100, max_real_tokens=61), 62),
        (Buckets(max_tokens=59), 60),
        (SortedPool(max_tokens=59), 60),
    ],
)
def test_a_row_that_cannot_fit_is_named(policy, needed):
    with pytest.raises(RowTooLong, match=f"Row 1 has 60 tokens in field 'target'.*at least {needed},") as caught:
        Planner([[5, 5], [2, 60], [7, 7]], policy, fields=["source", "target"])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.row, error.field, error.length, str(error)) == (1, "target", 60, str(caught.value))


@pytest.mark.parametrize(
    ("lengths", "policy", "options", "message"),
    [
        ([1.5], FixedSize(2), {}, "lengths must be integers, got float64"),
        ([3, -1], FixedSize(2), {}, "got -1 in row 1"),
        ([2**40], FixedSize(2), {}, "lengths must be from 0 to"),
        ([[[1]]], FixedSize(2), {}, r"shape \[rows\] or \[rows, fields\], got \[1, 1, 1\]"),
        ([1], FixedSize(2), {"world_size": 0}, "world_size must be an integer of at least 1, got 0"),
        ([1], FixedSize(2), {"seed": -1}, "seed must be an integer of at least 0"),
        ([1], FixedSize(2), {"fields": ["a", "b"]}, "fields must name each of the 1 columns"),
        ([1], FixedSize(2, sort_by="txt"), {"fields": ["text"]}, r"sort_by .* \['text'\], got 'txt'"),
        ([1], MaxTokens(8, field=1), {}, r"field must be one of the fields \[0\], got 1"),
        ([1] * 9, FixedSize(2), {"steps": 4}, "steps must be an integer of at least 5, got 4"),
        ([1] * 3, FixedSize(2, drop_last=True), {"world_size": 2}, "drop_last leaves nothing"),
        ([1] * 3, MaxTokens(64, drop_last=True), {}, "drop_last leaves nothing"),
        ([1] * 3, Given([[0, 1]]), {}, "Given.group must .* row 2 appears 0 times"),
        ([1] * 3, Given([[0, 1], [1, 2]]), {}, "row 1 appears 2 times"),
        ([1] * 3, Given([[0, 1, -1]]), {}, "returned row -1, and rows go from 0 to 2"),
        ([1] * 3, Given([[0.0, 1.0, 2.0]]), {}, "type float64"),
        ([1] * 3, Given([0, 1, 2]), {}, r"one batch has shape \[\]"),
        ([1] * 3, Given(None), {}, "returned None"),
    ],
)
def test_bad_arguments_are_named(lengths, policy, options, message):
    with pytest.raises(ValueError, match=message):
        Planner(lengths, policy, **options)


@pytest.mark.parametrize("policy", [4096, MaxTokens])
def test_a_policy_is_required(policy):
    with pytest.raises(TypeError, match="policy must be a BatchingPolicy"):
        Planner([1], policy)


def test_an_epochs_lengths_must_stay_within_the_planners():
    planner = Planner([4, 4], MaxTokens(8))
    with pytest.raises(ValueError, match=r"got \[5\] in row 1, planned as \[4\]"):
        planner.plan(0, [4, 5])
    with pytest.raises(ValueError, match="must have the planner's shape"):
        planner.plan(0, [4])


def test_a_users_unshuffled_batches_keep_their_order_and_are_never_joined():
    plan = Planner([1] * 6, Given([[5], [], [3, 1, 0, 4], [2]]), world_size=2).plan(0)
    assert rows_of(plan) == [[5], [3, 1], [0, 4], [2]]


def test_an_epoch_with_too_many_batches_falls_back_on_the_first():
    class Crumbling:
        calls = 0

        def group(self, lengths, rng):
            self.calls += 1
            return np.array_split(np.arange(12), 3 if self.calls < 10 else 12)

    planner = Planner(np.arange(1, 13), Crumbling())
    for epoch in range(12):
        plan = planner.plan(epoch, np.arange(12))
        assert sorted(rows_of(plan)) == np.arange(12).reshape(3, 4).tolist()
        assert sorted(plan.widths.ravel()) == [3, 7, 11]


def test_a_subclass_of_a_built_in_policy_may_override_group():
    class Backwards(FixedSize):
        def group(self, lengths, rng):
            return super().group(lengths, rng)[::-1]

    assert rows_of(Planner([1] * 4, Backwards(2, shuffle=False)).plan(0)) == [[2, 3], [0, 1]]


def test_a_description_from_the_first_release_is_restored():
    stored = """{"version": 1, "name": "MaxTokens", "options": {"shuffle": true, "sort_by": "source",
        "drop_last": false, "max_tokens": 512, "field": null, "per_field": [["target", 64]], "max_rows": null,
        "max_real_tokens": null, "quadratic_length": null, "row_multiple": 8, "width_multiple": 1, "noise": 0.1}}"""
    policy = MaxTokens(512, sort_by="source", per_field={"target": 64}, row_multiple=8, noise=0.1)
    assert restore_policy(json.loads(stored), like=FixedSize(2)) == policy
    assert restore_policy(json.loads(stored) | {"version": 99}) is None


def test_a_users_policy_is_restored_only_from_its_like():
    class Plain(BatchingPolicy):
        def group(self, lengths, rng):
            return [np.arange(len(lengths))]

    data = np.arange(3)[None]
    description = json.loads(json.dumps(describe_policy(Given(data, shuffle=True))))
    restored = restore_policy(description, like=Given(data))
    assert restored.shuffle
    assert restored.batches is data
    assert restore_policy(description, like=FixedSize(2)) is None
    assert restore_policy(description | {"options": {"gone": 1}}, like=Given(data)) is None
    assert restore_policy(describe_policy(Plain()), like=Plain()) is None


def test_step_efficiency_counts_padding_waiting_and_dropped_rows():
    lengths = [[2, 1], [4, 1], [3, 3], [1, 1], [9, 9]]
    plan = Planner(lengths, FixedSize(2, shuffle=False, drop_last=True), world_size=2).plan(0)
    assert plan.dropped == 1
    assert step_efficiency(plan, lengths) == 16 / (2 * 12)


def test_mate_repeat_equals_a_count_of_pairs():
    planner = Planner(draw_lengths("uniform", 203), SortedPool(8, drop_last=True), world_size=2)
    plans = planner.plan(0), planner.plan(1)
    first, second = ({pair for rows in rows_of(plan) for pair in combinations(sorted(rows), 2)} for plan in plans)
    assert mate_repeat(*plans) == len(first & second) / len(first)


def test_worst_batches_hold_each_extreme_once():
    plan = Planner(draw_lengths("heavy", 500, fields=2), MaxTokens(256), world_size=3).plan(0)
    worst = worst_batches(plan)
    assert len(set(worst)) == len(worst) <= 4

    def extremes(batches):
        return np.max([(*batch.widths, batch.size, batch.size * sum(batch.widths)) for batch in batches], axis=0)

    assert np.array_equal(extremes(plan.batch(*place) for place in worst), extremes(batches_of(plan)))


def test_an_empty_corpus_has_no_steps():
    plan = Planner([], MaxTokens(64, drop_last=True), world_size=2).plan(0)
    assert (plan.steps, worst_batches(plan), step_efficiency(plan, []), mate_repeat(plan, plan)) == (0, [], 1, 0)
