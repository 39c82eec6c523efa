import os
import re
import resource
import sys
import tempfile
from pathlib import Path

import pytest

from lightning_text_buckets.cli.checkpoints import CheckpointFiles
from tests import ranks  # noqa: F401 - for the modules that it preloads
from tests.cli.running import QUICK, classification, ltb

FAULTY_CODE = """
import pytorch_lightning as pl
import torch

class Faulty(pl.LightningModule):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.weight = fault, torch.nn.Parameter(torch.ones(1))
        if fault == "start":
            len(5)  # the faulty line

    def training_step(self, batch, batch_idx):
        if self.fault == "step":
            int("many")  # the faulty line
        if self.fault == "torch":
            torch.nn.functional.cross_entropy(torch.ones(2, 3), torch.ones(5).long())  # the faulty line
        return self.weight.sum()

    def predict_step(self, batch, batch_idx):
        return [7] * batch.num_rows

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def nested():
    int("many")  # the faulty line
"""


def faulty(folder="."):
    """Write the model, and return the arguments that train it."""
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/faulty.yaml").write_text("_target_: faulty_code.Faulty\nfault: null")
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "faulty_code.py").write_text(FAULTY_CODE)
    sys.modules.pop("faulty_code", None)
    short = "trainer=cpu", "trainer.max_epochs=1", "callbacks.lr_finder.enabled=false", "hydra.run.dir=run"
    return "--config-dir=conf", *classification(), "model=faulty", *short


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.trian=x.csv", "Could not override 'data.trian'"),
        ("+data.trian=x.csv", "in data: .*'trian'"),
        ("batching=max_token", "Could not find 'batching/max_token'"),
        ("data.train=[a.csv", "data.train=|no viable|expecting"),
        ("data.train=null", "data.train is not set"),
        ("data.test=absent.csv", "absent.csv"),
        ("data.label=category", "category"),
        ("data.train={path: train.csv, codec: utf-8}", "in the train split: .*'codec'"),
        ("data.tokenizer=5", "tokenizer must be"),
        ("data.text=${nowhere}", "nowhere"),
        ("batching.max_tokens=many", "max_tokens must be .*'many'"),
        ("batching.max_tokens=4", "train.csv, line"),
        ("model.lr=fast", "model.lr must be a number or null, got 'fast'"),
        ("model.heads=3", "multiple of heads"),
        ("model._target_=nowhere.Model", "nowhere"),
        ("trainer.max_epochs=ten", "trainer.max_epochs must be an integer or null, got 'ten'"),
        ("trainer.accelerator=abacus", "abacus"),
        ("callbacks.lr_finder.enabled=no", "callbacks.lr_finder.enabled must be true or false"),
        ("tokenizer=huggingface", "tokenizer.name must be"),
        ("seed=-1", "seed must be"),
        ("ckpt_path=absent.ckpt", "no such file"),
        ("ckpt_path=train.csv", "not a checkpoint"),
        ("hydra.run.dir=train.csv/run", "train.csv"),
    ],
)
def test_a_users_error_is_a_short_message(override, message, capsys):
    with pytest.raises(SystemExit, match=f"(?s)^ltb-train: error: .*({message})") as stop:
        ltb("train", *classification(), *QUICK, override)
    assert len(stop.value.code.splitlines()) < 15
    assert "Traceback" not in capsys.readouterr().err
    assert not list(Path().glob("runs/*/last.ckpt"))


def test_a_missing_value_or_a_broken_config_file():
    with pytest.raises(SystemExit, match=r"model\.name"):
        ltb("train", *classification(), "model=huggingface")
    Path("broken.yaml").write_text("data: [")
    with pytest.raises(SystemExit, match=r"broken\.yaml"):
        ltb("train", "--config-dir=.", "--config-name=broken")


def test_the_traceback_is_there_for_the_asking(monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(ValueError, match="category"):
        ltb("train", *classification(), "data.label=category")


@pytest.mark.parametrize(
    ("fault", "folder"),
    [("start", "."), ("torch", "."), ("step", "site-packages"), ("{_target_: faulty_code.nested}", "site-packages")],
)
def test_an_error_in_the_users_code_keeps_its_traceback(fault, folder, capsys, monkeypatch):
    arguments = faulty(folder)
    monkeypatch.syspath_prepend(Path(folder).resolve())
    with pytest.raises(SystemExit) as stop:
        ltb("train", *arguments, "data.test=null", f"model.fault={fault}")
    assert stop.value.code == 1
    assert "# the faulty line" in capsys.readouterr().err


def test_under_ddp_spawn_an_error_comes_with_the_ranks_traceback(capfd):
    strategy = "{_target_: pytorch_lightning.strategies.DDPStrategy, start_method: forkserver}"
    arguments, spawn = (*faulty(), "data.test=null"), (f"trainer.strategy={strategy}", "trainer.accelerator=cpu")
    with pytest.raises(SystemExit) as stop:
        ltb("train", *arguments, *spawn, "model.fault=step")
    assert stop.value.code == 1
    assert re.search("(?s)ProcessRaisedException.*# the faulty line", capfd.readouterr().err)


def test_a_test_split_that_cannot_be_run_is_refused():
    with pytest.raises(SystemExit, match=r"Faulty has no test_step.*data.test=null"):
        ltb("train", *faulty())


def test_a_checkpoint_that_was_cut_short_is_named_with_a_remedy():
    ltb("train", *classification(), *QUICK, "hydra.run.dir=run")
    whole = Path("run/last.ckpt").read_bytes()
    Path("resume.yaml").write_text("defaults: [train, _self_]\nckpt_path: cut.ckpt")
    for size in 0, 100, len(whole) // 2, len(whole) - 30:
        Path("cut.ckpt").write_bytes(whole[:size])
        with pytest.raises(SystemExit, match=r"(?s)cut\.ckpt .*cut short.*Copy it again"):
            ltb("predict", "ckpt_path=cut.ckpt")
    with pytest.raises(SystemExit, match=r"(?s)cut\.ckpt .*cut short.*Copy it again"):
        ltb("train", "-cd", ".", "-cn", "resume")


@pytest.mark.parametrize(("callback", "file"), [("checkpoint", "last.ckpt"), ("best_checkpoint", "best.ckpt")])
def test_a_checkpoint_that_cannot_be_saved_is_named_with_a_remedy(callback, file):
    arguments = *classification(), *QUICK, "data.val=test.csv", "hydra.run.dir=run"
    ltb("train", *arguments)
    chosen = "callbacks.checkpoint.enabled=false", f"callbacks.{callback}.enabled=true"
    limits, saved = resource.getrlimit(resource.RLIMIT_FSIZE), Path("run/last.ckpt").read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match=f"Cannot save the checkpoint .*run/.*{file}.*hydra.run.dir="):
            ltb("train", *arguments, *chosen, "ckpt_path=run/last.ckpt", "trainer.max_epochs=3")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("run/last.ckpt").read_bytes() == saved
    assert not list(Path("run").glob("*.part"))


def test_a_read_only_folder_does_not_lose_a_checkpoint_in_silence():
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, another user can reach it
        CheckpointFiles().save_checkpoint({}, f"{folder}/first.ckpt")
        Path(folder).chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(OSError, match=f"{folder}/best.ckpt: Permission denied.*writable"):
                CheckpointFiles().save_checkpoint({}, f"{folder}/best.ckpt")
        finally:
            os.seteuid(user)
