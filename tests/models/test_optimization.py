"""Optimizers, schedules and label smoothing, under either name of Lightning."""

import csv
import math
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, strategies as st
from torch.nn import functional as F
from torch.optim import SGD, AdamW, lr_scheduler

from lightning_text_buckets import LRFinder, MaxTokens, models
from lightning_text_buckets.datamodules.lightning_state import Callback
from lightning_text_buckets.models import CosineSchedule, LinearSchedule, TransformerClassifier, base
from tests.models.cases import TASKS, make_data, make_model
from tests.ranks import make_trainer

SCHEDULES = [LinearSchedule, CosineSchedule, models.InverseSqrtSchedule, models.ConstantSchedule]


class Rates(Callback):
    def __init__(self):
        self.used = []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        (rate,) = {group["lr"] for group in optimizer.param_groups}
        self.used.append(rate)


def fit(model=None, *, ckpt_path=None, family="ours", trainer=None, **options):
    """The Trainer, and the rate of each step."""
    data, rates = make_data("classes", family, batching=MaxTokens(32)), Rates()
    trainer = {"max_epochs": 2, "limit_val_batches": 0} | (trainer or {})
    trainer = make_trainer(**trainer | {"callbacks": [rates, *trainer.get("callbacks", [])]})
    trainer.fit(model or make_model("classes", family, data, **options), data, ckpt_path=ckpt_path, weights_only=True)
    return trainer, rates.used


def schedule_of(kind, steps, **options):
    return kind(SGD([torch.zeros(1)], 1.0), steps, **options)


@given(st.sampled_from(SCHEDULES), st.sampled_from([1, 2, 7, 300, -1, math.inf]), st.sampled_from([0, 0.1, 0.9, 5]))
def test_every_step_has_a_rate_and_the_peak_is_the_given_one(kind, steps, warmup):
    factors = list(map(schedule_of(kind, steps, warmup=warmup).factor, range(400)))
    assert (min(factors) > 0, max(factors)) == (True, 1)


@pytest.mark.parametrize(("kind", "name"), [*zip(SCHEDULES, ["linear", "cosine", "inverse_sqrt"], strict=False)])
def test_a_schedule_is_that_of_transformers_but_for_its_steps_at_zero(kind, name):
    theirs = pytest.importorskip("transformers").get_scheduler(name, SGD([torch.zeros(1)], 1.0), 10, 101)
    ours = schedule_of(kind, 100)
    assert [ours.factor(step) for step in range(100)] == pytest.approx(list(map(theirs.lr_lambdas[0], range(1, 101))))


def test_norms_and_biases_do_not_decay():
    trainer, _ = fit(weight_decay=0.5, trainer={"max_steps": 1})
    decay = {each: group["weight_decay"] for group in trainer.optimizers[0].param_groups for each in group["params"]}
    assert decay == {each: 0.5 * (each.ndim > 1) for each in trainer.lightning_module.parameters()}


def test_partials_come_back_from_a_checkpoint_of_plain_values():
    options = {"optimizer": partial(SGD, lr=0.2, momentum=0.9), "scheduler": partial(CosineSchedule, warmup=3)}
    saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=5, save_top_k=-1)
    whole, rates = fit(**options, trainer={"callbacks": [saver], "enable_checkpointing": True})
    assert rates[:3] == pytest.approx([0.2 / 3, 0.4 / 3, 0.2])
    loaded = TransformerClassifier.load_from_checkpoint("step=5.ckpt", weights_only=True)
    assert fit(loaded, ckpt_path="step=5.ckpt")[1] == rates[5:]
    torch.testing.assert_close(loaded.state_dict(), whole.lightning_module.state_dict(), rtol=0, atol=0)


def test_a_function_is_not_restored_and_nothing_else_is_called():
    fit(scheduler=partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 1))[0].save_checkpoint("model.ckpt")
    loaded = TransformerClassifier.load_from_checkpoint("model.ckpt", weights_only=True)
    with pytest.raises(ValueError, match=r"load_from_checkpoint\(path, scheduler="):
        fit(loaded)
    with pytest.raises(ValueError, match=r"optimizer builtins\.print cannot be made"):
        fit(optimizer={"class": "builtins.print", "options": {}})


def test_other_schedulers_follow_steps_epochs_or_the_validation_loss():
    _, rates = fit(lr=1.0, scheduler=partial(lr_scheduler.StepLR, step_size=1, gamma=0.5))
    assert rates == [1.0] * (len(rates) // 2) + [0.5] * (len(rates) // 2)
    _, rates = fit(scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.1))
    assert (len(set(rates)), rates[-1]) == (len(rates), pytest.approx(0.1 / 25 / 1e4))
    plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.99)
    assert fit(lr=0.01, scheduler=plateau, trainer={"max_epochs": 3, "limit_val_batches": 1})[1][-1] == 0.001


