from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies as st

from lightning_text_buckets.batching import Planner, describe_policy, mate_repeat, restore_policy
from lightning_text_buckets.batching.no_repeats import NoRepeats
from lightning_text_buckets.store.ragged import Ragged


def planner_of(keys, batch_size, world_size=1, **options):
    lengths = np.random.default_rng(0).integers(1, 50, len(keys))
    return Planner(lengths, NoRepeats(batch_size, **options), world_size=world_size, keys=Ragged.from_lists(keys))


def steps_of(plan):
    return [[plan.batch(step, rank).rows.tolist() for rank in range(plan.world_size)] for step in range(plan.steps)]


def repeats(plan, keys):
    counts = (Counter(key for rank in step for row in rank for key in set(keys[row])) for step in steps_of(plan))
    return {key for step in counts for key, count in step.items() if count > 1}


@given(st.lists(st.lists(st.integers(0, 30), max_size=3), max_size=60), st.integers(1, 9), st.integers(1, 4))
def test_every_row_is_in_one_step_and_only_the_last_step_is_short(keys, batch_size, world_size):
    planner = planner_of(keys, batch_size, world_size)
    plan = planner.plan(1)
    assert sorted(plan.rows_from(0)) == list(range(len(keys)))
    assert plan.steps == -(-len(keys) // (batch_size * world_size))
    assert (plan.counts[:-1] == batch_size).all()
    assert not keys or np.ptp(plan.counts[-1]) <= 1
    assert plan.digest == planner.plan(1).digest


@pytest.mark.parametrize("world_size", [1, 2, 4])
@pytest.mark.parametrize(
    "keys",
    [
        [[row // 24] for row in range(24 * 24)],  # each key must be in every step
        [[row // 7, 1000 + row] for row in range(601)],
        [[row, (row + 1) % 500, 1000 + row % 60, row] for row in range(500)],
    ],
    ids=["tight", "short last step", "several keys"],
)
def test_no_key_is_twice_in_a_step_on_any_rank(keys, world_size):
    planner = planner_of(keys, 24 // world_size, world_size)
    assert [repeats(planner.plan(epoch), keys) for epoch in range(3)] == [set()] * 3


def test_a_key_that_is_too_frequent_does_not_stop_the_others_from_being_kept_apart():
    keys = [[-1 - row % 2, row // 5] for row in range(200)]
    assert repeats(planner_of(keys, 8, 2).plan(0), keys) == {-1, -2}


def test_the_steps_are_as_random_as_a_plain_shuffle():
    planner = planner_of([[row // 5] for row in range(2000)], 20)
    first, second = planner.plan(0), planner.plan(1)
    assert mate_repeat(first, second) == pytest.approx(19 / 1999, rel=0.25)
    assert first.widths.mean() > 45  # as the longest of 20 random lengths under 50 is


def test_drop_last_leaves_whole_steps_and_a_checkpoint_rebuilds_the_policy():
    planner = planner_of([[row // 3] for row in range(45)], 4, 2, drop_last=True)
    assert planner.plan(0).counts.tolist() == [[4, 4]] * 5
    assert restore_policy(describe_policy(planner.policy)) == planner.policy
