"""Whole runs on a GPU: resume, the finders, NCCL and the sharding strategies."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.nn.utils import parameters_to_vector

from lightning_text_buckets import BudgetFinder, FixedSize, LRFinder, OrderedPredictions, Packed
from lightning_text_buckets.models import TransformerSeq2Seq
from tests.models.cases import make_data, make_model
from tests.models.pretrained import tiny_tokenizer
from tests.models.test_sharded import sharded
from tests.ranks import make_trainer, on_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"
MODES = {"indexed": {}, "packed": {"batching": Packed(64)}, "streamed": {"streaming": True, "buffer_size": 20}}


def weights_after(mode, *, ckpt_path=None, **options):
    """The model has dropout, which draws from the GPU's generator."""
    data = make_data("seq2seq", count=60, tokenizer=tiny_tokenizer(), **{"batching": FixedSize(8)} | MODES[mode])
    model = make_model("seq2seq", "ours", data, text_metrics=[])
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    trainer = make_trainer(accelerator=DEVICE, max_epochs=2, **options)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    trainer.save_checkpoint("last.ckpt")
    return parameters_to_vector(model.parameters())


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("mode", MODES)
def test_a_run_that_is_resumed_in_an_epoch_ends_as_an_unbroken_one(mode, precision):
    expected = weights_after(mode, precision=precision)
    weights_after(mode, precision=precision, max_steps=3)
    found = weights_after(mode, precision=precision, ckpt_path="last.ckpt")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_the_finders_leave_no_trace(precision):
    finders = [BudgetFinder(), LRFinder(num_steps=20, apply=False)]
    found = weights_after("packed", precision=precision, callbacks=finders)
    assert Path("lr_finder.json").is_file()
    torch.testing.assert_close(found, weights_after("packed", precision=precision), atol=1e-4, rtol=0)


STRATEGIES = {
    "alone": lambda: "auto",
    "nccl": partial(DDPStrategy, process_group_backend="nccl"),
    "fully_shard": partial(ModelParallelStrategy, 1, 1, process_group_backend="nccl"),
    "fsdp": FSDPStrategy,
    "gloo": partial(DDPStrategy, process_group_backend="gloo"),
}


def results_under(name):
    """NCCL takes only one rank for each GPU, while gloo's ranks can share one."""
    ranks, gatherer = int(os.environ["TEST_RANKS"]), OrderedPredictions()
    data = make_data("seq2seq", count=8, batching=Packed(256), eval_batching=FixedSize(3))
    torch.manual_seed(0)
    model = sharded(TransformerSeq2Seq, "").from_data(data, width=8, heads=2, dropout=0.0, max_new_tokens=5)
    strategy = STRATEGIES[name]()
    if name == "gloo":
        strategy.parallel_devices = [torch.device(DEVICE, 0)] * ranks
    devices = "auto" if name == "gloo" else 1
    trainer = make_trainer(accelerator=DEVICE, devices=devices, strategy=strategy, max_epochs=2, callbacks=[gatherer])
    trainer.fit(model, data)
    (metrics,) = trainer.test(model, data, verbose=False)
    trainer.predict(model, data)
    return metrics, gatherer.predictions


@pytest.mark.ranks
@pytest.mark.parametrize(("name", "ranks"), [("nccl", 1), ("fully_shard", 1), ("fsdp", 1), ("gloo", 2)])
def test_a_strategy_gives_the_results_of_one_process(name, ranks):
    ((metrics, predictions),) = on_ranks(1, results_under, "alone")
    assert on_ranks(ranks, results_under, name)[0] == (pytest.approx(metrics, rel=1e-4), predictions)
