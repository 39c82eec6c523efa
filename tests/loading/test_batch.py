import copy
import pickle

import pytest
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch.distributed.utils import _to_kwargs

from lightning_text_buckets import Batch, NamedSets, Seq2SeqDataModule
from tests.toys import pairs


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
