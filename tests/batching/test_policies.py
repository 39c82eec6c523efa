"""What sets each policy and option apart."""

import dataclasses
import runpy
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from lightning_text_buckets.batching import (
    Buckets,
    FixedSize,
    MaxTokens,
    Planner,
    SortedPool,
    describe_policy,
    mate_repeat,
    restore_policy,
    step_efficiency,
)
from tests.batching.plans import batches_of, draw_lengths, rows_of

ROOT = Path(__file__).parents[2]


def measure(lengths, policy, **options):
    planner = Planner(lengths, policy, **options)
    return step_efficiency(planner.plan(0), lengths), mate_repeat(planner.plan(0), planner.plan(1))


@pytest.mark.parametrize(
    ("name", "max_tokens", "efficiency", "fairseq_steps"),
    [
        ("scitldr", 4096, 0.93, 24),
        ("ntrex", 2048, 0.88, 15),
        ("banking77", 1024, 0.98, 20),
        ("goemotions", 2048, 0.985, 54),
    ],
)
def test_max_tokens_on_public_corpora(corpus_lengths, name, max_tokens, efficiency, fairseq_steps):
    lengths = np.load(corpus_lengths / f"{name}.npy")
    for seed in range(3):
        planner = Planner(lengths, MaxTokens(max_tokens), world_size=8, seed=seed)
        assert planner.steps <= 1.05 * fairseq_steps + 1
        for epoch in range(4):
            assert step_efficiency(planner.plan(epoch), lengths) >= efficiency
            assert mate_repeat(planner.plan(epoch), planner.plan(epoch + 1)) <= 0.5


@pytest.mark.parametrize(("kind", "fields"), [("uniform", 1), ("uniform", 2), ("related", 2), ("related", 3)])
def test_max_tokens_is_tight_and_fresh_on_other_corpora(kind, fields):
    lengths = draw_lengths(kind, 8000, fields, longest=500)
    efficiency, repeat = measure(lengths, MaxTokens(4096), world_size=4)
    assert efficiency > 0.9
    assert repeat <= 0.5


def test_a_corpus_too_large_to_probe_is_planned_as_well():
    lengths = draw_lengths("related", 600_000, fields=2, longest=200)
    planner = Planner(lengths, MaxTokens(4096), world_size=8)
    plan = planner.plan(1)
    assert np.array_equal(np.sort(plan.rows_from(0)), np.arange(len(lengths)))
    assert (plan.sizes[..., None] * plan.widths).max() <= 4096
    assert step_efficiency(plan, lengths) > 0.99
    assert mate_repeat(planner.plan(0), plan) <= 0.5


@pytest.mark.parametrize("policy", [MaxTokens(2**33), Buckets(max_tokens=2**33), SortedPool(4)], ids=repr)
def test_lengths_may_be_huge_and_fields_many(policy):
    lengths = np.random.default_rng(0).integers(2**31, size=(1500, 30))
    plan = Planner(lengths, policy).plan(1)
    assert sorted(plan.rows_from(0)) == list(range(1500))
    assert (plan.sizes[..., None] * plan.widths).max() <= 2**33


def test_width_shows_no_trend_or_sawtooth_over_an_epoch():
    widths = Planner(draw_lengths("uniform", 20_000), MaxTokens(512)).plan(0).widths[:, 0, 0]
    assert abs(np.corrcoef(widths, np.arange(len(widths)))[0, 1]) < 0.1
    assert all(abs(np.corrcoef(widths[lag:], widths[:-lag])[0, 1]) < 0.12 for lag in range(1, 120))


def test_no_rank_is_always_dealt_the_largest_batch():
    plan = Planner(draw_lengths("uniform", 5000, fields=2), MaxTokens(256), world_size=4).plan(0)
    largest = (plan.sizes * plan.widths.sum(axis=2)).argmax(axis=1)
    assert np.bincount(largest).max() < 0.8 * plan.steps


