"""Which weights are tested and exported."""

import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from lightning_text_buckets.cli.commands.monitors import mode_for
from lightning_text_buckets.models import TransformerClassifier
from tests.cli.running import QUICK, checkpoint_in, classification, ltb, metrics_in

SCORES = [0.2, 0.9, 0.5, 0.4, 0.3, 0.1]


class Peaked(TransformerClassifier):
    """Its weights count the epochs, and its exact match peaks after the second."""

    def setup(self, stage):
        if not hasattr(self, "age"):
            self.register_buffer("age", torch.tensor(0))

    def on_train_epoch_start(self):
        self.age.fill_(self.current_epoch)

    def metrics_of(self, outcomes):
        return {"exact_match": SCORES[self.age], "age": float(self.age)}

    def save_pretrained(self, folder):
        folder.write_text(str(int(self.age)))


PEAKED = f"model._target_={__name__}.Peaked.from_data"
STOPPING = "callbacks.early_stopping={enabled: true, monitor: val/exact_match, patience: 2}"


def train(*overrides, folder="run"):
    short = "data.val=test.csv", "batching.max_tokens=1024", "trainer.max_epochs=6"
    ltb("train", *classification(), *QUICK, *short, PEAKED, *overrides, f"hydra.run.dir={folder}")
    return age_tested_in(folder)


def resume(*overrides, folder):
    ltb("train", "ckpt_path=run/last.ckpt", PEAKED, *overrides, f"hydra.run.dir={folder}")
    return age_tested_in(folder)


def age_tested_in(folder):
    metrics = metrics_in(folder)
    assert metrics["val/age"] == metrics["test/age"] == int(Path(folder, "model").read_text())
    return metrics["test/age"]


@pytest.mark.parametrize(
    ("overrides", "age"),
    [
        ([STOPPING], 1),
        ([STOPPING, "test_checkpoint=last"], 3),
        ([STOPPING, "callbacks.early_stopping.mode=min"], 0),
        ([STOPPING, "callbacks.best_checkpoint={monitor: val/age, mode: max}"], 3),
        (
            [
                "~callbacks.best_checkpoint",
                "+callbacks.stop={_target_: pytorch_lightning.callbacks.EarlyStopping, monitor: val/exact_match}",
            ],
            1,
        ),
    ],
)
def test_early_stopping_tests_and_exports_the_best_weights_by_its_own_monitor(overrides, age):
    assert train(*overrides) == age


def test_a_run_that_stopped_early_trains_on_only_if_asked():
    assert train(STOPPING, "test_checkpoint=last") == resume(folder="run") == 3
    assert resume("trainer.max_epochs=5", folder="longer") == 4


def test_a_resume_keeps_a_chosen_last_but_not_the_old_default():
    train("test_checkpoint=last", "trainer.max_epochs=1")
    assert resume(STOPPING, "trainer.max_epochs=6", folder="chosen") == 3
    checkpoint = checkpoint_in("run")
    checkpoint["ltb_config"]["version"] = 1
    checkpoint["ltb_config"]["config"]["callbacks"]["best_checkpoint"]["monitor"] = "val/loss"
    torch.save(checkpoint, "run/last.ckpt")
    assert resume(STOPPING, "trainer.max_epochs=6", folder="old") == 1


def test_a_resume_needs_the_best_checkpoint_that_it_will_test():
    train(STOPPING, "trainer.max_epochs=3", "+callbacks.best_checkpoint.save_weights_only=true")
    with pytest.raises(SystemExit, match="run is the folder of another run"):  # whose last.ckpt is later
        resume("ckpt_path=run/best/best.ckpt", *classification(), folder="run")
    shutil.move("run/best", "away")
    with pytest.raises(SystemExit, match=r"best\.ckpt is gone.*test_checkpoint=last"):
        resume("trainer.max_epochs=6", folder="run")
    assert resume("trainer.max_epochs=6", "test_checkpoint=last", folder="last") == 3
    shutil.move("away", "run/best")
    assert resume("trainer.max_epochs=6", folder="run") == 1


def test_a_best_checkpoint_that_the_last_does_not_know_of_gives_way():
    train("trainer.max_epochs=1")
    Path("run/best").mkdir()
    shutil.copy("run/last.ckpt", "run/best/best.ckpt")
    resume(STOPPING, "trainer.max_epochs=6", folder="run")
    assert torch.load("run/best/best.ckpt", weights_only=True)["state_dict"]["age"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([STOPPING, "callbacks.early_stopping.monitor=val/age"], "whether higher or lower is better"),
        ([STOPPING, "callbacks.early_stopping.monitor=val/f1"], "never logged.*check_monitors=false"),
        (["test_checkpoint=best", "data.val=null"], "There is no validation"),
        ([STOPPING, "+trainer.enable_checkpointing=false"], "test_checkpoint=last"),
    ],
)
def test_a_best_that_cannot_be_found_is_an_error_before_training(overrides, message, monkeypatch):
    monkeypatch.setattr(pl.LightningModule, "optimizer_step", lambda *_: pytest.fail("it trained"))
    with pytest.raises(SystemExit, match=message):
        train(*overrides)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "val/macro_f1 val/f1_answer val_acc valAccuracy val/rougeL val/bleu-4 val_auroc/dataloader_idx_1"),
        ("max", "val/exact_match val/errors/chrf accuracy/val val/entity_recall val/pearson val/spearman"),
        ("min", "val/loss val/f1_loss val/accuracy/loss val/perplexity val_mse val/recall_error loss/val"),
        ("min", "val/rows_at_limit train/loss"),
    ],
)
def test_the_mode_follows_from_the_metrics_name(mode, names):
    assert {name: mode_for(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    "name", ["reward", "errors/reward", "error_detection_f1", "neg_loss", "error_free", "acc_drop"]
)
def test_a_name_that_tells_no_mode_is_an_error(name):
    with pytest.raises(ValueError, match="mode to max or min"):
        mode_for(f"val/{name}")
