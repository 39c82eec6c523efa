"""What is particular to `Packed`. The promises of every policy are in test_invariants.py."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, strategies as st

from lightning_text_buckets.batching import (
    MaxTokens,
    Packed,
    Planner,
    RowTooLong,
    mate_repeat,
    packers,
    step_efficiency,
    worst_batches,
)
from lightning_text_buckets.batching.epochs import EpochPlanner
from lightning_text_buckets.batching.mixing import EpochRows, MixedRows
from tests.batching.plans import batches_of, check_packed, draw_lengths, sequences_of

KINDS = st.sampled_from(["constant", "uniform", "bimodal", "heavy", "related"])


def naive_best_fit(lengths, width):
    rooms = []
    for length in sorted(lengths, reverse=True):
        if fitting := [room for room in rooms if room >= length]:
            rooms[rooms.index(min(fitting))] -= length
        else:
            rooms.append(width - length)
    return len(rooms)


def attention_balance(plan, lengths):
    costs = np.reshape([(lengths[batch.rows] ** 2).sum() for batch in batches_of(plan)], plan.counts.shape)
    return costs.mean(axis=1).sum() / costs.max(axis=1).sum()


@given(kind=KINDS, rows=st.integers(1, 200), width=st.integers(64, 200), seed=st.integers(0, 99))
def test_a_fixed_width_takes_as_many_sequences_as_a_naive_best_fit(kind, rows, width, seed):
    lengths = np.maximum(draw_lengths(kind, rows, seed=seed)[:, 0], 1)
    plan = Planner(lengths, Packed(4 * width, width=width)).plan(1)
    assert plan.sizes.sum() == naive_best_fit(lengths.tolist(), width)
    assert (plan.widths == width).all()


@pytest.mark.parametrize("fields", [1, 2])
def test_more_lengths_than_classes_still_fit_and_fill(fields):
    lengths = draw_lengths("related", 12_000, fields, longest=20_000)
    policy = Packed(40_000, width=20_000)
    plan = Planner(lengths, policy).plan(1)
    for batch in batches_of(plan):
        check_packed(policy, batch, lengths)
    assert lengths.sum() / (plan.sizes.sum() * 20_000 * fields) > (0.99 if fields == 1 else 0.85)


@pytest.mark.parametrize(
    ("corpus", "budget", "steps", "balance"),  # multipack's steps and balance
    [
        ("openchat", 32768, 37, 0.998),
        ("openchat", 4096, 308, 0.842),
        ("gsm8k", 4096, 38, 0.969),
        ("scitldr", 2048, 54, 0.943),
        ("banking77", 1024, 20, 0.948),
    ],
)
def test_flat_batches_of_real_corpora_are_ahead_of_multipack(corpus_lengths, corpus, budget, steps, balance):
    lengths = np.load(corpus_lengths / f"{corpus}.npy").sum(axis=1, dtype=int)
    plans = list(map(Planner(lengths, Packed(budget, width=None), world_size=8).plan, range(2)))
    assert mate_repeat(*plans) < 0.1
    for plan in plans:
        assert plan.steps <= steps
        assert step_efficiency(plan, lengths) >= 0.999
        assert attention_balance(plan, lengths) >= balance


@pytest.mark.parametrize(("rows", "budget"), [(1000, 8000), (1000, 40_000), (4000, 1_000_000)])
def test_flat_batches_are_even_and_fresh_where_all_lengths_differ(rows, budget):
    lengths = np.random.default_rng(0).permutation(np.arange(100, 8000))[:rows]
    first, second = map(Planner(lengths, Packed(budget, width=None), world_size=8).plan, range(2))
    assert step_efficiency(second, lengths) > 0.998
    assert mate_repeat(first, second) < 0.1


def test_long_sequences_of_a_small_corpus_get_new_rows_each_epoch():
    lengths = draw_lengths("related", 1000, longest=2000)
    assert mate_repeat(*map(Planner(lengths, Packed(8192, width=8192)).plan, range(2))) < 0.1


def test_flat_batches_are_even_in_fields_that_are_unrelated():
    lengths = draw_lengths("uniform", 8000, fields=2)
    plan = Planner(lengths, Packed(2048, width=None), world_size=4).plan(1)
    assert step_efficiency(plan, lengths) > 0.999
    assert plan.steps <= np.ceil(1.03 * lengths.sum(axis=0).max() / (4 * 2048))


@pytest.mark.parametrize(("fields", "budget", "most_spare"), [(1, 100, 0.03), (1, 1000, 0.003), (2, 1000, 0.03)])
def test_a_large_corpus_is_sized_from_a_sample(fields, budget, most_spare):
    lengths = draw_lengths("related", 250_000, fields)
    plan = Planner(lengths, Packed(budget, width=None), world_size=2).plan(1)
    assert np.array_equal(np.sort(plan.rows_from(0)), np.arange(len(lengths)))
    assert plan.widths.max() <= budget
    assert plan.counts.size * budget <= lengths.sum(axis=0).max() * (1 + most_spare)


def test_an_epoch_that_finds_no_packing_exchanges_equal_rows(monkeypatch):
    lengths, policy = draw_lengths("related", 3000, fields=2), Packed(256, width=None)
    planner = Planner(lengths, policy)
    monkeypatch.setattr(packers, "share_evenly", lambda *_: None)
    plan = planner.plan(1)
    for batch in batches_of(plan):
        check_packed(policy, batch, lengths)
    assert np.array_equal(np.sort(plan.rows_from(0)), np.arange(3000))
    assert mate_repeat(planner.plan(0), plan) < 0.1


@pytest.mark.parametrize("width", [64, None])
def test_drop_last_leaves_full_steps_and_drops_other_rows_each_epoch(width):
    lengths = draw_lengths("related", 1000)
    plans = list(map(Planner(lengths, Packed(256, width=width, drop_last=True), world_size=8).plan, range(2)))
    for plan in plans:
        assert 0 < lengths.sum() - lengths[plan.rows_from(0)].sum() < 8 * 256
        assert lengths[plan.rows_from(0)].sum() > 0.97 * plan.counts.size * 256
    assert set(plans[0].rows_from(0)) != set(plans[1].rows_from(0))


@given(
    width=st.sampled_from([None, "auto", 200]),
    static=st.booleans(),
    fields=st.integers(1, 2),
    mixed=st.booleans(),
    ranks=st.tuples(st.sampled_from([1, 2, 8]), st.sampled_from([1, 3, 8])),
    progress=st.floats(0, 1),
)
def test_an_epoch_resumed_on_other_ranks_gives_each_slot_once(width, static, fields, mixed, ranks, progress):
    lengths = draw_lengths("related", 400, fields)
    lengths[7] = 100  # the rest of the epoch may lack the row that decides the width
    names, policy = ["source", "target"][:fields], Packed(400, width=width, static_shapes=static)
    rows = EpochRows(np.arange(400), lengths.__getitem__, names)
    if mixed:
        rows = MixedRows([np.arange(340), np.arange(340, 400)], [0.5, 0.5], lengths.__getitem__, names)
    before, after = (EpochPlanner(rows, policy, seed=1, world_size=each, training=True) for each in ranks)
    first, done = before.plan(2), int(progress * before.steps)
    rest = after.plan_rest(first, done)

    batches = [first.batch(step, rank) for step in range(done) for rank in range(ranks[0])]
    batches += [rest.batch(step, rank) for step in range(rest.first_step, after.steps) for rank in range(ranks[1])]
    assert sorted(row for batch in batches for row in batch.rows) == sorted(rows.of_epoch(2, seed=1))
    for batch in batches:
        check_packed(policy, batch, lengths, kept=True)
    if static:
        assert len({(batch.size, batch.widths) for batch in batches}) == 1


def test_keep_takes_rows_out_of_their_sequences():
    plan = Planner(draw_lengths("uniform", 200), Packed(256), world_size=2).plan(0)
    wanted = np.random.default_rng(0).random(200) < 0.2
    for whole, kept in zip(batches_of(plan), batches_of(plan.keep(wanted)), strict=True):
        left = [rows[wanted[rows]].tolist() for rows in sequences_of(whole) if wanted[rows].any()]
        assert [rows.tolist() for rows in sequences_of(kept)] == left
        assert (kept.size, kept.widths) == (whole.size, whole.widths)


@given(kind=KINDS, fields=st.integers(1, 3), width=st.sampled_from([None, "auto", 100]))
def test_a_layout_finds_room_for_a_batch_from_its_lengths_alone(kind, fields, width):
    lengths, policy = draw_lengths(kind, 100, fields), Packed(300, width=width, sort_by=0)
    layout = policy.layout(lengths)
    for batch in batches_of(Planner(lengths, policy).plan(0)):
        sequences = [batch.rows[part] for part in layout.split(lengths[batch.rows])]
        assert np.array_equal(np.concatenate(sequences), batch.rows)
        assert len(sequences) <= batch.size
        assert all((lengths[rows].sum(axis=0) <= layout.widths).all() for rows in sequences)


@pytest.mark.parametrize(
    ("lengths", "message"), [([60] * 3, "do not fit"), ([65], "do not fit"), ([[1, 1]], "1 fields")]
)
def test_a_layout_refuses_rows_that_were_not_planned(lengths, message):
    with pytest.raises(ValueError, match=message):
        Packed(128).layout([60]).split(lengths)


@pytest.mark.parametrize(
    ("lengths", "budget", "widths", "sequences"),
    [
        ([3, 64], 512, (64,), 8),
        ([3, 65], 512, (128,), 4),
        ([3, 65], 100, (100,), 1),
        ([[500, 20], [200, 70]], 1024, (512, 128), 2),
        ([[200, 100], [10, 100], [10, 20]], 1024, (256, 256), 4),
    ],
)
def test_the_automatic_width(lengths, budget, widths, sequences):
    batch = Planner(lengths, Packed(budget, static_shapes=True)).plan(0).batch(0, 0)
    assert (batch.widths, batch.size) == (widths, sequences)


def test_the_worst_batches_include_the_one_with_most_rows():
    plan = Planner([60] * 5 + [2] * 29, Packed(60, width=None)).plan(0)
    assert max(plan.counts[place] for place in worst_batches(plan)) == 29


def test_padded_keeps_the_budget_and_the_shared_options():
    assert Packed(512, width=64, shuffle=False, sort_by=0).padded() == MaxTokens(512, shuffle=False, sort_by=0)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Packed(64), "max_tokens .* is 64"),
        (Packed(64, width=None), "max_tokens"),
        (Packed(256, width=64), "width .* 64"),
    ],
)
def test_a_row_that_cannot_fit_names_the_option(policy, message):
    with pytest.raises(RowTooLong, match=f"Row 1 has 70 tokens in field 'target'.*{message}"):
        Planner([[5, 5], [5, 70]], policy, fields=["source", "target"])


@pytest.mark.parametrize("width", [0, 513, "longest", 1.5, True, [], [64, 0], [64, 64]])
def test_a_bad_width_is_named(width):
    with pytest.raises(ValueError, match="Packed's width must"):
        Planner([5], Packed(512, width=width))


def test_a_subclass_may_not_group_by_itself():
    @dataclass(frozen=True)
    class Mine(Packed):
        def group(self, lengths, rng):
            return [np.arange(len(lengths))]

    with pytest.raises(TypeError, match="may not override"):
        Mine(512)
