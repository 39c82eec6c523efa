"""What a checkpoint's config may build. The code that it names here only leaves a file behind."""

import inspect
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as sharded
from omegaconf import OmegaConf

import lightning_text_buckets
from lightning_text_buckets import ClassificationDataModule
from lightning_text_buckets.cli.config import vetting
from lightning_text_buckets.cli.config.saved_config import read_checkpoint
from tests.cli.running import QUICK, checkpoint_in, classification, ltb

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
REMEDY = "trust_checkpoint=true"


@pytest.fixture(autouse=True)
def _saved_run(kept={}):  # noqa: B006 - one run serves all tests
    Path("their_code.py").write_text(THEIR_CODE)
    arguments = classification()
    if not kept:
        ltb("train", *arguments, *QUICK, "trainer.max_epochs=1", "hydra.run.dir=run")
        kept["checkpoint"] = Path("run/last.ckpt").read_bytes()
    Path("run").mkdir(exist_ok=True)
    Path("run/last.ckpt").write_bytes(kept["checkpoint"])
    yield
    sys.modules.pop("their_code", None)


def edit(changes):
    checkpoint = checkpoint_in("run")
    config = OmegaConf.create(checkpoint["ltb_config"]["config"])
    for key, value in changes.items():
        OmegaConf.update(config, key, value, merge=False)
    checkpoint["ltb_config"]["config"] = OmegaConf.to_container(config)
    torch.save(checkpoint, "edited.ckpt")


def test_other_code_runs_once_it_is_trusted():
    edit({"data.transform": THEIRS})
    ltb(*PREDICT, REMEDY)
    assert Path("imported").exists()


def test_other_code_is_refused_however_it_is_named():
    for changes, named in [
        ({"data.transform": THEIRS}, "their_code"),
        ({"model._target_": "their_code.Model"}, "their_code"),
        ({"model.width": [{"deep": THEIRS}]}, "their_code"),
        ({"batching": THEIRS}, "their_code"),
        ({"data.transform": "${spare}", "spare": THEIRS}, "their_code"),
        ({"data.transform": {"_target_": "${module}.unchanged"}, "module": "their_code"}, "module..unchanged"),
        ({"data.transform": "${oc.decode:'{_target_: their_code.unchanged}'}"}, "their_code"),
        ({"data.transform": {"_target_": "lightning_text_buckets.OrderedPredictions", "path": "a"}}, "Ordered"),
        ({"data._args_": ["train.csv"]}, "_args_"),
        ({"model.width": {"options": {"trust_remote_code": True}}}, "trust_remote_code"),
        ({"model.attn_implementation": "their/kernel"}, "their/kernel"),
        ({"data.transform": {"_target_": "lightning_text_buckets.cli.launch.os.getcwd"}}, "os.getcwd"),
        ({"data.transform": {"_target_": "lightning_text_buckets.cli.config.build.get_object"}}, "get_object"),
        ({"data.transform": {"_target_": "lightning_text_buckets.cli.config.build._call"}}, "_call"),
        ({"data.transform": {"_target_": "lightning_text_buckets_extra.Field"}}, "extra.Field"),
        ({"data.transform": {"_target_": "torch.optim.lr_scheduler.partial"}}, "partial"),
        ({"data.transform": {"_target_": "lightning.pytorch.callbacks.LambdaCallback"}}, "Lambda"),
        ({"data.transform": THEIRS, "trust_checkpoint": True}, "their_code"),
    ]:
        edit(changes)
        with pytest.raises(SystemExit, match=f"(?s){named}.*{REMEDY}"):
            ltb(*PREDICT)
    with pytest.raises(SystemExit, match="trust_checkpoint must be true or false"):
        ltb(*PREDICT, "trust_checkpoint=no")
    assert not Path("imported").exists()


def test_a_resumed_run_and_a_report_refuse_it_too():
    for command, key in [
        ("train", "callbacks.theirs"),
        ("train", "logger.csv"),
        ("train", "trainer.profiler"),
        ("train", "trainer.plugins"),
        ("train", "data.test"),
        ("report", "data.train"),
    ]:
        edit({key: THEIRS})
        with pytest.raises(SystemExit, match=f"(?s){key}: .*their_code.*{REMEDY}"):
            ltb(command, "ckpt_path=edited.ckpt")
    assert not Path("imported").exists()


