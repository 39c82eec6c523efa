import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from lightning_text_buckets import ClassificationDataModule, MaxTokens
from lightning_text_buckets.models import HuggingFaceModel, TransformerClassifier
from tests.cli.running import QUICK, SMALL, TRUSTED, checkpoint_in, classification, ltb, metrics_in
from tests.models.pretrained import save_tiny
from tests.toys import labelled, pairs, write_csv

OWN_CODE = """
import pytorch_lightning as pl
from tests.toys import Toy

class Mine(Toy):
    def __init__(self, vocab_size, num_classes, schedule):
        super().__init__(vocab_size, num_classes, schedule)

    def predict_step(self, batch, batch_idx):
        return batch.indices % 3

class Crash(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 12 and not trainer.ckpt_path:
            raise MemoryError
"""


@pytest.fixture
def own_code():
    Path("own_code.py").write_text(OWN_CODE)
    yield
    sys.modules.pop("own_code", None)


def peak_rate(folder):
    return checkpoint_in(folder)["optimizer_states"][0]["param_groups"][0]["initial_lr"]


class Saving(ClassificationDataModule):
    def __init__(self, **options):
        super().__init__(**options)
        self.save_hyperparameters()


def test_a_run_leaves_one_folder_and_prints_its_metrics(capsys):
    options = f"data._target_={__name__}.Saving", "seed=3", "callbacks.best_checkpoint.enabled=true"
    ltb("train", *classification(), *QUICK, "data.val=test.csv", *options)
    (folder,) = Path("runs").iterdir()
    assert {"config.yaml", "last.ckpt", "metrics.csv", "metrics.json", "best"} <= {p.name for p in folder.iterdir()}
    assert OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"))["data"]["seed"] == 3
    metrics, printed = metrics_in(folder), capsys.readouterr().out
    assert metrics["val/accuracy"] == metrics["test/accuracy"]
    assert f"{metrics['test/accuracy']:.4f}" in printed
    assert "with random batches" in printed
    assert "ltb_config" in torch.load(folder / "best/best.ckpt", weights_only=True)
    assert TransformerClassifier.load_from_checkpoint(folder / "last.ckpt").hparams.width == 8
    assert Saving.load_from_checkpoint(folder / "last.ckpt").batching == MaxTokens(128)


def test_the_steps_that_are_printed_are_those_taken(capsys):
    ltb("train", *classification(), *QUICK, "batching.max_tokens=null", "trainer.accumulate_grad_batches=2")
    (folder,) = Path("runs").iterdir()
    steps = checkpoint_in(folder)["global_step"]
    assert f"Training for {steps} steps, {steps // 2} in each epoch, with max_tokens=256." in capsys.readouterr().out


def test_the_finder_runs_unless_it_is_off_or_a_rate_is_set():
    arguments = *classification(), *SMALL, "callbacks.lr_finder.num_steps=40", "callbacks.budget_finder.enabled=true"
    write_csv("train.csv", [row | {"text": f"{row['label']} {row['label']}"} for row in labelled(200)])  # easy to learn
    ltb("train", *arguments, "hydra.run.dir=found")
    ltb("train", *arguments, "model.lr=0.125", "hydra.run.dir=set")
    ltb("train", *arguments, "callbacks.lr_finder.enabled=false", "hydra.run.dir=off")
    suggestion = json.loads(Path("found/lr_finder.json").read_text())["suggestion"]
    assert [peak_rate(folder) for folder in ("found", "set", "off")] == pytest.approx([suggestion, 0.125, 3e-3])
    assert [path.parent.name for path in Path().glob("*/lr_finder.png")] == ["found"]


def test_splits_of_every_kind_from_the_command_line():
    rows = pairs(20)
    Path("a.src").write_bytes("".join(f"é {row['source']}\n" for row in rows).encode("latin-1"))
    Path("a.tgt").write_text("".join(f"{row['target']}\n" for row in rows))
    write_csv("b.csv", pairs(30, seed=1))
    aligned = "{source: {path: a.src, encoding: latin-1}, target: a.tgt}"
    ltb(
        "train",
        "data=seq2seq",
        f"data.train={{corpora: {{a: {aligned}, b: b.csv}}, temperature: 2}}",
        f"data.test={{corpora: {{a: {aligned}, b: [b.csv]}}}}",
        "data.tokenizer={source: {_target_: lightning_text_buckets.CharVocab}, target: ${tokenizer}}",
        "data.max_length={source: 40}",
        "+batching@data.eval_batching=fixed_size",
        *QUICK,
        "model.max_new_tokens=3",
        "hydra.run.dir=run",
    )
    assert {"test/a/bleu", "test/b/bleu"} <= metrics_in("run").keys()
    assert len(checkpoint_in("run")["Seq2SeqDataModule"]["tokenizers"]) == 2


