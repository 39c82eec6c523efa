"""A `DatasetDataModule` under a real Trainer."""

import multiprocessing
import os
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import DDPStrategy

from lightning_text_buckets import BudgetFinder, DatasetDataModule, LRFinder, OrderedPredictions, PaddingMonitor
from tests.ranks import make_trainer, on_ranks
from tests.speech import Clips, Listener, clip_data, count_frames
from tests.toys import rows_in


class Rows(pl.Callback):
    """Unlike the model, a callback does not see the finders' steps."""

    def __init__(self):
        self.batches = []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.batches.append(batch.indices.tolist())


def fit_with_all_callbacks(checkpoint, limits):
    multiprocessing.set_start_method("fork", force=True)  # as in a rank that torchrun has started
    data = clip_data(Clips(120), val=Clips(2), predict=Clips(7), num_workers=1)
    rows, predictions, model = Rows(), OrderedPredictions(), Listener()
    finder = BudgetFinder(search=True, limit=128)
    callbacks = [rows, finder, LRFinder(num_steps=10), PaddingMonitor(), predictions]
    logger = CSVLogger(".", version=int(bool(checkpoint)))
    trainer = make_trainer(callbacks=callbacks, logger=logger, log_every_n_steps=1, num_sanity_val_steps=0, **limits)
    trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
    trainer.save_checkpoint("stopped.ckpt", weights_only=False)
    trainer.predict(model, data)
    return rows.batches, model.validated, predictions.predictions, data.batching.max_tokens


@pytest.mark.ranks
def test_a_run_stopped_on_2_ranks_and_resumed_on_3_sees_each_row_once():
    first = on_ranks(2, fit_with_all_callbacks, None, {"max_steps": 4})
    second = on_ranks(3, fit_with_all_callbacks, "stopped.ckpt", {"max_epochs": 1})
    assert [len(batches) for batches, *_ in first] == [4, 4]
    assert rows_in(batch for batches, *_ in first + second for batch in batches) == list(range(120))
    assert rows_in(validated for _, validated, *_ in second) == [0, 1]
    for *_, predictions, budget in first + second:
        assert (predictions, budget) == ([f"clip {row}" for row in range(7)], 128)
    assert Path("lightning_logs/version_0/lr_finder.json").is_file()
    assert "batching/padding_share" in Path("lightning_logs/version_1/metrics.csv").read_text()


def fit_one_row():
    model = Listener()
    make_trainer(max_epochs=1).fit(model, clip_data(Clips(1)))
    return model.seen, (model.head.weight - Listener().head.weight).detach().numpy()


@pytest.mark.ranks
def test_a_rank_with_filler_alone_adds_nothing_to_the_gradient():
    (seen, step), (other_seen, _) = on_ranks(2, fit_one_row)
    assert sorted(seen + other_seen) == [[], [0]]
    assert step == pytest.approx(fit_one_row()[1], abs=1e-7)
    assert step.any()


def fit_other_lengths_on_each_rank():
    clips = Clips()
    clips.lengths[0] += int(os.environ["RANK"])
    with pytest.raises(ValueError, match="see different train data; they differ in: lengths"):
        make_trainer(max_epochs=1).fit(Listener(), clip_data(clips))


@pytest.mark.ranks
def test_ranks_must_have_the_same_dataset():
    on_ranks(2, fit_other_lengths_on_each_rank)


def stop_early(data):
    model, trainer = Listener(), make_trainer(max_steps=20)
    trainer.fit(model, data)
    trainer.save_checkpoint("early.ckpt")
    return model


@pytest.mark.parametrize("given", [lambda data: data, lambda data: data.train_dataloader()], ids=["module", "loader"])
def test_a_resume_with_other_workers_augments_as_the_unbroken_run_did(given):
    unbroken, resumed = Listener(), Listener()
    make_trainer(max_epochs=3).fit(unbroken, given(clip_data(Clips(augment=True))))
    first = stop_early(given(clip_data(Clips(augment=True), num_workers=2)))
    make_trainer(max_epochs=3).fit(resumed, given(clip_data(Clips(augment=True))), ckpt_path="early.ckpt")
    assert first.draws + resumed.draws == unbroken.draws
    assert torch.equal(resumed.head.weight, unbroken.head.weight)


def test_a_changed_dataset_is_not_resumed_but_may_be_evaluated():
    stop_early(clip_data())
    reordered = [Clips()[row] for row in reversed(range(60))]
    for data, change in [
        (clip_data(Clips(61)), "it had 60 examples, and now has 61"),
        (clip_data(reordered), "other lengths, or another order"),
        (clip_data(targets=lambda clip: 2), "other targets"),
    ]:
        with pytest.raises(ValueError, match=f"the training dataset has changed: .*{change}"):
            make_trainer(max_epochs=2).fit(Listener(), data, ckpt_path="early.ckpt")
    model, train = Listener(), Clips(61)
    make_trainer().validate(model, clip_data(train, val=Clips(5)), ckpt_path="early.ckpt", verbose=False)
    assert (sorted(model.validated), train.read) == (list(range(5)), [])


class Limited(Listener):
    def training_step(self, batch, batch_idx):
        if batch["frames"].shape[:2].numel() > 60:
            raise torch.OutOfMemoryError("no room")
        return super().training_step(batch, batch_idx)


def test_the_budget_finder_names_the_batch_or_finds_a_budget():
    with pytest.raises(torch.OutOfMemoryError, match=r"frames \[\d+, \d+, 80\]"):
        make_trainer(max_epochs=1, callbacks=[BudgetFinder()]).fit(Limited(), clip_data())
    data, rows = clip_data(), Rows()
    make_trainer(max_epochs=1, callbacks=[BudgetFinder(search=True), rows]).fit(Limited(), data)
    assert 50 <= data.batching.max_tokens <= 60
    assert rows_in(rows.batches) == list(range(60))


def test_frames_are_cast_to_the_trainers_precision():
    model = Listener()
    make_trainer(max_epochs=1, precision="bf16-true").fit(model, clip_data(targets=count_frames))
    assert rows_in(model.seen) == list(range(60))


@pytest.mark.ranks
def test_spawned_ranks_get_a_module_that_has_been_used(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the launcher leaves its port there
    data = clip_data(predict=Clips(9))
    next(iter(data.predict_dataloader()))
    spawn = DDPStrategy(start_method="forkserver")  # as ddp_spawn, with Lightning imported already
    trainer = make_trainer(devices=2, strategy=spawn, callbacks=[OrderedPredictions("names.txt")])
    trainer.predict(Listener(), data, return_predictions=False)
    assert Path("names.txt").read_text().splitlines() == [f"clip {row}" for row in range(9)]


def test_a_missing_training_split_is_named():
    data = DatasetDataModule(val=Clips(2), lengths=count_frames, collate=list)
    with pytest.raises(ValueError, match="train= was not given"):
        make_trainer(max_epochs=1).fit(Listener(), data)