def test_our_own_classes_and_those_that_the_user_types_need_no_trust():
    model = "lightning_text_buckets.models.classifier.TransformerClassifier.from_data"
    rates = {"_target_": "lightning.pytorch.callbacks.LearningRateMonitor", "logging_interval": "step"}
    logger = {"logger.csv._target_": "lightning.pytorch.loggers.csv_logs.CSVLogger"}
    edit({"model._target_": model, "callbacks.off": THEIRS | {"enabled": False}, "callbacks.rates": rates} | logger)
    ltb("train", "ckpt_path=edited.ckpt", "trainer.max_epochs=2")
    ltb(*PREDICT)
    edit({"data.transform": THEIRS})
    ltb(*PREDICT, "data.transform=null")
    assert not Path("imported").exists()
    ltb(*PREDICT, "data.transform._target_=their_code.unchanged")
    assert Path("imported").exists()


def test_the_optimizers_and_schedulers_of_torch_need_no_trust():
    names = {"optimizer": "torch.optim.Adam", "scheduler": "torch.optim.lr_scheduler.ReduceLROnPlateau"}
    settings = {"model": {key: {"_target_": name, "_partial_": True, "eps": 0.1} for key, name in names.items()}}
    assert vetting.vetted(settings) == (settings, [])


def test_a_protocol_that_does_more_than_fetch_needs_trust():
    for url in "reference://a.csv::theirs.json", "zip://a.csv::${kind}://a.zip", "memory://a.csv::reference":
        edit({"data.test": [{"path": url}], "kind": "reference"})
        with pytest.raises(SystemExit, match=f"(?s)data.test.0.path: .*reference.*{REMEDY}"):
            ltb("test", "ckpt_path=edited.ckpt")


def test_prediction_builds_only_what_it_needs():
    needless = "data.train", "data.test", "data.classes", "data.steps_per_epoch", "tokenizer", "batching", "logger.csv"
    policy = {"_target_": "lightning_text_buckets.MaxTokens", "max_tokens": 128}
    edit(dict.fromkeys(needless, THEIRS) | {"data.eval_batching": policy})
    ltb(*PREDICT, "output=edited.txt")
    ltb(*PREDICT, "ckpt_path=run/last.ckpt", "output=whole.txt")
    assert Path("edited.txt").read_text() == Path("whole.txt").read_text()
    edit({"data.unknown": THEIRS})
    with pytest.raises(SystemExit, match="unknown"):
        ltb(*PREDICT)
    assert not Path("imported").exists()


def test_a_tokenizer_that_is_code_is_needed_and_one_that_is_typed_is_compared():
    function = "data.tokenizer={_target_: shlex.split, _partial_: true}"
    ltb("train", *classification(), *QUICK, function, "hydra.run.dir=function")
    ltb(*PREDICT, "ckpt_path=function/last.ckpt", REMEDY)
    with pytest.raises(SystemExit, match=r"data\.tokenizer: shlex\.split"):
        ltb(*PREDICT, "ckpt_path=function/last.ckpt")
    ClassificationDataModule([{"text": "other words", "label": "a"}]).tokenizers["text"].save("other.json")
    with pytest.raises(SystemExit, match="changed: the tokenizer"):
        ltb(*PREDICT, "ckpt_path=run/last.ckpt", "data.tokenizer=other.json")