def test_noise_trades_padding_for_fresh_batches():
    lengths = np.arange(100, 2100)
    none, automatic, much = (measure(lengths, MaxTokens(16384, noise=noise)) for noise in (0, None, 0.2))
    assert none[0] > automatic[0] > much[0]
    assert none[1] == 1
    assert 0.5 >= automatic[1] > much[1]


def test_unshuffled_plans_are_as_well_packed():
    lengths = draw_lengths("related", 5000, fields=2, longest=200)
    shuffled, unshuffled = (measure(lengths, MaxTokens(2048), world_size=4, shuffle=on) for on in (True, False))
    assert unshuffled[0] > shuffled[0] - 0.01


@pytest.mark.parametrize("world_size", [1, 8])
def test_row_multiple_holds_for_all_but_the_leftover_rows(world_size):
    planner = Planner(draw_lengths("uniform", 3003, 2), MaxTokens(1024, row_multiple=8), world_size=world_size)
    assert np.count_nonzero(planner.plan(1).sizes % 8) == 1


def test_a_budget_on_one_field_leaves_the_others_free():
    lengths = np.tile([100, 4], (40, 1))
    options = {"fields": ["source", "target"]}
    assert Planner(lengths, MaxTokens(40, field="target"), **options).steps == 4
    assert Planner(lengths, MaxTokens(4000, per_field={"target": 20}), **options).steps == 8


@pytest.mark.parametrize(
    "policy",
    [
        MaxTokens(512, drop_last=True),
        SortedPool(max_tokens=512, drop_last=True),
        SortedPool(16, drop_last=True),
        Buckets(3, batch_size=16, drop_last=True),
        FixedSize(16, drop_last=True),
    ],
    ids=lambda policy: type(policy).__name__,
)
def test_drop_last_drops_few_rows_and_other_ones_each_epoch(policy):
    planner = Planner(draw_lengths("uniform", 1003), policy, world_size=2)
    plans = [planner.plan(epoch) for epoch in range(20)]
    dropped = Counter(row for plan in plans for row in set(range(1003)) - set(plan.rows_from(0).tolist()))
    assert 0 < dropped.total() < 20 * 80
    assert max(dropped.values()) < 10
    if size := getattr(policy, "batch_size", None):
        assert all((plan.sizes == size).all() for plan in plans)


def test_unshuffled_fixed_size_follows_the_file_and_shares_the_last_step():
    plan = Planner([1, 9, 2, 8, 3, 7, 4, 6], FixedSize(3, shuffle=False), world_size=2).plan(0)
    assert rows_of(plan) == [[0, 1, 2], [3, 4, 5], [6], [7]]


def test_sorted_pool_sorts_each_pool_by_its_field():
    lengths = np.column_stack([np.full(8, 9), [4, 1, 3, 2, 8, 1, 1, 7]])
    plan = Planner(lengths, SortedPool(2, pool_batches=2, field=1, shuffle=False)).plan(0)
    assert rows_of(plan) == [[1, 3], [2, 0], [5, 6], [7, 4]]


def test_larger_pools_pad_less():
    lengths = draw_lengths("uniform", 4000)
    small, large = (measure(lengths, SortedPool(max_tokens=512, pool_batches=size)) for size in (4, 100))
    assert large[0] > small[0]
    assert large[1] > small[1]


def bucket_widths(lengths, **options):
    policy = Buckets(batch_size=8, static_shapes=True, **options)
    return np.unique(Planner(lengths, policy).plan(0).widths).tolist()


def test_boundaries_follow_the_spacing():
    lengths = np.array([1, 2, 3, 4, 5, 6, 20, 31])
    assert bucket_widths(lengths, num_buckets=2, spacing="quantile") == [4, 31]
    assert bucket_widths(np.arange(1, 32), num_buckets=3, spacing="uniform") == [11, 21, 31]
    assert bucket_widths(lengths, boundaries=[4, 16]) == [4, 16, 31]


