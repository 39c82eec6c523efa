import math

import pytest
import torch

from lightning_text_buckets import MaxTokens, Seq2SeqDataModule
from tests.ranks import make_trainer
from tests.speech import clip_data
from tests.toys import Toy, pairs, rows_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def _cuda_in_use():
    torch.cuda.init()  # as moving a model does


def data():
    return Seq2SeqDataModule(pairs(200), batching=MaxTokens(128))


def test_batches_come_pinned():
    batches = list(data().train_dataloader())
    assert rows_in(batches) == list(range(200))
    assert all(tensor.is_pinned() for batch in batches for tensor in (*batch.values(), batch.row_mask))


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_of_a_dataset_come_pinned(workers):
    batches = list(clip_data(num_workers=workers).train_dataloader())
    assert rows_in(batches) == list(range(60))
    assert all(batch["frames"].is_pinned() for batch in batches)


def test_labels_are_found_with_no_wait():
    batch = next(iter(data().train_dataloader()))
    moved = batch.to("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        places = moved.label_places()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(places, batch.label_places(), check_device=False)


def test_a_move_does_not_block():
    batch = next(iter(data().train_dataloader()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = batch.to("cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert moved.row_mask.is_cuda
    assert moved.lengths["source"].is_cpu
    torch.testing.assert_close(moved.inputs, batch.inputs, check_device=False)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_mixed_precision(precision):
    model = Toy()
    make_trainer(accelerator="cuda", precision=precision, max_epochs=1).fit(model, data())
    assert rows_in(model.batches) == list(range(200))
    assert all(batch["input_ids"].is_cuda for batch in model.batches)
    assert all(map(math.isfinite, model.weights()))
