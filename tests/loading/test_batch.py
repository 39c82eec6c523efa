import copy
import pickle

import pytest
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch.distributed.utils import _to_kwargs

from lightning_text_buckets import Batch, NamedSets, Seq2SeqDataModule
from tests.ranks import make_trainer, on_ranks
from tests.toys import Toy, pairs


@pytest.fixture
def batch():
    ((batch,),) = Seq2SeqDataModule(pairs(9), val=NamedSets({"dev": pairs(5)})).val_dataloader()
    return batch


def test_unpacks_to_exactly_the_models_inputs(batch):
    assert set(dict(**batch)) == {"input_ids", "attention_mask", "labels", "decoder_input_ids"}
    assert "labels" in batch
    assert batch.get("loss_scale") is None
    assert all(tensor.dtype == torch.int64 for tensor in batch.values())


def as_ddp_moves_it(batch):
    ((moved,),), _ = _to_kwargs((batch,), {}, torch.device("meta"), False)
    return moved


@pytest.mark.parametrize(
    "move",
    [
        as_ddp_moves_it,
        copy.deepcopy,
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: move_data_to_device(batch, "meta"),
    ],
)
def test_keeps_its_attributes(batch, move):
    moved = move(batch)
    assert isinstance(moved, Batch)
    assert (moved.loss_scale, moved.references, moved.corpus) == (1.0, batch.references, ["dev"] * 5)
    assert moved.indices.tolist() == batch.indices.tolist()
    assert moved.lengths["target"].tolist() == (batch["labels"] != -100).sum(1).tolist()


def test_a_move_takes_the_inputs_and_the_mask_and_leaves_the_original(batch):
    moved = batch.to("meta")
    assert all(tensor.is_meta for tensor in (*moved.values(), moved.row_mask))
    assert not batch["input_ids"].is_meta


def test_a_transform_cannot_replace_what_the_loss_relies_on():
    (batch,) = Seq2SeqDataModule(pairs(3)).train_dataloader()
    for name in "weights", "word_ids", "segment_ids", "total_weight", "packed":
        with pytest.raises(AttributeError):
            setattr(batch, name, torch.ones(7))


def test_attributes_of_the_users_move_with_it(batch):
    batch.note, batch.noise, batch.nested = "kept", torch.ones(2), {"pair": (torch.ones(1), range(3))}
    batch.sequences = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    moved = move_data_to_device(batch, "meta")
    assert (moved.note, moved.nested["pair"][1]) == ("kept", range(3))
    assert all(tensor.is_meta for tensor in (moved.noise, moved.nested["pair"][0], moved.sequences.data))
    assert moved.sequences.batch_sizes.is_cpu
    assert batch.noise.is_cpu


def test_attributes_of_the_users_are_pinned_with_it(batch, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))  # real pinning needs a GPU
    batch.note, batch.noise = "kept", [torch.ones(2)]
    pinned = batch.pin_memory()
    assert pinned.note == "kept"
    assert pinned.noise[0].is_meta


def with_attributes(batch):
    batch.note, batch.first_ids = "kept", batch["input_ids"][:, 0]
    return batch


def train_with_attributes():
    for precision in "32-true", "64-true", "bf16-true", "bf16-mixed":
        model = Toy()
        make_trainer(max_steps=1, precision=precision).fit(
            model, Seq2SeqDataModule(pairs(9), transform=with_attributes)
        )
        (batch,) = model.batches
        assert batch.note == "kept"
        assert torch.equal(batch.first_ids, batch["input_ids"][:, 0])


@pytest.mark.ranks
@pytest.mark.parametrize("world_size", [1, 2])
def test_attributes_that_a_transform_sets_reach_the_step(world_size):
    on_ranks(world_size, train_with_attributes)
