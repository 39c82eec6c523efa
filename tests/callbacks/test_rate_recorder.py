"""Hyperparameters and loggers have the rate that was used."""

from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml

from lightning_text_buckets import LRFinder
from lightning_text_buckets.models import CosineSchedule, TransformerClassifier
from tests.callbacks.learners import Learner, Recorder, make_data, train

HAS_TENSORBOARD = find_spec("tensorboard") is not None
quick = partial(LRFinder, start_lr=1e-3, num_steps=20, smoothing=0.08)


class Strict(Recorder):
    """Takes no second value for a name, as MLflow does."""

    def __init__(self):
        super().__init__()
        self.params = {}

    def log_hyperparams(self, params):
        for name, value in params.items():
            assert self.params.setdefault(name, value) == value


class Saving(Learner):
    def __init__(self, learning_rate=0.004, weight_decay=0.004, options=None):
        super().__init__(learning_rate)
        self.save_hyperparameters()


class Plateau(Saving):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "loss"}}


@pytest.mark.parametrize("kind", [Saving, Plateau])
def test_the_module_its_checkpoints_and_its_loggers_have_the_rate_also_after_a_resume(kind):
    finder = quick()
    for epochs, checkpoint in (3, None), (4, "3.ckpt"), (4, "4.ckpt"):  # the last has no step left
        model, strict = kind(), Strict()
        files = [pl.loggers.CSVLogger("csv"), *([pl.loggers.TensorBoardLogger("board")] if HAS_TENSORBOARD else [])]
        used = quick() if checkpoint else finder
        train(model, make_data(), used, logger=[strict, *files], max_epochs=epochs, ckpt_path=checkpoint)
        model.trainer.save_checkpoint(f"{epochs}.ckpt")
        expected = {"learning_rate": finder.suggestion, "weight_decay": 0.004, "options": None}
        assert model.hparams == strict.params == torch.load(f"{epochs}.ckpt")["hyper_parameters"] == expected
        assert all(yaml.safe_load(Path(each.log_dir, "hparams.yaml").read_text()) == expected for each in files)
        assert model.trainer.enable_autolog_hparams


def test_a_rate_is_found_at_any_depth_and_what_the_caller_holds_is_left_alone():
    options = {"groups": Namespace(body_lr=0.004 / 10, min_lr=1e-7), "optimizer": partial(torch.optim.AdamW, lr=0.004)}
    model, finder = Saving(options=options), quick()
    train(model, make_data(), finder, max_steps=1)
    assert model.hparams.options["optimizer"].keywords == {"lr": finder.suggestion}
    assert vars(model.hparams.options["groups"]) == {"body_lr": pytest.approx(finder.suggestion / 10), "min_lr": 1e-7}
    assert (options["optimizer"].keywords["lr"], options["groups"].body_lr) == (0.004, 0.004 / 10)


def test_loggers_get_the_rate_of_a_model_without_hyperparameters():
    finder, logger = quick(), Strict()
    train(Learner(), make_data(), finder, logger=logger, max_steps=1)
    assert logger.params == {"lr": finder.suggestion}


def test_a_warm_up_by_hand_follows_the_suggestion():
    class ByHand(Plateau):
        def optimizer_step(self, epoch, index, optimizer, closure):
            optimizer.param_groups[0]["lr"] = self.hparams.learning_rate * min(1, (self.global_step + 1) / 2)
            optimizer.step(closure)

    model, finder = ByHand(), quick()
    train(model, make_data(), finder, max_steps=2)
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == finder.suggestion


def test_a_second_fit_of_a_resumed_run_keeps_the_rate():
    model, finder = Learner(), quick()
    train(model, make_data(), finder, max_epochs=1)
    model.trainer.save_checkpoint("a.ckpt")
    model, data = Learner(), make_data()
    train(model, data, quick(), ckpt_path="a.ckpt")
    model.rate, model.trainer.fit_loop.max_epochs = 0.004, 3
    model.trainer.fit(model, data)
    assert model.trainer.optimizers[0].param_groups[1]["initial_lr"] == finder.suggestion


@pytest.mark.parametrize(
    "scheduler", [partial(CosineSchedule, warmup=2), partial(torch.optim.lr_scheduler.StepLR, step_size=9)]
)
def test_a_reference_model_trains_its_own_optimizer_and_scheduler_at_the_found_rate(scheduler):
    torch.manual_seed(0)
    data, finder = make_data(), LRFinder(num_steps=40, start_lr=1e-3, end_lr=10)
    optimizer = partial(torch.optim.SGD, lr=0.007, momentum=0.5)
    model = TransformerClassifier.from_data(data, width=16, dropout=0, optimizer=optimizer, scheduler=scheduler)
    logged = train(model, data, finder, max_steps=3)["logged"]
    assert max(line.get("train/lr", 0) for line in logged) == pytest.approx(finder.suggestion)
    model.trainer.save_checkpoint("a.ckpt")
    assert TransformerClassifier.load_from_checkpoint("a.ckpt").hparams.lr == finder.suggestion != 0.007
