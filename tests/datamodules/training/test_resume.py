import os
import signal
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from lightning_text_buckets import (
    Buckets,
    CharVocab,
    ClassificationDataModule,
    FixedSize,
    MaxTokens,
    Mix,
    Seq2SeqDataModule,
)
from lightning_text_buckets.loading.collator import Collator
from tests.datamodules.training.checkpoints import SaveEverywhere, check_every_resume, fit
from tests.ranks import make_trainer, on_ranks
from tests.toys import Toy, labelled, pairs, rows_in, write_csv

ROWS = 90


def small():
    return ClassificationDataModule(labelled(28), labelled(12, seed=1), batching=MaxTokens(80))


def small_without_validation():
    return ClassificationDataModule(labelled(28), batching=MaxTokens(80))


def small_mix():
    mix = Mix({"large": pairs(20), "small": pairs(3, seed=1)}, temperature=5)
    return Seq2SeqDataModule(mix, batching=MaxTokens(80))


def for_two_ranks():
    return Seq2SeqDataModule(pairs(40), pairs(12, seed=1), batching=MaxTokens(80))


def larger(batching=None, **options):
    return ClassificationDataModule(labelled(ROWS), labelled(7, seed=1), batching=batching or MaxTokens(48), **options)


@pytest.mark.parametrize(
    ("make_data", "options"),
    [
        (small, {"max_epochs": 2}),
        (small, {"max_epochs": 2, "max_steps": 100}),
        (small, {"max_steps": 8, "val_check_interval": 2}),
        (small, {"max_epochs": 2, "accumulate_grad_batches": 3, "val_check_interval": 2}),
        (small, {"max_epochs": 2, "limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1}),
        (small_without_validation, {"max_epochs": 2, "max_steps": 100}),
        (small_mix, {"max_epochs": 2}),
    ],
)
def test_resumes_from_every_hook_of_every_step(tmp_path, make_data, options):
    assert check_every_resume(make_data, tmp_path, options) > 15


@pytest.mark.ranks
def test_resumes_from_every_step_on_two_ranks(tmp_path):
    hooks = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"
    options = {"max_epochs": 2, "accumulate_grad_batches": 2}
    assert min(on_ranks(2, check_every_resume, for_two_ranks, tmp_path, options, hooks)) > 10


@pytest.mark.parametrize("saved_by", ["hand", "ModelCheckpoint"])
def test_an_epoch_that_max_steps_cut_short_is_finished(saved_by):
    unbroken = fit(larger(), model=Toy(), max_epochs=2)
    first = Toy()
    trainer = make_trainer(max_steps=5, enable_checkpointing=True, callbacks=[ModelCheckpoint(".", "last")])
    trainer.fit(first, larger())
    if saved_by == "hand":
        trainer.save_checkpoint("last.ckpt")
    rest = fit(larger(), "last.ckpt", Toy(), max_epochs=2)
    assert first.seen + rest.seen == unbroken.seen
    assert rest.weights() == unbroken.weights()


def stop_after(steps, checkpoint, save_as, batching=None):
    model = Toy()
    saved_steps = torch.load(checkpoint)["global_step"] if checkpoint else 0
    trainer = make_trainer(max_epochs=2, max_steps=saved_steps + steps, num_sanity_val_steps=0)
    trainer.fit(model, larger(batching), ckpt_path=checkpoint)
    trainer.save_checkpoint(save_as)
    return model.seen, model.validated


def test_a_numpy_seed_leaves_the_checkpoint_loadable():
    trainer = make_trainer(max_steps=2)
    trainer.fit(Toy(), larger(seed=np.int64(3)))
    trainer.save_checkpoint("a.ckpt")
    state = torch.load("a.ckpt", weights_only=True)["ClassificationDataModule"]
    assert state["progress"]["loader"]["legs"][0]["seed"] == 3


def test_resumes_twice_in_one_epoch():
    legs = stop_after(2, None, "a.ckpt"), stop_after(3, "a.ckpt", "b.ckpt"), stop_after(999, "b.ckpt", "c.ckpt")
    assert [step for seen, _ in legs for step in seen] == fit(larger(), max_epochs=2).seen


class Killer(pl.Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if trainer.current_epoch == 1 and batch_idx == 5:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def fit_and_report(checkpoint=None, killed=False):
    callbacks = [ModelCheckpoint(".", "last", every_n_train_steps=1, enable_version_counter=False), Killer()]
    options = {"enable_checkpointing": True, "callbacks": callbacks} if killed else {}
    model = fit(larger(), checkpoint, max_epochs=3, accumulate_grad_batches=2, **options)
    return model.seen, model.weights()


@pytest.mark.ranks
@pytest.mark.parametrize("world_size", [1, 2])
def test_resumes_a_killed_run(world_size):
    assert on_ranks(world_size, fit_and_report, None, True, may_die=True) == [None] * world_size
    runs = zip(on_ranks(world_size, fit_and_report), on_ranks(world_size, fit_and_report, "last.ckpt"), strict=True)
    for (all_steps, weights), (last_steps, resumed_weights) in runs:
        assert last_steps[0][:2] == (1, 4)
        assert last_steps == all_steps[-len(last_steps) :]
        assert resumed_weights == weights


def check_epochs_are_whole(legs):
    for epoch in range(2):
        batches = [rows for leg in legs for seen, _ in leg for at, _, rows in seen if at == epoch]
        assert rows_in(batches) == list(range(ROWS))
    for validation in zip(*(validated for _, validated in legs[-1]), strict=True):
        assert rows_in([rows for _, rows in validation]) == list(range(7))
    assert len(legs[-1][0][1]) == 2


@pytest.mark.ranks
@pytest.mark.parametrize("world_sizes", [(2, 3), (3, 1), (1, 2), (2, 1, 3, 3)])
def test_resumes_on_another_number_of_ranks(world_sizes):
    legs, checkpoint = [], None
    for leg, world_size in enumerate(world_sizes, 1):
        steps = 999 if leg == len(world_sizes) else 2
        legs.append(on_ranks(world_size, stop_after, steps, checkpoint, f"{leg}.ckpt"))
        checkpoint = f"{leg}.ckpt"
    check_epochs_are_whole(legs)


@pytest.mark.parametrize("steps", [1, 9])
@pytest.mark.parametrize("batching", [MaxTokens(200), MaxTokens(24), FixedSize(50), Buckets(3, max_tokens=64)], ids=str)
def test_resumes_under_another_policy(batching, steps):
    first = stop_after(steps, None, "a.ckpt")
    check_epochs_are_whole([[first], [stop_after(999, "a.ckpt", "b.ckpt", batching)]])


def test_a_mix_in_rounds_resumes_under_another_budget():
    def mixed(budget):
        mix = Mix({"large": labelled(200), "small": labelled(30, seed=1)}, temperature=9)
        return ClassificationDataModule(mix, batching=MaxTokens(budget))

    first, trainer = Toy(), make_trainer(max_steps=20)
    trainer.fit(first, mixed(48))
    trainer.save_checkpoint("a.ckpt")
    rest = fit(mixed(64), "a.ckpt", Toy(), max_epochs=1)
    assert rows_in(first.batches + rest.batches) == rows_in(mixed(48).train_dataloader())


class MoreBatchesForFewerRows:
    def group(self, lengths, rng):
        size = 30 if len(lengths) == ROWS else 1
        return [range(first, min(first + size, len(lengths))) for first in range(0, len(lengths), size)]


def test_the_rest_of_an_epoch_never_takes_more_steps_than_a_whole_one():
    first = stop_after(1, None, "a.ckpt")
    check_epochs_are_whole([[first], [stop_after(999, "a.ckpt", "b.ckpt", MoreBatchesForFewerRows())]])


def test_skipped_rows_are_not_read(monkeypatch):
    stop_after(10, None, "a.ckpt")
    gathered, collate = [], Collator.collate

    def spy(self, table, planned, *others):
        gathered.append(planned.rows.tolist())
        return collate(self, table, planned, *others)

    monkeypatch.setattr(Collator, "collate", spy)
    model = fit(larger(), "a.ckpt", Toy(), max_epochs=1, limit_val_batches=0)
    assert gathered == [rows for _, _, rows in model.seen]


def edit_state(path, edit):
    checkpoint = torch.load(path)
    edit(checkpoint["ClassificationDataModule"])
    torch.save(checkpoint, path)


def test_another_plan_is_refused_unless_the_epoch_may_start_again(monkeypatch):
    stop_after(4, None, "a.ckpt")
    edit_state("a.ckpt", lambda state: state["progress"]["loader"]["legs"][0].update(digest="other"))
    with pytest.raises(ValueError, match="unknown which rows are left"):
        stop_after(999, "a.ckpt", "b.ckpt")
    monkeypatch.setenv("LTB_REPEAT_ROWS", "1")
    with pytest.warns(UserWarning, match="epoch starts again"):
        check_epochs_are_whole([[stop_after(999, "a.ckpt", "b.ckpt")]])


def test_a_checkpoint_of_a_later_release_is_refused():
    stop_after(1, None, "a.ckpt")
    edit_state("a.ckpt", lambda state: state.update(version=99))
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        stop_after(1, "a.ckpt", "b.ckpt")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train": labelled(ROWS)[::-1]}, "the training corpus"),
        ({"tokenizer": CharVocab(), "batching": MaxTokens(999)}, "the tokenizer of text"),
        ({"max_length": 9}, "max_length"),
        ({"classes": ["c", "b", "a"]}, "the classes"),
    ],
)
def test_changed_data_is_refused(change, named):
    stop_after(2, None, "a.ckpt")
    data = ClassificationDataModule(**{"train": labelled(ROWS), "batching": MaxTokens(48), **change})
    with pytest.raises(ValueError, match=f"have changed: {named}.*load_from_checkpoint"):
        fit(data, "a.ckpt", Toy(), max_epochs=1)


def test_changed_data_is_named_even_where_the_weights_no_longer_fit():
    stop_after(2, None, "a.ckpt")
    data = ClassificationDataModule([*labelled(ROWS), {"text": "novel", "label": "a"}])
    with pytest.raises(ValueError, match="have changed: the training corpus"):
        fit(data, "a.ckpt", Toy(vocab_size=data.vocab_size), max_epochs=1)


@pytest.mark.parametrize("train", ["train.csv", None])
def test_evaluates_where_the_training_file_is_gone(train):
    data = ClassificationDataModule(write_csv("train.csv", labelled(30)), test=labelled(5, seed=2))
    trainer, before, after = make_trainer(max_steps=1), Toy(), Toy()
    trainer.fit(Toy(), data)
    trainer.save_checkpoint("a.ckpt")
    trainer.test(before, data)
    Path("train.csv").unlink()

    later = ClassificationDataModule(train, test=labelled(5, seed=2), predict=labelled(3), cache_dir="empty")
    make_trainer().test(after, later, ckpt_path="a.ckpt")
    torch.testing.assert_close(after.batches[0].inputs, before.batches[0].inputs)
    assert later.classes == ["a", "b", "c"]
    assert rows_in(make_trainer().predict(after, later)) == [0, 1, 2]
    assert ClassificationDataModule.load_from_checkpoint("a.ckpt").vocab_size == data.vocab_size


class Plateau(Toy):
    def on_validation_epoch_end(self):
        self.log("flat", 1.0)

    def training_step(self, batch, batch_idx):
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "flat"}