def test_a_run_that_is_resumed_with_more_epochs_follows_the_longer_schedule():
    trainer, first = fit()
    trainer.save_checkpoint("model.ckpt")
    longer = {"max_epochs": 4}
    assert fit(ckpt_path="model.ckpt", trainer=longer)[1] == fit(trainer=longer)[1][len(first) :]
    # With fewer steps in an epoch, as on more ranks, half of the run is still to come.
    _, rates = fit(ckpt_path="model.ckpt", trainer=longer | {"accumulate_grad_batches": 4})
    assert rates[0] == pytest.approx(3e-3 / 2, rel=0.3)
    assert rates == sorted(set(rates), reverse=True)


def test_a_run_that_began_with_one_group_resumes_with_it(monkeypatch):
    saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=5, save_top_k=-1)
    with monkeypatch.context() as patched:
        patched.setattr("lightning_text_buckets.models.optimization.parameter_groups", lambda model: model.parameters())
        whole, _ = fit(weight_decay=1.0, trainer={"callbacks": [saver], "enable_checkpointing": True})
    resumed, _ = fit(weight_decay=1.0, ckpt_path="step=5.ckpt")
    torch.testing.assert_close(resumed.lightning_module.state_dict(), whole.lightning_module.state_dict())


def test_the_finder_sets_the_peak_of_a_given_schedule():
    finder = LRFinder(num_steps=12, end_lr=1e-3)
    options = {"optimizer": partial(AdamW, lr=0.5, betas=(0.8, 0.9)), "scheduler": partial(CosineSchedule, warmup=2)}
    trainer, rates = fit(family="bert", **options, trainer={"callbacks": [finder]})
    assert rates[-trainer.global_step :][:2] == pytest.approx([finder.suggestion / 2, finder.suggestion])
    assert trainer.lightning_module.hparams.lr == finder.suggestion


def test_the_rate_and_the_norm_are_found_only_for_steps_that_are_logged(monkeypatch):
    norms = []

    def by_torch(model, ours=base.gradient_norm):
        norms.append(float(torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])))
        return ours(model)

    monkeypatch.setattr(base, "gradient_norm", by_torch)
    logged = {"logger": pl.loggers.CSVLogger(".", "log", ""), "log_every_n_steps": 3, "accumulate_grad_batches": 2}
    _, rates = fit(trainer=logged | {"gradient_clip_val": 1e-3})
    lines = list(csv.DictReader(Path("log/metrics.csv").read_text().splitlines()))
    assert [float(line["train/lr"]) for line in lines] == pytest.approx(rates[2::3])
    assert [float(line["train/grad_norm"]) for line in lines] == pytest.approx(norms)


@pytest.mark.parametrize("task", TASKS)
def test_labels_are_smoothed_in_training_only(task):
    data = make_data(task)
    model, (batch,) = make_model(task, "ours", data, label_smoothing=0.2, dropout=0.0), data.train_dataloader()
    logits, labels = model.logits_for(batch), batch["labels"]
    logits, labels = (logits[:, :-1], labels[:, 1:]) if task == "causal" else (logits, labels)
    for is_training in True, False:
        expected = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), label_smoothing=0.2 * is_training)
        torch.testing.assert_close(model.train(is_training).summed_loss(batch) / batch.total_weight, expected)


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(ValueError, match=r"lr is 0\.1 in the model and 0\.2 in its optimizer"):
        TransformerClassifier(5, 2, lr=0.1, optimizer=partial(SGD, lr=0.2))
    with pytest.raises(ValueError, match="no labels to smooth"):
        TransformerClassifier(5, 1, task="regression", label_smoothing=0.1)
    with pytest.raises(ValueError, match="scheduler must be a partial"):
        TransformerClassifier(5, 2, scheduler="cosine")
    with pytest.raises(ValueError, match="optimizer takes none"):
        fit(lr=0.1, optimizer=lambda groups: SGD(groups, 0.2))
    with pytest.raises(ValueError, match="warmup must be"):
        schedule_of(LinearSchedule, 10, warmup=1.5)


@pytest.mark.parametrize(("task", "family"), [("seq2seq", "ours"), ("classes", "bert")])
def test_both_names_of_lightning_give_one_result(task, family, recwarn):
    unified, found = pytest.importorskip("lightning.pytorch"), []
    for package in pl, unified:
        data = make_data(task, family, batching=MaxTokens(64))
        model, trainer = make_model(task, family, data, max_new_tokens=3), make_trainer(package, max_epochs=1)
        trainer.fit(model, data)
        trainer.save_checkpoint("model.ckpt")
        found.append(trainer.test(model, data, ckpt_path="model.ckpt", weights_only=True, verbose=False))
        # FSDP wraps no model that seems to shard itself.
        assert not package.utilities.model_helpers.is_overridden("configure_model", model)
    assert found[0] == found[1]
