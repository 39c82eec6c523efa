import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_text_buckets import LengthBatchSampler, MaxTokens, PadCollate
from lightning_text_buckets.batching import Packed
from tests.toys import rows_in

LENGTHS = np.random.default_rng(0).integers(1, 20, size=40)
DATASET = [{"ids": [row] * length, "row": row} for row, length in enumerate(LENGTHS.tolist())]


def sampler(epoch=0, **options):
    made = LengthBatchSampler(LENGTHS, MaxTokens(100), **options)
    made.set_epoch(epoch)
    return made


def test_ranks_share_out_each_epoch():
    for epoch in range(3):
        ranks = [sampler(epoch, rank=rank, world_size=3) for rank in range(3)]
        assert rows_in([batch for rank in ranks for batch in rank]) == list(range(40))
        assert {len(list(rank)) for rank in ranks} == {len(ranks[0])}


@pytest.mark.parametrize("width", [32, None])
def test_a_collate_function_packs_with_the_samplers_layout(width):
    seen = []
    for rank in range(2):
        packed = LengthBatchSampler(LENGTHS, Packed(96, width=width), rank=rank, world_size=2)
        assert (packed.layout.widths, packed.layout.max_sequences) == (((32,), 3) if width else ((96,), 1))
        for examples in DataLoader(DATASET, batch_sampler=packed, collate_fn=list):
            parts = packed.layout.split([len(example["ids"]) for example in examples])
            assert len(parts) <= packed.layout.max_sequences
            assert all(sum(len(example["ids"]) for example in examples[part]) <= (width or 96) for part in parts)
            seen += [example["row"] for part in parts for example in examples[part]]
    assert sorted(seen) == list(range(40))
    assert sampler().layout is None


def test_the_order_follows_from_seed_and_epoch_alone():
    once = sampler()
    next(iter(once))
    assert list(once) == list(once) == list(sampler())
    assert list(sampler(1)) != list(once) != list(sampler(seed=1))
    assert list(sampler(1, shuffle=False)) == list(sampler(shuffle=False))
    assert type(next(iter(once))[0]) is int


def test_a_rank_with_no_row_gets_filler_and_can_tell():
    ranks = [LengthBatchSampler([[5, 3]], MaxTokens(8), rank=rank, world_size=2) for rank in range(2)]
    assert [list(rank) for rank in ranks] == [[[0]], [[0]]]
    assert sorted(rank.is_filler(0) for rank in ranks) == [False, True]


def test_resumes_from_every_position():
    saving, whole = sampler(2), list(sampler(2))
    for done, _ in enumerate(saving, 1):
        resumed = sampler()
        resumed.load_state_dict(saving.state_dict())
        resumed.set_epoch(2)
        assert list(resumed) == whole[done:]
        assert list(resumed) == whole


@pytest.mark.filterwarnings("ignore::UserWarning")  # torchdata's use of torch, and the count of cores
@pytest.mark.parametrize("workers", [0, 2])
def test_resumes_inside_a_stateful_dataloader(workers):
    def loader():
        return StatefulDataLoader(DATASET, batch_sampler=sampler(), collate_fn=PadCollate(), num_workers=workers)

    def run(loader, epochs):
        for epoch in epochs:
            loader.batch_sampler.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch["row"].tolist()

    saving, unbroken, states = loader(), [], []
    for step in run(saving, [1]):
        unbroken.append(step)
        states.append((saving.state_dict(), [1, 2], len(unbroken)))
    states.append((saving.state_dict(), [2], len(unbroken)))
    unbroken += run(saving, [2])
    for state, epochs, done in states:
        resumed = loader()
        resumed.load_state_dict(state)
        assert list(run(resumed, epochs)) == unbroken[done:]


def test_a_state_from_other_settings_is_refused_and_so_is_another_plan_unless_rows_may_repeat(monkeypatch):
    saving = sampler()
    next(iter(saving))
    with pytest.raises(ValueError, match="other world_size and seed"):
        sampler(world_size=2, seed=1).load_state_dict(saving.state_dict())
    resumed = sampler()
    with pytest.raises(ValueError, match="LTB_REPEAT_ROWS=1"):
        resumed.load_state_dict(saving.state_dict() | {"digest": "other"})
    monkeypatch.setenv("LTB_REPEAT_ROWS", "1")
    with pytest.warns(UserWarning, match="starts again"):
        resumed.load_state_dict(saving.state_dict() | {"digest": "other"})
    assert list(resumed) == list(sampler())


def test_a_rank_out_of_range_is_refused():
    with pytest.raises(ValueError, match=r"rank must be .* got 2"):
        sampler(rank=2, world_size=2)


def test_the_sampler_does_not_import_lightning():
    code = "from lightning_text_buckets import LengthBatchSampler, PadCollate; import sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules
    assert not {"pytorch_lightning", "lightning", "hydra", "pyarrow"} & set(modules)


def test_pad_collate_in_a_plain_dataloader():
    for batch in DataLoader(DATASET, batch_sampler=sampler(), collate_fn=PadCollate({"ids": -1})):
        assert batch["ids"].numel() <= 100
        assert (batch["ids"] != -1).sum(1).tolist() == LENGTHS[batch["row"].numpy()].tolist()


def test_pad_collate_keeps_the_form_of_the_examples():
    Example = namedtuple("Example", "ids weights label name")
    examples = [Example([], np.array([0.5]), 1, "a"), Example(torch.tensor([7, 8]), np.array([1.0, 2.0]), 0, "b")]
    batch = PadCollate([9, 0.0])(examples)
    torch.testing.assert_close(batch.ids, torch.tensor([[9, 9], [7, 8]]))
    assert (batch.weights.tolist(), batch.label.tolist(), batch.name) == ([[0.5, 0], [1, 2]], [1, 0], ["a", "b"])
    assert PadCollate(5)([[1], [2, 3]]).tolist() == [[1, 5], [2, 3]]
    assert PadCollate(5, width_multiple=4)([[1], [2, 3]]).tolist() == [[1, 5, 5, 5], [2, 3, 5, 5]]
    with pytest.raises(ValueError, match="'ids' differ in length"):
        PadCollate({"other": 0})(DATASET)
