"""LRFinder in a Trainer: it leaves no trace, and its rate holds."""

import functools
import os
import random
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.fx.immutable_collections import immutable_dict
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, TensorDataset

from lightning_text_buckets import BudgetFinder, LRFinder, PaddingMonitor
from tests.callbacks.learners import Learner, LearnerSteps, learnable, make_data, saved_curve, train
from tests.ranks import backend, make_trainer, on_ranks

quick = functools.partial(LRFinder, start_lr=1e-3, end_lr=1.0, num_steps=20, smoothing=0.08)


def check_exact(make_model=Learner, data=make_data, options=dict, **finder_options):
    """Reporting is as no finder, and applying is as training at the found rate. Returns that rate."""
    reporting, applying = quick(apply=False, **finder_options), quick(**finder_options)
    plain = train(make_model(), data(), **options())
    assert train(make_model(), data(), reporting, **options()) == plain
    applied = train(make_model(), data(), applying, **options())
    assert applying.suggestion == reporting.suggestion
    assert applied == train(make_model(applying.suggestion), data(), **options())
    assert applied["weights"] != plain["weights"]
    return applying.suggestion


def tensors(**options):
    labels = torch.arange(96) % 3
    ids = torch.stack([labels + 1, torch.arange(96) % 7 + 4], dim=1)
    return DataLoader(TensorDataset(ids, labels), batch_size=16, shuffle=True, **options)


def with_scaler():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=5))}


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "precision": "bf16-mixed"},
        with_scaler,
    ],
    ids=["default", "accumulated, clipped, bfloat16", "float16 with a scaler"],
)
def test_training_is_exact(options):
    check_exact(options=options)


@pytest.mark.parametrize(
    "data",
    [
        lambda: make_data(
            transform=lambda batch: (batch["input_ids"].roll(int(torch.randint(3, ())), 1), batch["labels"])
        ),
        lambda: make_data(streaming=True, tokenizer=make_data().tokenizers["text"], classes=list("abc")),
        lambda: make_data().train_dataloader(),
        tensors,
        lambda: tensors(generator=torch.Generator().manual_seed(1)),
        lambda: tensors(num_workers=1, persistent_workers=True, multiprocessing_context="fork"),
    ],
    ids=["random transform", "stream", "our loader alone", "plain", "own generator", "persistent workers"],
)
def test_training_is_exact_with_any_loader(data):
    check_exact(data=data)


def test_several_loaders_are_combined_as_in_training():
    class Joint(Learner):
        def on_train_start(self):
            self.losses, self.scaled = [], False

        def training_step(self, batch):
            return {"loss": sum(Learner.training_step(self, part, 0) for part in batch.values())}

    check_exact(Joint, lambda: {"ours": make_data(scale_loss=False).train_dataloader(), "plain": tensors()})


