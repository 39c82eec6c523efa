from pathlib import Path

import pytest

from tests.cli.commands import QUICK, classification, ltb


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
        ("data.train={path: train.csv, codec: utf-8}", "in data.train: .*'codec'"),
        ("data.tokenizer=5", "tokenizer must be"),
        ("data.text=${nowhere}", "nowhere"),
        ("batching.max_tokens=many", "max_tokens must be .*'many'"),
        ("batching.max_tokens=4", "train.csv, line"),
        ("model.lr=fast", "model.lr must be a number, got 'fast'"),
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