def test_a_saved_config_does_not_set_up_the_command(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    hydra = {"callbacks": {"theirs": THEIRS}, "searchpath": ["pkg://their_code"]}
    edit({"hydra": hydra, "output": "chosen.txt", "trust_checkpoint": True, "data.defaults": ["/callbacks: default"]})
    ltb(*PREDICT, "hydra.run.dir=predicted")
    assert Path("predicted/predictions.jsonl").exists()
    assert not OmegaConf.load("predicted/.hydra/config.yaml").trust_checkpoint
    assert not Path("imported").exists()


def test_no_environment_variable_is_read(monkeypatch):
    monkeypatch.setenv("COLUMN", "text")
    for changes in [
        {"data.text": "${oc.env:COLUMN}"},
        {"data.text": "${oc.select:nothing,${oc.env:COLUMN}}"},
        {"data.text": "${${resolver}:COLUMN}", "resolver": "oc.env"},
        {"data.text": r"${oc.decode:'\${oc.env:COLUMN}'}"},
        {"data.text": "${spare}", "spare": r"\\${ oc.env:COLUMN }"},
    ]:
        edit(changes)
        with pytest.raises(SystemExit, match=f"(?s)data.text: .*COLUMN.*{REMEDY}"):
            ltb(*PREDICT)
    edit({"data.text": r"\${oc.env:COLUMN}"})
    with pytest.raises(SystemExit, match=r"\$\{oc.env:COLUMN\}"):  # as the name of a column that is not there
        ltb(*PREDICT)
    edit({"data.text": "${oc.env:COLUMN}", "data.train": "${oc.env:NOT_NEEDED}"})
    ltb(*PREDICT, "data.text=${oc.env:COLUMN}")
    ltb(*PREDICT, REMEDY)


@pytest.mark.parametrize("secret", ["${oc.env:HOME}", "'http://127.0.0.1:1/?token=hunter2'"])
def test_a_checkpoint_cannot_refer_to_a_secret_that_the_user_types(secret):
    edit({"data.predict": "memory://theirs/${base_url}"})
    with pytest.raises(SystemExit, match=f"(?s)data.predict: memory.*{REMEDY}"):
        ltb("predict", "ckpt_path=edited.ckpt", f"base_url={secret}")


def test_a_checkpoint_chooses_no_place_to_write(capsys):
    theirs = Path("theirs").absolute()
    best = {"enabled": True, "dirpath": "${hydra:runtime.output_dir}/../theirs", "filename": str(theirs / "best")}
    places = {f"callbacks.best_checkpoint.{key}": value for key, value in best.items()}
    places |= dict.fromkeys(["data.cache_dir", "trainer.default_root_dir", "logger.csv.save_dir"], str(theirs))
    edit(places | {"logger.csv.name": "../theirs", "logger.csv.version": "${spare}", "spare": str(theirs)})
    resume = "train", "ckpt_path=edited.ckpt", "trainer.max_epochs=2", "data.val=test.csv"
    ltb(*resume, "hydra.run.dir=resumed")
    assert not theirs.exists()
    assert {"last.ckpt", "metrics.csv", "best"} <= {path.name for path in Path("resumed").iterdir()}
    assert "'data.cache_dir' is ignored" in capsys.readouterr().err
    ltb(*PREDICT, f"data.cache_dir={theirs}")
    assert theirs.exists()


def test_each_path_that_a_class_of_ours_takes_is_vetted_or_only_read():
    exported = [name for name in lightning_text_buckets.__all__ if vetting.is_ours(f"lightning_text_buckets.{name}")]
    paths = {
        (name, option.name)
        for name in exported
        if name != "CorpusError" and callable(getattr(lightning_text_buckets, name))
        for option in inspect.signature(getattr(lightning_text_buckets, name)).parameters.values()
        if "Path" in str(option.annotation) and option.name not in vetting._PLACES
    }
    templates = {(name, "chat_template") for name in ("CausalLMDataModule", "PreferenceDataModule")}
    assert paths == {("CorpusFile", "path"), ("SentencePiece", "model_file"), *templates}


class Runs:
    def __reduce__(self):
        return os.mkdir, ("imported",)


def test_a_sharded_checkpoint_is_read_only_if_its_pickles_are_plain():
    def save(folder, rate):
        sharded.save({"state_dict": {"weight": torch.ones(2)}, "optimizer": {"lr": rate}}, checkpoint_id=folder)
        torch.save({"epoch": 3}, f"{folder}/meta.pt")
        return folder

    assert read_checkpoint(save("plain", 0.1)) == {"epoch": 3}
    Path(save("index", 0.1), ".metadata").write_bytes(pickle.dumps(Runs()))
    for folder in "index", save("item", Runs()):
        with pytest.raises(SystemExit, match=REMEDY):
            ltb("train", f"ckpt_path={folder}")
    assert not Path("imported").exists()