def test_loggers_and_plateau_schedulers_go_on_as_if_unbroken(tmp_path):
    def logged(name, checkpoint=None, callbacks=()):
        logger = CSVLogger(tmp_path, name)
        options = {"max_epochs": 3, "val_check_interval": 0.5, "log_every_n_steps": 1, "limit_train_batches": 4}
        fit(larger(), checkpoint, Plateau(), logger=logger, callbacks=list(callbacks), **options)
        return (Path(logger.log_dir) / "metrics.csv").read_text().splitlines()[1:]

    saver = SaveEverywhere(tmp_path, ["on_train_batch_end"])
    unbroken = logged("unbroken", callbacks=[saver])
    for path, _, _ in saver.saved[:8]:
        resumed = logged(path.stem, path)
        assert resumed == unbroken[-len(resumed) :], path.name


def test_a_loader_resumes_without_a_trainer():
    loader = larger().train_dataloader()
    unbroken = [batch.indices.tolist() for _ in range(2) for batch in loader]
    loader = larger().train_dataloader()
    for done, _ in enumerate(loader, 1):
        resumed = larger().train_dataloader()
        resumed.load_state_dict(loader.state_dict())
        assert [batch.indices.tolist() for _ in range(2) for batch in resumed] == unbroken[done:]


class TakesAnIterator(Toy):
    def training_step(self, dataloader_iter):
        batch, batch_idx, _ = next(dataloader_iter)
        return super().training_step(batch, batch_idx)


