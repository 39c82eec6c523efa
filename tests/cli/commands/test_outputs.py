"""No output replaces an input."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest

from lightning_text_buckets import ClassificationDataModule
from lightning_text_buckets.callbacks.overwriting import refuse_overwriting
from tests.cli.running import QUICK, classification, ltb
from tests.models.pretrained import save_tiny
from tests.toys import labelled

PREDICT = "predict", "ckpt_path=run/last.ckpt"


def assert_kept(output, *arguments):
    before = Path(output).resolve().read_bytes()
    with pytest.raises(SystemExit, match="would be overwritten"):
        ltb(*arguments, f"output='{output}'")
    assert Path(output).resolve().read_bytes() == before


def test_predictions_replace_no_input_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ltb("train", *classification(), *QUICK, "hydra.run.dir=run")
    shutil.copy("test.csv", "new.csv")
    shutil.copy("test.csv", "other.csv")
    Path("new.txt").write_text("w1 w2\n")
    Path("soft.csv").symlink_to("new.csv")
    os.link("new.csv", "hard.csv")
    with zipfile.ZipFile("new.zip", "w") as archive:
        archive.write("new.csv")
    for given, output in [
        ({"path": "new.csv", "encoding": "latin-1"}, "new.csv"),
        ("n*.csv", "new.csv"),
        (["other.csv", {"path": "**/ne?.csv"}], "new.csv"),
        ({"text": "new.txt"}, "new.txt"),
        ("~/new.csv", "new.csv"),
        (f"file://{tmp_path}/new.csv", "new.csv"),
        ("zip://new.csv::new.zip", "new.zip"),
        (f"zip://*.csv::file://{tmp_path}/new.zip", "new.zip"),
        ("new.csv", "soft.csv"),
        ("new.csv", "hard.csv"),
        ("new.csv", "absent/../new.csv"),
    ]:
        with pytest.raises(ValueError, match="would be overwritten"):
            refuse_overwriting(Path(output), ClassificationDataModule(predict=given))
    assert_kept("new.csv", *PREDICT, "data.predict={_target_: operator.add, _args_: [new, .csv]}")
    assert_kept("run/last.ckpt", *PREDICT, "data.predict=new.csv")

    Path("label").write_text("an earlier output, with the name of a column")
    ltb(*PREDICT, "data.predict=new.csv", "data.train=${oc.env:NOT_SET}", "output=label")
    assert len(Path("label").read_text().split()) == 20


def test_predictions_replace_no_file_of_the_saved_run(monkeypatch):
    ClassificationDataModule(labelled(60)).tokenizers["text"].save("words.json")
    ltb("train", *classification(), *QUICK, "data.tokenizer=words.json", "hydra.run.dir=run")
    Path("elsewhere").mkdir()
    shutil.copy("test.csv", "elsewhere/new.csv")
    monkeypatch.chdir("elsewhere")
    for output in "../train.csv", "../test.csv", "../words.json":
        assert_kept(output, "predict", "ckpt_path=../run/last.ckpt", "data.predict=new.csv", "data.test=null")


def test_the_plot_replaces_no_input():
    arguments = "report", *classification()
    Path("plot.png").symlink_to("train.csv")
    assert_kept("plot.png", *arguments)
    assert_kept("test.csv", *arguments)
    folder = save_tiny("bert")
    assert_kept(f"{folder}/tokenizer_config.json", *arguments, f"data.tokenizer={folder}")
    assert_kept(f"{folder}/tokenizer_config.json", *arguments, f"data.tokenizer={folder}/tokenizer.json")
