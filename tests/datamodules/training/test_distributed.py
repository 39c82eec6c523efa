import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_text_buckets import Buckets, ClassificationDataModule, FixedSize, MaxTokens, Seq2SeqDataModule
from tests.datamodules.training import launched
from tests.ranks import free_port, make_trainer, on_ranks
from tests.torchrun import torchrun
from tests.toys import Toy, labelled, pairs, rows_in, write_csv

MODULES = {"classification": (ClassificationDataModule, labelled), "seq2seq": (Seq2SeqDataModule, pairs)}


def run_all_stages(kind, size, **options):
    module, rows = MODULES[kind]
    data = module(rows(size), rows(size, 1), rows(size, 2), rows(size, 3), batching=MaxTokens(64))
    model, trainer = Toy(), make_trainer(max_epochs=3, **options)
    trainer.fit(model, data)
    trained, model.batches, length = model.batches, [], len(trainer.train_dataloader)
    trainer.test(model, data)
    return {
        "seen": model.seen,
        "length": length,
        "largest": max(tensor.numel() for batch in trained + model.batches for tensor in batch.values()),
        "scales": [batch.loss_scale for batch in trained],
        "filler": sum(not batch.row_mask.all() for batch in trained),
        "val": model.validated[-1][1],
        "test": rows_in(model.batches),
        "predict": rows_in(trainer.predict(model, data)),
        "weights": model.weights(),
    }


def run_every_way():
    return {
        "classification": run_all_stages("classification", 101),
        "again": run_all_stages("classification", 101, use_distributed_sampler=False),
        "seq2seq": run_all_stages("seq2seq", 53),
        "one row": run_all_stages("seq2seq", 1),
    }


@pytest.mark.ranks
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_every_row_is_seen_once(world_size):
    results = on_ranks(world_size, run_every_way)
    for name, size in ("classification", 101), ("seq2seq", 53), ("one row", 1):
        ranks = [result[name] for result in results]
        steps = ranks[0]["length"]
        epochs = [[[rows for at, _, rows in rank["seen"] if at == epoch] for rank in ranks] for epoch in range(3)]
        for epoch in epochs:
            assert [len(batches) for batches in epoch] == [steps] * world_size
            assert rows_in([rows for batches in epoch for rows in batches]) == list(range(size))
        groupings = {frozenset(frozenset(rows) for batches in epoch for rows in batches) for epoch in epochs}
        assert len(groupings) == min(size, 3)
        for split in "val", "test", "predict":
            assert rows_in([rank[split] for rank in ranks]) == list(range(size))
        assert max(rank["largest"] for rank in ranks) <= 64
        assert sum(rank["filler"] for rank in ranks) == 3 * max(world_size - size, 0)
        assert sum(sum(rank["scales"]) for rank in ranks) == pytest.approx(3 * steps * world_size)
        assert all(map(math.isfinite, ranks[0]["weights"]))
    assert all(result["again"] == result["classification"] for result in results)


class GradientSum(Toy):
    total = 0

    def on_before_optimizer_step(self, optimizer):
        self.total += torch.cat([weight.grad.flatten() for weight in self.parameters()]).numpy()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def sum_gradients(kind, batching):
    module, rows = MODULES[kind]
    model, trainer = GradientSum(), make_trainer(max_epochs=1, precision="64-true", accumulate_grad_batches=3)
    trainer.fit(model, module(rows(83), batching=batching))
    return model.total, len(trainer.train_dataloader)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "batching", [MaxTokens(64), Buckets(3, max_tokens=64, static_shapes=True)], ids=["max", "static"]
)
@pytest.mark.parametrize("kind", MODULES)
def test_an_epochs_gradients_add_up_to_that_of_the_whole_corpus(kind, batching):
    module, rows = MODULES[kind]
    (whole,) = module(rows(83), batching=FixedSize(83)).train_dataloader()
    model = Toy().double()
    model.loss(whole).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()]).numpy()
    for total, steps in on_ranks(2, sum_gradients, kind, batching):
        np.testing.assert_allclose(total, expected * steps / 3, rtol=1e-10, atol=1e-14)


def overfit():
    model = Toy()
    make_trainer(max_epochs=2, overfit_batches=2).fit(
        model, ClassificationDataModule(labelled(60), batching=MaxTokens(64))
    )
    return [rows for _, _, rows in model.seen]


@pytest.mark.ranks
def test_overfit_batches_on_two_ranks():
    first, second = on_ranks(2, overfit)
    assert first[:2] == first[2:]
    assert not set(rows_in(first)) & set(rows_in(second))


def fit_on_different_data():
    rank, messages = int(os.environ["RANK"]), []
    for options in (
        {"train": labelled(30)[rank:]},
        {"train": labelled(30), "seed": rank},
        {"train": "absent.csv" if rank else labelled(30)},
    ):
        with pytest.raises((ValueError, OSError, RuntimeError)) as error:
            make_trainer(max_epochs=1).fit(Toy(), ClassificationDataModule(**options))
        messages.append(str(error.value))
    return messages


@pytest.mark.ranks
def test_ranks_that_see_different_data_all_fail_at_once():
    for corpus, seed, absent in on_ranks(2, fit_on_different_data):
        assert "different train data" in corpus
        assert "the corpus" in corpus
        assert "seed" in seed
        assert "absent.csv" in absent


def check_reports():
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert rows_in(first["rows"] + second["rows"]) == list(range(50))
    assert first["weights"] == second["weights"]


@pytest.mark.ranks
def test_two_torchrun_nodes_with_separate_caches_train_as_one():
    write_csv("train.csv", labelled(50))
    options = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    on_ranks(2, torchrun, options, launched.__name__, "ddp", "cache-$GROUP_RANK")
    check_reports()
    assert all(any(Path(f"cache-{node}").iterdir()) for node in range(2))


@pytest.mark.ranks
def test_ddp_spawn(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the launcher leaves its port there
    write_csv("train.csv", labelled(50))
    launched.main("ddp_spawn", "cache")
    check_reports()


class PeekingAtTest(Toy):
    def on_train_start(self):
        if self.trainer.is_global_zero:
            self.peeked = next(iter(self.trainer.datamodule.test_dataloader())).num_rows


def peek_on_rank_zero():
    model = PeekingAtTest()
    make_trainer(max_epochs=1).fit(model, ClassificationDataModule(labelled(9), test=labelled(4)))
    return hasattr(model, "peeked")


@pytest.mark.ranks
def test_one_rank_alone_may_ask_for_another_stages_loader():
    assert on_ranks(2, peek_on_rank_zero) == [True, False]


def evaluate_on_rank_zero_after_fit():
    model, data, trainer = Toy(), ClassificationDataModule(labelled(9), test=labelled(20)), make_trainer(max_epochs=1)
    trainer.fit(model, data)
    model.batches.clear()
    if trainer.is_global_zero:
        make_trainer(devices=1, strategy="auto").test(model, data)
    return rows_in(model.batches)


@pytest.mark.ranks
def test_rank_zero_alone_may_evaluate_after_a_distributed_fit():
    assert on_ranks(2, evaluate_on_rank_zero_after_fit) == [list(range(20)), []]
