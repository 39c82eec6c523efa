"""`Packed(share_prefixes=True)`, from the tokens to the plan."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from lightning_text_buckets.batching import FixedSize, Packed, Planner, describe_policy, mate_repeat, step_efficiency
from lightning_text_buckets.batching.default_budget import budget_for_training
from lightning_text_buckets.batching.epochs import EpochPlanner
from lightning_text_buckets.batching.mixing import EpochRows, MixedRows
from tests.batching.plans import batches_of
from tests.batching.prefixed import Rows, branching, questions

POLICIES = st.builds(
    Packed,
    st.sampled_from([64, 100, 256]),
    width=st.sampled_from(["auto", None, 48, 64]),
    static_shapes=st.booleans(),
    shuffle=st.booleans(),
    share_prefixes=st.just(True),
)


def sharing(max_tokens, **options):
    return Packed(max_tokens, share_prefixes=True, **options)


def planner_of(rows, policy, **options):
    return Planner(rows.lengths, policy, keys=rows.prefixes, **options)


def epoch_rows_of(rows, shares=None, first=0):
    """With `shares`, a mix of the `first` rows and the others."""
    numbers, described = np.arange(len(rows.lengths)), (rows.table.lengths, ("text",))
    made = MixedRows(np.split(numbers, [first]), shares, *described) if shares else EpochRows(numbers, *described)
    made.find_keys = lambda name: rows.prefixes
    return made


def checked_rows(rows, policy, segment, steps):
    """The rows of some steps of a segment, whose batches are checked."""
    batches = [segment.batch(step, rank) for step in steps for rank in range(segment.plan.world_size)]
    for batch in batches:
        rows.check(policy, batch)
    return [row for batch in batches for row in batch.rows.tolist()]


@given(count=st.integers(1, 60), seed=st.integers(0, 999))
def test_any_two_rows_share_the_common_beginning_of_their_stems(count, seed):
    rows = Rows(branching(count, seed))
    some = np.random.default_rng(seed).integers(count, size=100)
    assert rows.prefixes.take(some).shared().tolist() == [0, *map(rows.common, some, some[1:])]


@given(policy=POLICIES, count=st.integers(0, 120), ranks=st.integers(1, 5), seed=st.integers(0, 999))
def test_each_row_is_planned_once_and_each_sequence_holds_a_trie(policy, count, ranks, seed):
    rows = Rows(branching(count, seed))
    planner = planner_of(rows, policy, world_size=ranks, seed=seed)
    for plan in map(planner.plan, range(2)):
        assert plan.steps == planner.steps
        assert sorted(plan.rows_from(0)) == list(range(count))
        for batch in batches_of(plan):
            rows.check(policy, batch)
    wanted = np.random.default_rng(seed).random(count) < seed / 999
    for batch in batches_of(plan.keep(wanted)):
        rows.check(policy, batch)


@settings(max_examples=8)
@given(first=POLICIES, second=POLICIES, ranks=st.tuples(*[st.integers(1, 4)] * 2), seed=st.integers(0, 999))
@pytest.mark.parametrize("shares", [None, (0.7, 0.3)])
def test_an_epoch_goes_on_under_other_settings(shares, first, second, ranks, seed):
    rows = Rows(branching(80, seed))
    epoch_rows = epoch_rows_of(rows, shares, first=15)
    before, after = (
        EpochPlanner(epoch_rows, policy, seed=seed, world_size=size, training=True)
        for policy, size in zip((first, second), ranks, strict=True)
    )
    begun, done = before.plan(3), seed % before.steps
    rest = after.plan_rest(begun, done)
    seen = checked_rows(rows, first, begun, range(done))
    seen += checked_rows(rows, second, rest, range(rest.first_step, after.steps))
    assert sorted(seen) == sorted(epoch_rows.of_epoch(3, seed))


def test_a_mix_shares_in_every_epoch_and_keeps_the_copies_of_a_row_apart():
    rows, policy = Rows(questions(20, 6) + questions(100, 6, seed=1)), sharing(2048, width=512)
    epoch_rows = epoch_rows_of(rows, (0.5, 0.5), first=120)
    planner = EpochPlanner(epoch_rows, policy, seed=0, world_size=2, training=True)
    for segment in map(planner.plan, range(8, 20)):
        plan = segment.plan.renumber(segment.rows)
        assert sorted(plan.rows_from(0)) == sorted(epoch_rows.of_epoch(segment.epoch, 0))
        assert rows.saving(plan) > 2.3
        assert sum(len(set(batch.rows)) for batch in batches_of(plan)) > 0.8 * len(epoch_rows)


def mix_that_shares_little_in(epoch):
    """The mix draws a fiftieth of the second corpus, in which only the rows of one epoch share nothing."""
    pairs, shares = [([7] * 50, [8])] * 1000, (0.98, 0.02)
    unlucky = set(epoch_rows_of(Rows(pairs), shares, first=20).of_epoch(epoch, 0)) - set(range(20))
    rows = Rows([([100 + row] * 50, [8]) if row in unlucky else pair for row, pair in enumerate(pairs)])
    epoch_rows = epoch_rows_of(rows, shares, first=20)
    return rows, epoch_rows, EpochPlanner(epoch_rows, sharing(64), seed=0, world_size=1, training=True)


def test_an_epoch_of_a_mix_that_shares_little_has_its_own_rows():
    rows, epoch_rows, planner = mix_that_shares_little_in(12)
    seen = checked_rows(rows, sharing(64), planner.plan(12), range(planner.steps))
    assert sorted(seen) == sorted(epoch_rows.of_epoch(12, 0))


def test_an_epoch_that_was_not_foreseen_and_does_not_fit_is_an_error():
    with pytest.raises(ValueError, match=r"epoch 40 share too little .* without share_prefixes"):
        mix_that_shares_little_in(40)[-1].plan(40)


def test_rows_behind_one_prefix_meet_at_random():
    """Rows that go on alike for a few tokens stand for texts of one class."""
    rng = np.random.default_rng(0)
    classes = rng.integers(20, size=3000)
    own = [[1000 + each] * 4 + rng.integers(999, size=rng.integers(4, 30)).tolist() for each in classes]
    rows = Rows([([*range(100), *each], [1, 2]) for each in own])
    planner = planner_of(rows, sharing(1024))
    plan, chance = planner.plan(0), Planner(rows.lengths, FixedSize(len(classes) // planner.steps))

    def spread_of_means(plan, values):
        return np.std([values[batch.rows].mean() for batch in batches_of(plan)])

    assert rows.saving(plan) > 4
    assert mate_repeat(plan, planner.plan(1)) < 1.3 * mate_repeat(chance.plan(0), chance.plan(1))
    for values in classes, rows.lengths:
        assert spread_of_means(plan, values) < 1.3 * spread_of_means(chance.plan(0), values)


@pytest.mark.parametrize(
    "shape",
    [
        {"passages": 300, "each": 5},
        {"passages": 300, "each": 5, "system": 150},
        {"passages": 12, "each": 150},
        {"passages": 2000, "each": 1, "system": 400, "passage": (0, 0)},
    ],
)
def test_sequences_come_near_the_whole_trie_on_balanced_ranks(shape):
    rows = Rows(questions(**shape))
    plan = planner_of(rows, sharing(4096, width=2048), world_size=2).plan(1)
    whole = rows.lengths.sum() - rows.prefixes.common.sum()
    assert rows.lengths.sum() - plan.shared_tokens < whole / (1 - (shape.get("system", 0) + 200) / 2048)
    assert step_efficiency(plan, rows.lengths) > 0.9


def test_where_nothing_is_shared_it_packs_as_well_as_without():
    rows = Rows(questions(2000, 1, passage=(1, 300)))
    ours, plain = planner_of(rows, sharing(2048)).plan(1), Planner(rows.lengths, Packed(2048)).plan(1)
    assert ours.steps <= plain.steps + 1
    assert ours.widths.max() < 1.1 * plain.widths.max()
    assert rows.saving(ours) > 0.99 * rows.saving(plain)


def test_the_default_width_and_budget_leave_room_beside_a_long_prefix():
    rows = Rows(questions(300, 1, system=500, passage=(0, 0)))
    assert budget_for_training(rows.lengths, 1, rows.prefixes) == 1024
    assert 1024 <= planner_of(rows, sharing(8192)).plan(0).widths.max() <= 2048


def test_drop_last_leaves_only_whole_steps():
    rows, policy = Rows(questions(100, 3)), sharing(1024, width=256, drop_last=True)
    plan = planner_of(rows, policy, world_size=5).plan(1)
    assert (plan.sizes == 4).all()
    assert 0 < plan.dropped == 300 - len(set(plan.rows_from(0))) < 60
    for batch in batches_of(plan):
        rows.check(policy, batch)


def test_what_cannot_share_is_refused():
    with pytest.raises(ValueError, match="share_prefixes needs the token ids"):
        Planner([3, 4], sharing(64))
    with pytest.raises(ValueError, match="sort_by does not go with share_prefixes"):
        sharing(64, sort_by=0)


def test_a_policy_that_does_not_share_is_described_as_in_earlier_checkpoints():
    assert "share_prefixes" not in describe_policy(Packed(64))["options"]
    assert describe_policy(sharing(64))["options"]["share_prefixes"] is True