@pytest.mark.parametrize("kind", ["uniform", "heavy", "bimodal"])
def test_optimal_boundaries_equal_an_exhaustive_search(kind):
    lengths = draw_lengths(kind, 200, longest=24).ravel() + 1

    def padded(boundaries):
        return np.array(boundaries)[np.searchsorted(boundaries, lengths)].sum()

    *others, longest = np.unique(lengths)
    best = min(padded([*chosen, longest]) for chosen in combinations(others, 3))
    assert padded(bucket_widths(lengths, num_buckets=4)) == best


def test_batches_stay_inside_their_bucket():
    lengths = draw_lengths("uniform", 500, fields=2)
    plan = Planner(lengths, Buckets(boundaries=[10, 30], batch_size=16, field=1), world_size=3).plan(0)
    for batch in batches_of(plan):
        assert len(set(np.searchsorted([10, 30], lengths[batch.rows, 1]))) == 1


def test_static_shapes_under_a_budget_need_little_filler():
    plan = Planner(draw_lengths("related", 2000), Buckets(8, max_tokens=2048, static_shapes=True)).plan(0)
    assert (plan.sizes - plan.counts).sum() < plan.steps


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MaxTokens(0), "max_tokens must be an integer of at least 1, got 0"),
        (lambda: MaxTokens("4096"), "max_tokens must be an integer.*got '4096'"),
        (lambda: MaxTokens(64, noise=1.5), "noise must be a number from 0 to 1, got 1.5"),
        (lambda: MaxTokens(64, noise=float("nan")), "noise must be a number"),
        (lambda: MaxTokens(64, per_field=[1, 2]), "per_field must map fields to budgets"),
        (lambda: MaxTokens(64, per_field={"target": 0}), r"per_field\['target'\] must be an integer"),
        (lambda: MaxTokens(64, sort_by=True), "sort_by must be a field's name or its position"),
        (lambda: FixedSize(True), "batch_size must be an integer"),
        (lambda: FixedSize(4, shuffle="no"), "shuffle must be True or False, got 'no'"),
        (lambda: SortedPool(), "needs batch_size, max_tokens or both"),
        (lambda: Buckets(4, boundaries=[8], batch_size=2), "num_buckets or boundaries, got both"),
        (lambda: Buckets(boundaries=[8, 8], batch_size=2), r"ascending order, got \[8, 8\]"),
        (lambda: Buckets(spacing="even", batch_size=2), "spacing must be one of.*got 'even'"),
    ],
)
def test_a_bad_option_is_named_with_its_value(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def configured(name, *overrides):
    with initialize_config_dir(str(ROOT / "conf" / "batching"), version_base=None):
        config = compose(name, overrides)
    return config, instantiate(config)


@pytest.mark.parametrize("name", ["max_tokens", "buckets", "sorted_pool", "fixed_size"])
def test_each_config_lists_every_option_at_its_default(name):
    config, policy = configured(name)
    assert set(config) - {"_convert_"} == {"_target_", *(field.name for field in dataclasses.fields(policy))}
    for field in dataclasses.fields(policy):
        assert field.name in ("batch_size", "max_tokens") or config[field.name] == field.default


def test_hydras_containers_become_plain_values():
    _, policy = configured("max_tokens", "max_tokens=4096", "per_field={target:512,source:1024}")
    assert {policy} == {MaxTokens(np.int64(4096), per_field={"source": 1024, "target": 512})}
    assert dataclasses.replace(policy, max_tokens=64).per_field == policy.per_field
    _, policy = configured("buckets", "boundaries=[8,16]")
    assert policy.boundaries == (8, 16)
    assert restore_policy(describe_policy(policy)) == policy


def test_the_example_policy_never_mixes_languages(capsys):
    runpy.run_path(str(ROOT / "examples" / "custom_policy.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert Counter(line.split(",")[0] for line in lines) == {"rank 0": len(lines) / 2, "rank 1": len(lines) / 2}
    assert {line.split(" in ")[1].split(", padded")[0] for line in lines} == {"de", "en", "fr"}
