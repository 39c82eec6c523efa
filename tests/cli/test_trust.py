"""What a checkpoint's config may build. The code that it names here only leaves a file behind."""

import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from lightning_text_buckets import ClassificationDataModule
from tests.cli.commands import QUICK, checkpoint_in, classification, ltb

THEIR_CODE = """
import sys
from pathlib import Path

Path("imported").touch()
print("being imported", file=sys.stderr)

def unchanged(batch):
    return batch
"""
THEIRS = {"_target_": "their_code.unchanged", "_partial_": True}
PREDICT = "predict", "ckpt_path=edited.ckpt", "data.predict=test.csv"
WARY = "trust_checkpoint=false"


@pytest.fixture(autouse=True)
def _saved_run():
    Path("their_code.py").write_text(THEIR_CODE)
    ltb("train", *classification(), *QUICK, "trainer.max_epochs=1", "hydra.run.dir=run")
    yield
    sys.modules.pop("their_code", None)


def edit(changes):
    checkpoint = checkpoint_in("run")
    config = OmegaConf.create(checkpoint["ltb_config"]["config"])
    for key, value in changes.items():
        OmegaConf.update(config, key, value, merge=False)
    checkpoint["ltb_config"]["config"] = OmegaConf.to_container(config)
    torch.save(checkpoint, "edited.ckpt")


def test_other_code_is_printed_before_it_is_imported(capsys):
    edit({"data.transform": THEIRS})
    ltb(*PREDICT)
    printed = capsys.readouterr().err
    assert printed.index("data.transform: their_code.unchanged") < printed.index("being imported")


def test_other_code_is_refused_however_it_is_named():
    for changes, named in [
        ({"data.transform": THEIRS}, "their_code"),
        ({"model._target_": "their_code.Model"}, "their_code"),
        ({"model.width": [{"deep": THEIRS}]}, "their_code"),
        ({"batching": THEIRS}, "their_code"),
        ({"data.transform": "${spare}", "spare": THEIRS}, "their_code"),
        ({"data.transform": {"_target_": "${module}.unchanged"}, "module": "their_code"}, "their_code"),
        ({"data.transform": "${oc.decode:'{_target_: their_code.unchanged}'}"}, "their_code"),
        ({"data.transform": r"\${oc.create:{_target_: their_code.unchanged}}"}, "their_code"),
        ({"data.transform": {"_target_": "lightning_text_buckets.cli.launch.os.getcwd"}}, "os.getcwd"),
        ({"data.transform": {"_target_": "lightning_text_buckets.cli.build.get_object"}}, "get_object"),
        ({"data.transform": {"_target_": "lightning_text_buckets.cli.build._call"}}, "_call"),
        ({"data.transform": {"_target_": "lightning_text_buckets_extra.Field"}}, "extra.Field"),
        ({"data.transform": THEIRS, "trust_checkpoint": True}, "their_code"),
    ]:
        edit(changes)
        with pytest.raises(SystemExit, match=f"(?s){named}.*{WARY}"):
            ltb(*PREDICT, WARY)
    with pytest.raises(SystemExit, match="trust_checkpoint must be true or false"):
        ltb(*PREDICT, "trust_checkpoint=no")
    assert not Path("imported").exists()


def test_a_resumed_run_and_a_report_refuse_it_too():
    for command, key in [
        ("train", "callbacks.theirs"),
        ("train", "logger.csv"),
        ("train", "trainer.profiler"),
        ("train", "data.test"),
        ("report", "data.train"),
    ]:
        edit({key: THEIRS})
        with pytest.raises(SystemExit, match=f"(?s){key}: their_code.*{WARY}"):
            ltb(command, "ckpt_path=edited.ckpt", WARY)
    assert not Path("imported").exists()


def test_our_own_classes_and_those_that_the_user_types_need_no_trust(capsys):
    model = "lightning_text_buckets.models.classifier.TransformerClassifier.from_data"
    edit({"model._target_": model, "callbacks.off": THEIRS | {"enabled": False}})
    ltb("train", "ckpt_path=edited.ckpt", "trainer.max_epochs=2", WARY)
    ltb(*PREDICT, WARY)
    edit({"data.transform": THEIRS})
    ltb(*PREDICT, WARY, "data.transform=null")
    assert not Path("imported").exists()
    ltb(*PREDICT, WARY, "data.transform._target_=their_code.unchanged")
    assert "outside" not in capsys.readouterr().err


def test_prediction_builds_only_what_it_needs():
    needless = "data.train", "data.test", "data.classes", "data.steps_per_epoch", "tokenizer", "batching", "logger.csv"
    policy = {"_target_": "lightning_text_buckets.MaxTokens", "max_tokens": 128}
    edit(dict.fromkeys(needless, THEIRS) | {"data.eval_batching": policy})
    ltb(*PREDICT, "output=edited.txt")
    ltb(*PREDICT, "ckpt_path=run/last.ckpt", "output=whole.txt")
    assert Path("edited.txt").read_text() == Path("whole.txt").read_text()
    edit({"data.unknown": THEIRS})
    with pytest.raises(SystemExit, match="'unknown'"):
        ltb(*PREDICT)
    assert not Path("imported").exists()


def test_a_tokenizer_that_is_code_is_needed_and_one_that_is_typed_is_compared():
    function = "data.tokenizer={_target_: shlex.split, _partial_: true}"
    ltb("train", *classification(), *QUICK, function, "hydra.run.dir=function")
    ltb(*PREDICT, "ckpt_path=function/last.ckpt")
    with pytest.raises(SystemExit, match=r"data\.tokenizer: shlex\.split"):
        ltb(*PREDICT, "ckpt_path=function/last.ckpt", WARY)
    ClassificationDataModule([{"text": "other words", "label": "a"}]).tokenizers["text"].save("other.json")
    with pytest.raises(SystemExit, match="changed: the tokenizer"):
        ltb(*PREDICT, "ckpt_path=run/last.ckpt", "data.tokenizer=other.json")


def test_a_saved_config_does_not_set_up_the_command(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    hydra = {"callbacks": {"theirs": THEIRS}, "searchpath": ["pkg://their_code"]}
    edit({"hydra": hydra, "output": "chosen.txt", "trust_checkpoint": False, "data.defaults": ["/callbacks: default"]})
    ltb(*PREDICT, "hydra.run.dir=predicted")
    assert Path("predicted/predictions.jsonl").exists()
    assert OmegaConf.load("predicted/.hydra/config.yaml").trust_checkpoint
    assert not Path("imported").exists()
