"""`fit(model, data.train_dataloader())`, where the Trainer never meets the DataModule."""

from types import SimpleNamespace

import lightning.pytorch
import pytest
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.strategies import DeepSpeedStrategy

from lightning_text_buckets import ClassificationDataModule, MaxTokens
from lightning_text_buckets.datamodules.lightning_state import running_trainer
from tests.datamodules.training.checkpoints import SaveEverywhere, check_every_resume, fit
from tests.ranks import QUIET, make_trainer
from tests.toys import Toy, ToySteps, labelled, rows_in

ROWS = 16


def data(budget=80, **options):
    return ClassificationDataModule(labelled(ROWS), batching=MaxTokens(budget), **options)


def loader():
    return data().train_dataloader()


def stream(**options):
    tokenizer = data().tokenizers["text"]
    return data(streaming=True, tokenizer=tokenizer, classes=list("abc"), buffer_size=8, **options).train_dataloader()


@pytest.fixture
def validating(monkeypatch):
    val = ClassificationDataModule(labelled(ROWS), labelled(9, seed=1), batching=MaxTokens(80))
    monkeypatch.setattr(Toy, "val_dataloader", lambda _: val.val_dataloader())


@pytest.mark.usefixtures("validating")
@pytest.mark.parametrize(
    ("make_loader", "options"),
    [
        (loader, {"max_epochs": 2, "limit_train_batches": 2, "check_val_every_n_epoch": 2}),
        (loader, {"max_steps": 2, "accumulate_grad_batches": 2, "val_check_interval": 2}),
        (stream, {"max_epochs": 1}),
    ],
)
def test_resumes_from_every_hook_of_a_model_that_estimates_its_steps(tmp_path, make_loader, options):
    assert check_every_resume(make_loader, tmp_path, options) > 10


@pytest.mark.parametrize("make_loader", [loader, lambda: stream(steps_per_epoch=3)])
def test_resumes_a_model_that_does_not(tmp_path, make_loader):
    saver = SaveEverywhere(tmp_path, ["on_train_batch_end", "on_train_epoch_end"])
    unbroken = fit(make_loader(), model=Toy(), max_epochs=2, callbacks=[saver])
    for path, trained, _ in saver.saved[:5]:
        assert fit(make_loader(), path, Toy(), max_epochs=2).seen == unbroken.seen[trained:], path.name


@pytest.mark.parametrize(
    ("package", "saved", "resumed"), [(lightning.pytorch, loader, loader), (pl, loader, data), (pl, data, loader)]
)
def test_an_epoch_that_was_cut_short_is_finished(package, saved, resumed):
    class Model(ToySteps, package.LightningModule):
        pass

    model, trainer = Model(schedule=True), make_trainer(package, max_steps=2)
    trainer.fit(model, saved())
    trainer.save_checkpoint("a.ckpt")
    make_trainer(package, max_epochs=1).fit(model, resumed(), ckpt_path="a.ckpt")
    assert rows_in(model.batches) == list(range(ROWS))


def test_another_policy_resumes_between_batches_and_is_refused_within_one(tmp_path):
    saver = SaveEverywhere(tmp_path, ["on_train_batch_start", "on_train_batch_end"])
    first = fit(loader(), max_epochs=1, callbacks=[saver]).batches[:1]
    (between, *_), (within, *_) = saver.saved[1:3]
    assert rows_in(first + fit(data(24).train_dataloader(), between, max_epochs=1).batches) == list(range(ROWS))
    with pytest.raises(ValueError, match="pass the DataModule"):
        fit(data(24).train_dataloader(), within, max_epochs=1)


def test_loaders_that_lightning_combines_resume(tmp_path):
    class Both(Toy):
        def training_step(self, batches, batch_idx):
            return sum(Toy.training_step(self, batch, batch_idx) for batch in batches)

    def loaders():
        return [loader(), data(48).train_dataloader()]

    saver = SaveEverywhere(tmp_path, ["on_train_batch_end"])
    unbroken = fit(loaders(), model=Both(schedule=True), max_epochs=1, callbacks=[saver])
    for path, trained, _ in saver.saved:
        assert fit(loaders(), path, Both(schedule=True), max_epochs=1).seen == unbroken.seen[trained:], path.name


@pytest.mark.parametrize("source", [data, loader, stream])
def test_deepspeed_finds_a_batch_size(source):
    class Asking(Toy):
        def setup(self, stage):
            self.found = DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=self))

    model = fit(source(), model=Asking(), max_epochs=1)
    assert model.found == 1
    assert rows_in(model.batches) == list(range(ROWS))


def test_a_loader_knows_its_trainer_through_an_iterable_of_the_users_and_a_nested_run():
    seen = []

    class Wrapper:
        def __iter__(self):
            for batch in loader():
                make_trainer().predict(Toy(), loader())
                seen.append(running_trainer())
                yield batch

    trainer = make_trainer(max_steps=1)
    trainer.fit(Toy(), Wrapper())
    assert set(seen) == {trainer}
    assert running_trainer() is None


def test_a_trainer_without_our_loaders_is_left_alone():
    class Unhashable(pl.Trainer):
        __hash__ = None

    trainer = Unhashable(max_steps=2, **QUIET)
    trainer.fit(BoringModel())
    assert (trainer.global_step, running_trainer()) == (2, None)
    assert "training_step" not in vars(trainer.strategy)


def test_a_training_loader_can_be_predicted_on():
    assert rows_in(make_trainer().predict(Toy(), loader())) == list(range(ROWS))
