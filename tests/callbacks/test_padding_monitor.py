import time

import numpy as np
import pytest
import pytorch_lightning as pl
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_text_buckets import FixedSize, PaddingMonitor, Seq2SeqDataModule, WordVocab
from tests.callbacks.learners import Learner, Recorder, learnable, make_data, train
from tests.ranks import make_trainer, on_ranks
from tests.toys import Toy, pairs


def figures(lines, name):
    return {line["step"]: line[f"batching/{name}"] for line in lines if f"batching/{name}" in line}


def monitored(streaming=False):
    """What was logged once an epoch, the real and padded tokens of each batch as the model saw it, and their shapes."""
    tokenizer = Seq2SeqDataModule(pairs(50), tokenizer=WordVocab()).tokenizers["source"]
    data = Seq2SeqDataModule(pairs(50), batching=FixedSize(7), tokenizer=tokenizer, streaming=streaming)
    model, logger = Toy(), Recorder()
    make_trainer(max_epochs=1, logger=logger, log_every_n_steps=99, callbacks=[PaddingMonitor()]).fit(model, data)
    real = [int(b["attention_mask"][b.row_mask].sum() + (b["labels"][b.row_mask] >= 0).sum()) for b in model.batches]
    padded = [batch["input_ids"].numel() + batch["labels"].numel() for batch in model.batches]
    return logger.lines, real, padded, len({(b["input_ids"].shape, b["labels"].shape) for b in model.batches})


def monitored_twice():
    dist.new_group = None  # another group would need connections of its own between the machines
    return monitored(), monitored(streaming=True)


@pytest.mark.ranks
def test_the_figures_are_those_of_all_ranks_batches():
    for ranks in zip(*on_ranks(2, monitored_twice), strict=True):
        ((line,), _), real, padded, shapes = zip(*ranks, strict=True)
        assert line["batching/distinct_shapes"] == max(shapes)
        assert line["batching/padding_share"] == pytest.approx(1 - np.sum(real) / np.sum(padded))
        assert line["batching/step_efficiency"] == pytest.approx(np.sum(real) / (2 * np.max(padded, axis=0).sum()))


def test_it_logs_with_lightning_and_at_each_epoch_s_end_and_changes_nothing():
    def data():
        return make_data(batching=FixedSize(12), transform=lambda batch: (batch["input_ids"], batch["labels"]))

    options = {"log_every_n_steps": 3, "accumulate_grad_batches": 2}
    run = train(Learner(), data(), PaddingMonitor(), **options)
    assert list(figures(run["logged"], "padding_share")) == [2, 4, 5, 8, 9]
    assert [line["step"] for line in run["logged"] if "loss_step" in line] == [2, 5, 8]
    run["logged"] = [line for line in run["logged"] if "batching/padding_share" not in line]
    assert run == train(Learner(), data(), **options)


def test_time_is_that_of_training_and_waiting_is_told_apart(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds, value=None):
        clock[0] += seconds
        return value

    class Timed(Learner):
        def training_step(self, batch, batch_idx):
            return taking(3, super().training_step(batch, batch_idx))

        def validation_step(self, batch, batch_idx):
            taking(1000)

    rows = [{**row, "text": "w1 w2 w3"} for row in learnable(40)]
    data = make_data(train=rows, val=rows, batching=FixedSize(8), transform=lambda batch: taking(1, batch))
    tokens = next(iter(data.train_dataloader()))["input_ids"].numel()
    options = {"log_every_n_steps": 3, "val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1}
    lines = train(Timed(), data, PaddingMonitor(), **options)["logged"]
    assert set(figures(lines, "data_wait_share").values()) == {1 / 4}
    assert set(figures(lines, "tokens_per_second").values()) == {tokens / 4}


def test_a_run_resumed_in_mid_epoch_logs_the_same():
    saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    unbroken = train(Learner(), make_data(), PaddingMonitor(), saver, enable_checkpointing=True)["logged"]
    resumed = train(Learner(), make_data(), PaddingMonitor(), ckpt_path="step=3.ckpt")["logged"]
    assert list(figures(resumed, "padding_share").items()) == list(figures(unbroken, "padding_share").items())[3:]


def test_a_plain_loader_is_refused():
    with pytest.raises(ValueError, match="needs the training loader of a text DataModule"):
        train(Learner(), DataLoader(range(9)), PaddingMonitor())