def stop_early(model, **options):
    trainer = make_trainer(max_steps=2, **options)
    trainer.fit(model, small_without_validation())
    trainer.save_checkpoint("early.ckpt", weights_only=False)
    return model


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
def test_a_step_that_takes_the_iterator_resumes():
    first = stop_early(TakesAnIterator())
    second = fit(small_without_validation(), "early.ckpt", TakesAnIterator(), max_epochs=1)
    assert rows_in([rows for *_, rows in first.seen + second.seen]) == list(range(28))


@pytest.mark.parametrize("schedule", [False, True])
def test_a_resume_survives_lightnings_own_finder(schedule):
    stop_early(Toy(schedule=schedule))
    finder = pl.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False)
    plain, found = (
        fit(small_without_validation(), "early.ckpt", Toy(schedule=schedule), max_epochs=2, callbacks=callbacks)
        for callbacks in ([], [finder])
    )
    assert found.seen[2:] == plain.seen
    assert (found.global_step, found.weights()) == (plain.global_step, plain.weights())


def test_a_numpy_number_of_accumulated_batches_stays_out_of_the_checkpoint():
    stop_early(Toy(), accumulate_grad_batches=np.int64(2))
    assert torch.load("early.ckpt", weights_only=True)["ClassificationDataModule"]["progress"]["step"] == 4
