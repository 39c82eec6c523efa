import warnings

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from lightning_text_buckets import (
    Batch,
    ClassificationDataModule,
    LengthBatchSampler,
    MaxTokens,
    NamedSets,
    Seq2SeqDataModule,
)
from tests.ranks import make_trainer
from tests.toys import Toy, ToySteps, labelled, pairs, rows_in


def classification(**options):
    splits = {"train": labelled(60), "val": labelled(20, 1), "test": labelled(21, 2), "predict": labelled(22, 3)}
    return ClassificationDataModule(**splits | options, batching=MaxTokens(64))


@pytest.fixture
def no_warnings(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
        warnings.filterwarnings("ignore", ".*available but not used")
        yield


@pytest.mark.usefixtures("no_warnings")
@pytest.mark.parametrize("package", [pytorch_lightning, lightning.pytorch], ids=lambda package: package.__name__)
def test_every_stage_runs_without_a_warning(package):
    class Model(ToySteps, package.LightningModule):
        def test_step(self, batch, batch_idx):
            super().test_step(batch, batch_idx)
            self.log("rows", float(batch.num_rows))  # Lightning infers the batch size

    model, data, trainer = Model(), classification(), make_trainer(package, max_epochs=1)
    trainer.fit(model, data)
    assert rows_in(model.batches) == list(range(60))
    trainer.validate(model, data)
    assert sorted(model.validated[-1][1]) == list(range(20))
    model.batches.clear()
    trainer.test(model, data)
    assert rows_in(model.batches) == list(range(21))
    assert rows_in(trainer.predict(model, data)) == list(range(22))
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader(), data.predict_dataloader()
    assert all(isinstance(loader, DataLoader) for loader in loaders)


@pytest.mark.usefixtures("no_warnings")
@pytest.mark.parametrize("has_validation_step", [True, False])
def test_no_validation_split_causes_no_warning(has_validation_step):
    class Model(Toy):
        if not has_validation_step:
            validation_step = pytorch_lightning.LightningModule.validation_step

    model = Model()
    make_trainer(max_epochs=1).fit(model, classification(val=None))
    assert rows_in(model.batches) == list(range(60))
    assert not model.validated


def test_a_trainer_with_no_flags():
    class Stopping(Toy):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    model = Stopping()
    pytorch_lightning.Trainer().fit(model, classification())
    assert rows_in(model.batches) == list(range(60))


@pytest.mark.usefixtures("no_warnings")
@pytest.mark.parametrize(
    ("options", "steps", "validations"),
    [
        ({"fast_dev_run": 2}, 2, 1),
        ({"limit_train_batches": 3, "limit_val_batches": 0.5}, 6, 2),
        ({"limit_train_batches": 6, "val_check_interval": 2}, 12, 6),
        ({"limit_train_batches": 6, "val_check_interval": 0.5, "accumulate_grad_batches": 4}, 12, 4),
        ({"overfit_batches": 2}, 4, 2),
    ],
)
def test_trainer_flags(options, steps, validations):
    model = Toy()
    make_trainer(max_epochs=2, num_sanity_val_steps=0, **options).fit(model, classification())
    assert (len(model.seen), len(model.validated)) == (steps, validations)
    if "fast_dev_run" not in options:
        first, second = ([rows for at, _, rows in model.seen if at == epoch] for epoch in (0, 1))
        assert (first == second) == ("overfit_batches" in options)


@pytest.mark.parametrize("precision", ["bf16-true", "64-true", "bf16-mixed"])
def test_a_batch_keeps_its_attributes_under_every_precision(precision):
    model, data = Toy(), Seq2SeqDataModule(test=pairs(9), train=pairs(30), batching=MaxTokens(64))
    make_trainer(precision=precision).test(model, data)
    for cast, original in zip(model.batches, data.test_dataloader(), strict=True):
        assert isinstance(cast, Batch)
        assert (cast.loss_scale, cast.references) == (original.loss_scale, original.references)
        torch.testing.assert_close(
            (cast.inputs, cast.indices, cast.lengths), (original.inputs, original.indices, original.lengths)
        )


def test_named_sets_are_evaluated_apart():
    model, data = Toy(), classification(test=NamedSets({"news": labelled(30, 5), "chat": labelled(4, 6)}))
    trainer = make_trainer()
    trainer.test(model, data)
    assert [loader.name for loader in trainer.test_dataloaders] == ["news", "chat"]
    for name, size in ("news", 30), ("chat", 4):
        assert rows_in([batch for batch in model.batches if set(batch.corpus) == {name}]) == list(range(size))


def test_a_loader_given_to_the_trainer_directly_is_reshuffled():
    direct, through_module = Toy(), Toy()
    make_trainer(max_epochs=3, limit_val_batches=0).fit(direct, classification().train_dataloader())
    make_trainer(max_epochs=3).fit(through_module, classification())
    assert direct.seen == through_module.seen


def test_a_second_fit_goes_on_with_the_next_epoch():
    model, unbroken, data, trainer = Toy(), Toy(), classification(), make_trainer(max_epochs=1)
    trainer.fit(model, data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data)
    make_trainer(max_epochs=2).fit(unbroken, classification())
    assert model.seen == unbroken.seen


def test_loading_draws_no_random_numbers_from_torch():
    before = torch.get_rng_state()
    assert rows_in(classification().train_dataloader()) == list(range(60))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("call", "split"), [("fit", "train"), ("validate", "val"), ("predict", "predict")])
def test_a_missing_split_is_named(call, split):
    with pytest.raises(ValueError, match=f"{split}= was not given"):
        getattr(make_trainer(max_epochs=1), call)(Toy(), classification(**{split: None}))


def test_a_subclass_may_bring_its_own_validation():
    class ValidatingOnTest(ClassificationDataModule):
        def val_dataloader(self):
            return self.test_dataloader()

    model = Toy()
    make_trainer(max_epochs=1).fit(model, ValidatingOnTest(labelled(9), test=labelled(5)))
    assert sorted(model.validated[-1][1]) == list(range(5))


def test_a_trainer_reshuffles_the_plain_sampler():
    class Noting(Toy):
        def training_step(self, batch, batch_idx):
            self.seen.append(batch.tolist())

    model, sampler = Noting(), LengthBatchSampler([5] * 12, MaxTokens(20))
    make_trainer(max_epochs=2).fit(model, DataLoader(range(12), batch_sampler=sampler))
    assert model.seen[:3] != model.seen[3:] == list(sampler)
