"""What is particular to `Packed(width="tight")`. The promises of every policy are in test_invariants.py."""

import numpy as np
import pytest

from lightning_text_buckets.batching import Packed, Planner, mate_repeat, step_efficiency, tight
from tests.batching.plans import batches_of, draw_lengths

TIGHT = Packed(1024, width="tight")


def test_batches_differ_in_each_length_less_than_random_ones_do():
    lengths = draw_lengths("related", 4000, fields=2)
    first, second = map(Planner(lengths, TIGHT).plan, range(2))
    values = np.column_stack([lengths, lengths[:, 1] - lengths[:, 0]])
    means = [values[batch.rows].mean(axis=0) for batch in batches_of(second)]
    assert (np.std(means, axis=0) < values.std(axis=0) / np.sqrt(second.counts.mean())).all()
    assert mate_repeat(first, second) < 0.1


@pytest.mark.parametrize(("fields", "least"), [(1, 0.96), (2, 0.92)])
def test_narrow_sequences_pad_little_on_several_ranks(fields, least):
    lengths = np.random.default_rng(0).integers(20, 45, size=(4000, fields))
    plan = Planner(lengths, TIGHT, world_size=4).plan(0)
    assert step_efficiency(plan, lengths) > least
    assert np.median(plan.widths) < 5 * lengths.mean()


def test_a_long_row_widens_only_its_own_batch():
    plan = Planner(np.append(draw_lengths("related", 4000), 1024), TIGHT).plan(0)
    *others, widest = np.sort(plan.widths.ravel())
    assert widest == 1024
    assert max(others) < 160


def test_the_size_of_a_chunk_changes_no_batchs_rows(monkeypatch):
    lengths = draw_lengths("related", 2000, fields=2)
    whole = Planner(lengths, TIGHT).plan(0)
    monkeypatch.setattr(tight, "_CHUNK_ROWS", 300)
    chunked = Planner(lengths, TIGHT).plan(0)
    assert mate_repeat(whole, chunked) == 1
    assert step_efficiency(chunked, lengths) == pytest.approx(step_efficiency(whole, lengths), abs=0.01)


@pytest.mark.parametrize("option", ["static_shapes", "share_prefixes"])
def test_options_that_need_one_width_are_refused(option):
    with pytest.raises(ValueError, match=option):
        Packed(width="tight", **{option: True})