def test_a_stream(capsys):
    ClassificationDataModule(labelled(60)).tokenizers["text"].save("words.json")
    streamed = "data.streaming=true", "data.tokenizer=words.json", "data.classes=[a,b,c]", "logger=none"
    ltb("train", *classification(), *QUICK, *streamed)
    printed = capsys.readouterr().out
    assert "Training for an unknown number of steps" in printed
    assert "test/accuracy" in printed


def test_a_crashed_run_resumes_to_the_same_weights_from_anywhere(own_code, monkeypatch):
    arguments = *classification(), *QUICK, "model.dropout=0", "trainer.max_epochs=3"
    ltb("train", *arguments, "hydra.run.dir=whole")
    crash = "+callbacks.crash._target_=own_code.Crash", "callbacks.checkpoint.every_n_steps=4"
    with pytest.raises((MemoryError, SystemExit)):
        ltb("train", *arguments, *crash, "hydra.run.dir=broken")
    assert 0 < checkpoint_in("broken")["global_step"] <= 12 < checkpoint_in("whole")["global_step"]

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    ltb("train", "ckpt_path=../broken/last.ckpt", TRUSTED)
    (resumed,) = Path("runs").iterdir()
    whole = checkpoint_in("../whole")["state_dict"]
    assert all(torch.equal(weight, whole[name]) for name, weight in checkpoint_in(resumed)["state_dict"].items())
    assert (resumed / "metrics.csv").exists()


def test_overrides_win_over_a_saved_run():
    write_csv("pairs.csv", pairs(30))
    files = "data=seq2seq", "data.train=pairs.csv", "data.val=pairs.csv"
    ltb("train", *files, *QUICK, "model.max_new_tokens=3", "trainer.gradient_clip_val=7", "hydra.run.dir=run")
    log, metrics = Path("run/metrics.csv").read_text(), metrics_in("run")
    ltb("train", "ckpt_path=run/last.ckpt", "hydra.run.dir=finished")
    assert metrics_in("finished")["val/loss"] == metrics["val/loss"]

    changes = "trainer=default", "trainer.max_epochs=3", "batching=fixed_size", "model.max_new_tokens=2", "model.lr=0.5"
    ltb("train", "ckpt_path=run/last.ckpt", *changes, "hydra.run.dir=run")
    config = OmegaConf.load("run/config.yaml")
    assert (config.trainer.accelerator, config.trainer.gradient_clip_val, config.model.width) == ("auto", 7, 8)
    assert (config.data.batching.batch_size, config.model.max_new_tokens) == (64, 2)
    assert (checkpoint_in("run")["epoch"], peak_rate("run")) == (2, 0.5)
    assert Path("run/metrics.1.csv").read_text() == log


def test_a_users_own_model_and_configs(own_code):
    classification()
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("_target_: own_code.Mine\nschedule: true")
    Path("conf/experiment.yaml").write_text(
        "defaults: [train, {override model: mine}, {override data: classification}, _self_]\n"
        "data: {train: train.csv}\ntrainer: {max_epochs: 1}"
    )
    ltb("train", "callbacks.lr_finder.enabled=false", "hydra.run.dir=run", "-cd", "conf", "-cn", "experiment")
    shutil.rmtree("conf")
    ltb("predict", "ckpt_path=run/last.ckpt", TRUSTED, "data.predict=test.csv", "output=out.txt")
    assert Path("out.txt").read_text().split() == [row["label"] for row in labelled(20)]


def test_a_pretrained_model_brings_its_tokenizer_and_its_bound():
    folder = save_tiny("bert")
    options = "model=huggingface", f"model.name={folder}", "trainer.max_epochs=1", "callbacks.lr_finder.num_steps=30"
    ltb("train", *classification(), *options, "hydra.run.dir=run")
    assert peak_rate("run") <= 1e-4
    assert checkpoint_in("run")["ClassificationDataModule"]["tokenizers"][0]["name"] == folder

    shutil.rmtree(folder)
    assert HuggingFaceModel.load_from_checkpoint("run/last.ckpt").classes == ["a", "b", "c"]
    ltb("predict", "ckpt_path=run/last.ckpt", "data.predict=test.csv", "output=out.txt")
    assert len(Path("out.txt").read_text().split()) == 20
