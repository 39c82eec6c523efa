"""Dropout goes on after a resume as it would have."""

import os
import random
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from lightning_text_buckets import ClassificationDataModule, MaxTokens
from lightning_text_buckets.datamodules.stepping import rank_states
from tests.datamodules.training.checkpoints import SaveEverywhere, fit
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import vocabulary
from tests.toys import Toy, labelled


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()  # noqa: NPY002


def with_noise(batch):
    batch.noise = draw()
    return batch


class Drawing(Toy):
    def __init__(self):
        super().__init__()
        self.draws = []

    def training_step(self, batch, batch_idx):
        self.draws.append((*draw(), *batch.noise))
        return super().training_step(batch, batch_idx) * sum(self.draws[-1])

    def on_train_epoch_start(self):
        draw()

    def validation_step(self, batch, batch_idx):
        draw()


def make_data(**options):
    ready = {"tokenizer": vocabulary(), "classes": list("abc"), "transform": with_noise}
    return ClassificationDataModule(labelled(16), labelled(2), batching=MaxTokens(64), **ready, **options)


def check_resumes(source, folder, stride=1, **options):
    saver = SaveEverywhere(folder)
    unbroken = fit(source(), model=Drawing(), callbacks=[saver], **options)
    for path, *_ in saver.saved[::stride]:
        torch.load(path, weights_only=True)
        resumed = fit(source(), path, Drawing(), **options)
        assert resumed.draws == unbroken.draws[len(unbroken.draws) - len(resumed.draws) :], path.name
        assert resumed.weights() == unbroken.weights(), path.name


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (make_data, {"accumulate_grad_batches": 2, "val_check_interval": 2}),
        (lambda: make_data(streaming=True), {}),
        (lambda: make_data().train_dataloader(), {"accumulate_grad_batches": 3, "limit_val_batches": 0}),
    ],
    ids=["indexed", "streamed", "bare"],
)
def test_a_resume_from_any_hook_is_bit_identical(tmp_path, source, options):
    check_resumes(source, tmp_path, max_epochs=2, **options)


def test_a_plateau_scheduler_takes_the_step_that_was_due(tmp_path):
    class Plateauing(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("flat", 1.0)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "flat"}}

    saver = SaveEverywhere(tmp_path, ["on_train_epoch_start", "on_validation_end", "on_train_epoch_end"])
    unbroken = fit(make_data(), model=Plateauing(), callbacks=[saver], max_epochs=3)
    for path, *_ in saver.saved:
        assert fit(make_data(), path, Plateauing(), max_epochs=3).weights() == unbroken.weights(), path.name


def stop_early(path):
    pl.seed_everything(0)
    trainer, model = make_trainer(max_steps=1), Drawing()
    trainer.fit(model, make_data())
    draw()
    trainer.save_checkpoint(path)
    return model.draws


def go_on(path):
    pl.seed_everything(0)
    return fit(make_data(), path, Drawing(), max_epochs=2).draws


def resume_on_ranks(folder):
    pl.seed_everything(int(os.environ["RANK"]))
    check_resumes(make_data, folder, stride=4, max_epochs=2)
    return go_on(f"{folder}/one.ckpt")


@pytest.mark.ranks
def test_ranks_get_their_own_generators_back_or_else_new_ones(tmp_path):
    before = stop_early("one.ckpt")
    unbroken = (pl.seed_everything(0), fit(make_data(), model=Drawing(), max_epochs=2).draws)[1]
    assert before + go_on("one.ckpt") == unbroken
    first, second = on_ranks(2, resume_on_ranks, tmp_path)
    values = np.ravel(unbroken + first + second)
    assert len(set(values)) == len(values)


def test_a_checkpoint_without_generators_replays_none():
    before, checkpoint = stop_early("a.ckpt"), torch.load("a.ckpt")
    del checkpoint["ltb_run"]
    torch.save(checkpoint, "a.ckpt")
    assert not set(np.ravel(before)) & set(np.ravel(go_on("a.ckpt")))


def save_on_the_first_rank_alone(path):
    rank_states._PATIENCE = timedelta(seconds=0.2)
    trainer = make_trainer(max_steps=1)
    trainer.fit(Drawing(), make_data())
    if trainer.is_global_zero:
        torch.save(trainer._checkpoint_connector.dump_checkpoint(False), path)
    trainer.strategy.barrier()
    assert Path(path).exists()
    return go_on(path)


@pytest.mark.ranks
def test_one_rank_may_save_alone(tmp_path):
    first, second = on_ranks(2, save_on_the_first_rank_alone, tmp_path / "a.ckpt")
    assert not set(np.ravel(first)) & set(np.ravel(second))