SCHEDULES = {
    "one cycle": lambda optimizer, rate: schedulers.OneCycleLR(optimizer, [rate / 10, rate], total_steps=30),
    "cyclic": lambda optimizer, rate: schedulers.CyclicLR(optimizer, rate / 4, rate, step_size_up=3),
    "in sequence": lambda optimizer, rate: schedulers.SequentialLR(
        optimizer,
        [schedulers.LinearLR(optimizer, 0.1, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 30)],
        [3],
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rate_is_the_peak_of_any_schedule(name):
    class Scheduled(Learner):
        def schedule(self, optimizer):
            return SCHEDULES[name](optimizer, self.rate)

    finder = quick()
    assert train(Scheduled(), make_data(), finder) == train(Scheduled(finder.suggestion), make_data())


def test_a_schedule_that_holds_the_whole_rate_peaks_at_the_suggestion():
    class Noam(Learner):
        def schedule(self, optimizer):
            return schedulers.LambdaLR(optimizer, lambda step: 1e-3 * min((step + 1) / 4, (4 / (step + 1)) ** 0.5))

    finder = quick()
    lines = train(Noam(1.0), make_data(), finder, pl.callbacks.LearningRateMonitor())["logged"]
    assert max(line.get("lr-AdamW/pg2", 0) for line in lines) == pytest.approx(finder.suggestion)


def test_a_schedule_never_rises_to_its_minimum():
    class Floored(Learner):
        def schedule(self, optimizer):
            return schedulers.CosineAnnealingLR(optimizer, 10, eta_min=self.rate / 20)

    finder = quick(max_suggestion=2e-3)
    lines = train(Floored(0.5), make_data(), finder, pl.callbacks.LearningRateMonitor())["logged"]
    assert max(line.get("lr-AdamW/pg2", 0) for line in lines) == pytest.approx(2e-3)


def test_manual_optimization():
    class Manual(Learner):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.lr_schedulers().step()

    check_exact(Manual)


def test_the_other_lightning_package():
    class Other(LearnerSteps, lightning.pytorch.LightningModule):
        pass

    check_exact(Other, options=lambda: {"package": lightning.pytorch, "logger": False})


def exact_on_this_rank(folder, ddp_options):
    os.chdir(folder)
    return check_exact(options=lambda: {"strategy": DDPStrategy(process_group_backend=backend(), **ddp_options)})


@pytest.mark.ranks
@pytest.mark.parametrize(("world_size", "ddp_options"), [(2, {"static_graph": True}), (3, {})])
def test_training_is_exact_on_several_ranks(world_size, ddp_options, tmp_path):
    assert set(on_ranks(world_size, exact_on_this_rank, tmp_path, ddp_options)) == {saved_curve()["suggestion"]}


class Compressing(Learner):
    """Its hook counts steps, draws random numbers and carries errors over. Lightning registers hooks on CUDA alone."""

    def on_fit_start(self):
        self.hook_state = PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        self.trainer.model.register_comm_hook(self.hook_state, powerSGD_hook)


def train_compressing():
    models = Compressing(), Compressing()
    plain, swept = train(models[0], make_data()), train(models[1], make_data(), quick(apply=False))
    return plain == swept, [model.hook_state.iter for model in models], plain["steps"]


@pytest.mark.ranks
def test_a_communication_hook_stays_and_keeps_nothing_of_the_sweep():
    for same, counted, steps in on_ranks(2, train_compressing, timeout=100):
        assert counted == [steps, steps]
        assert same


@pytest.mark.ranks
def test_spawned_ranks_train_at_the_found_rate(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the launcher leaves its port there
    spawn = DDPStrategy(start_method="forkserver")  # as ddp_spawn, with Lightning imported already
    callbacks = [quick(), BudgetFinder(search=True, limit=96), PaddingMonitor()]
    model, untrained = Learner(rate=1e-9), Learner()
    model.lr = 1e-9
    make_trainer(devices=2, strategy=spawn, max_epochs=1, callbacks=callbacks).fit(model, make_data())
    assert (model.head.weight - untrained.head.weight).abs().max() > saved_curve()["suggestion"]
    assert callbacks[0].suggestion == model.lr == saved_curve()["suggestion"]
    assert callbacks[1].max_tokens == 96


def test_a_resumed_run_keeps_its_rate_and_does_not_sweep():
    saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    unbroken = train(Learner(noisy=False), make_data(), quick(), saver, enable_checkpointing=True)
    Path("lr_finder.json").unlink()
    resumed = train(Learner(noisy=False), make_data(), quick(), ckpt_path="step=3.ckpt")
    assert resumed["weights"] == unbroken["weights"]
    assert not Path("lr_finder.json").exists()


def test_a_second_fit_keeps_the_rate():
    model, data, finder = Learner(), make_data(), quick()
    trainer = make_trainer(max_epochs=1, callbacks=[finder])
    trainer.fit(model, data)
    found, trainer.fit_loop.max_epochs = finder.suggestion, 2
    trainer.fit(model, data)
    assert trainer.optimizers[0].param_groups[1]["initial_lr"] == finder.suggestion == found


def test_fast_dev_run_does_not_sweep():
    finder = quick()
    assert train(Learner(), make_data(), finder, fast_dev_run=True)["steps"] == 1
    assert finder.suggestion is None


def test_the_files_go_to_the_run_s_folder_and_the_bound_holds():
    finder, logger = quick(max_suggestion=2e-3), pl.loggers.CSVLogger("logs")
    train(Learner(), make_data(), finder, logger=logger, max_steps=1, plot=True)
    assert saved_curve(logger.log_dir)["suggestion"] == finder.suggestion == 2e-3
    assert Path(logger.log_dir, "lr_finder.png").read_bytes().startswith(b"\x89PNG")


class Flat(Learner):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * 0 + torch.rand(())


class Broken(Learner):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss * torch.nan if self.optimizers().param_groups[1]["lr"] > 0.005 else loss


class Wilful(Learner):
    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[1]["lr"] = 0.002


class Lazy(Learner):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.LazyLinear(3)


@pytest.mark.parametrize(
    ("model", "data", "reason"),
    [
        (Flat, make_data, "did not fall"),
        (Broken, make_data, "only 5 steps gave a finite loss"),
        (Wilful, make_data, "sets its own rate"),
        (Lazy, make_data, "lazy parameters"),
        (Learner, lambda: iter(make_data().train_dataloader()), "is an iterator"),
    ],
)
def test_with_no_suggestion_the_configured_rate_stays(model, data, reason):
    finder = quick()
    with pytest.warns(UserWarning, match=f"no suggestion: .*{reason}.* keeps the configured 0.004"):
        with_finder = train(model(), data(), finder, max_epochs=1)
    assert finder.suggestion is None
    assert with_finder == train(model(), data(), max_epochs=1)


def test_an_error_in_the_sweep_leaves_the_model_as_it_was():
    class Failing(Learner):
        def on_before_backward(self, loss):
            if self.steps > 5:
                raise KeyError("mine")

    model = Failing()
    with pytest.raises(KeyError, match="mine"):
        train(model, make_data(), quick())
    assert torch.equal(model.head.weight, Learner().head.weight)
    assert "log" not in vars(model)


def test_validation_batches_leave_no_trace_either():
    class Validated(Learner):
        def validation_step(self, batch, batch_idx):
            self.log("val", self(batch["input_ids"]).sum(), batch_size=1)

    check_exact(Validated, lambda: make_data(val=learnable(60, seed=1)), val_batches=2)
    assert len(set(saved_curve()["targets"])) == 1
    with pytest.raises(ValueError, match="val_batches needs validation data"):
        train(Learner(), make_data(), quick(val_batches=2))


def test_the_model_may_use_its_logger_and_hold_frozen_or_random_things():
    class Busy(Learner):
        def __init__(self, *rate):
            super().__init__(*rate)
            self.config = immutable_dict(noise=0.01)
            self.generators = torch.Generator().manual_seed(0), np.random.default_rng(0), random.Random(0)
            self.register_buffer("expanded", torch.zeros(1).expand(4))

        def training_step(self, batch, batch_idx):
            ours, numpy, python = self.generators
            noise = torch.rand((), generator=ours).item() + numpy.random() + python.random()
            self.logger.log_metrics({"noise": noise, "folder": os.fspath(self.logger.log_dir)})
            return super().training_step(batch, batch_idx)

    check_exact(Busy)


def test_two_optimizers_are_refused():
    class Two(Learner):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.embedding, self.head)]

    with pytest.raises(ValueError, match="one optimizer, got 2"):
        train(Two(), make_data(), quick())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("start_lr", 0),
        ("end_lr", 1e-9),
        ("end_lr", float("inf")),
        ("num_steps", 3),
        ("spacing", "log"),
        ("smoothing", 2),
        ("divergence", 1),
        ("accumulate_grad_batches", 0),
        ("val_batches", True),
        ("rule", "best"),
        ("max_suggestion", "1e-4"),
        ("apply", "no"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must .* got {value!r}"):
        LRFinder(**{name: value})
