"""examples/hydra_project: its module under the commands, and our groups in its own app."""

import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from examples.masked_lm import MaskedLM, save_small_bert
from lightning_text_buckets import CorpusFile, LRFinder, MaxTokens, Mix, NamedSets, Predictor, TextDataModule
from tests.cli.cluster import in_job, same_weights, send
from tests.cli.running import TRUSTED, checkpoint_in, classification, ltb, metrics_in
from tests.ranks import on_ranks
from tests.toys import labelled, write_csv

ROOT = Path(__file__).parents[2]
OWN_MODEL = "--config-dir=conf", "model=topics"
MASKED_LM = "data.task._target_=examples.masked_lm.MaskedLM"
SHORT = "trainer.max_epochs=2", "batching.max_tokens=128", "trainer=cpu", "trainer.enable_progress_bar=false"


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    shutil.copytree(ROOT / "examples/hydra_project", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())


def training(*arguments):
    return "train", *OWN_MODEL, *classification(), "data.val=test.csv", *SHORT, *arguments


class Interrupt(L.Callback):
    def on_before_optimizer_step(self, trainer, *_):
        assert isinstance(trainer, L.Trainer)
        assert isinstance(trainer.logger, L.pytorch.loggers.CSVLogger)
        send(trainer, "train")


def test_the_module_is_trained_tested_resumed_and_predicts():
    stopping = "callbacks.early_stopping.enabled=true", "callbacks.early_stopping.monitor=val/acc"
    finding = "model.optimizer.lr=null", "callbacks.lr_finder.num_steps=20"
    ltb(*training(*stopping, *finding, "hydra.run.dir=run"))
    rate = checkpoint_in("run")["optimizer_states"][0]["param_groups"][0]["initial_lr"]
    assert rate == (json.loads(Path("run/lr_finder.json").read_text())["suggestion"] or 0.001)
    assert checkpoint_in("run")["hyper_parameters"]["net"] == "<not saved: pass net= to load_from_checkpoint>"

    best = "ckpt_path=run/best/best.ckpt"
    with pytest.raises(SystemExit, match=r"(?s)not trusted.*topics\.TopicModule.*topics\.MeanOfWords"):
        ltb("test", best)
    ltb("test", *OWN_MODEL, best, "hydra.run.dir=tested")  # a model that is chosen again needs no trust
    assert metrics_in("tested")["test/loss"] == pytest.approx(metrics_in("run")["test/loss"])

    ltb("predict", best, TRUSTED, "data.predict=test.csv", "output=labels.txt")
    right = [
        row["label"] == line
        for row, line in zip(labelled(20, seed=1), Path("labels.txt").read_text().split(), strict=True)
    ]
    assert sum(right) / 20 == pytest.approx(metrics_in("run")["test/acc"])

    ltb("train", "ckpt_path=run/last.ckpt", TRUSTED, "trainer.max_epochs=3", "hydra.run.dir=more")
    assert checkpoint_in("more")["epoch"] == 2


def _stopped_and_restarted(arguments, folder):
    sys.path.append(folder)
    whole = in_job(*arguments, "hydra.run.dir=whole")
    stopped = in_job(*arguments, "hydra.run.dir=run", job=8, SEND="SIGTERM train 2 1")
    return whole, stopped, in_job(*arguments, "hydra.run.dir=run", job=8, requeues=1)


@pytest.mark.ranks
def test_the_module_is_restarted_on_two_ranks_and_scores_as_on_one():
    ddp = "trainer.strategy=ddp", "trainer.devices=2", f"+callbacks.interrupt._target_={__name__}.Interrupt"
    assert on_ranks(2, _stopped_and_restarted, training(*ddp), str(Path.cwd())) == 2 * [(0, 143, 0)]
    assert same_weights("whole", "run")
    ltb("test", "ckpt_path=run/last.ckpt", TRUSTED, "hydra.run.dir=alone")
    for name in "test/loss", "test/acc":
        assert metrics_in("alone")[name] == pytest.approx(metrics_in("run")[name])


def made_by_function(**options):
    model = sys.modules["topics"].TopicModule(**options)
    model._log_hyperparams = True  # as save_hyperparameters() leaves it by default
    return model


def test_a_functions_module_needs_its_trainer_named_and_logs_no_weights():
    arguments = training(f"model._target_={__name__}.made_by_function", "trainer.max_steps=1")
    with pytest.raises(SystemExit, match=r"set trainer\._target_=lightning\.pytorch\.Trainer"):
        ltb(*arguments)
    ltb(*arguments, "trainer._target_=lightning.pytorch.Trainer", "hydra.run.dir=run")
    assert checkpoint_in("run")["global_step"] == 1
    logged = Path("run/hparams.yaml").read_text()
    assert ("Adam" in logged, "MeanOfWords" in logged) == (True, False)


def test_a_group_that_the_model_does_not_use_is_refused():
    with pytest.raises(SystemExit, match=r"does not use optimizer.*\+\+model\.optimizer="):
        ltb(*training("optimizer=sgd"))


def test_a_task_of_ones_own_is_trained_tested_and_resumed():
    write_csv("train.csv", [{"text": "rain wind snow " * (1 + n % 3)} for n in range(30)])
    model = (
        "model=huggingface",
        f"model.name={save_small_bert(Path('bert'), ['rain', 'wind', 'snow'])}",
        "model.lr=0.01",
    )
    data = "data=own_task", MASKED_LM, "+data.task.share=0.3", "data.train=train.csv", "data.test=train.csv"
    ltb("train", *data, *model, *SHORT, "hydra.run.dir=run")
    assert Path("run/model/config.json").exists()
    ltb("test", "ckpt_path=run/last.ckpt", MASKED_LM, "hydra.run.dir=tested")
    assert metrics_in("tested")["test/accuracy"] == metrics_in("run")["test/accuracy"]
    predictor = Predictor.from_checkpoint("run/last.ckpt", data=TextDataModule(MaskedLM()))
    assert predictor.predict(["rain [MASK]", "rain wind snow " * 3])[:1] == predictor.predict(["rain [MASK]"])
    with pytest.raises(SystemExit, match="share"):
        ltb("train", "ckpt_path=run/last.ckpt", TRUSTED, "data.task.share=0.5", "trainer.max_epochs=3")


def test_the_app_trains_with_our_groups(capsys):
    write_csv("train.csv", [row | {"text": f"{row['label']} café {n}"} for n, row in enumerate(labelled(60))])
    Path("train.csv").write_bytes(Path("train.csv").read_text("utf-8").encode("latin-1"))
    data = "data=classification", "data.train={path: train.csv, encoding: latin-1}", "data.val_fraction=0.2"
    line = ["train.py", *data, "batching=buckets", "batching.batch_size=8", "callbacks.lr_finder.num_steps=20"]
    # Hydra shuts down all handlers of logs, and absl's would close the stream that pytest captures with.
    with patch.object(sys, "argv", line), patch.dict("os.environ"), patch("logging.shutdown"):
        runpy.run_path("train.py", run_name="__main__")
    assert "val/acc 1.000" in capsys.readouterr().out
    assert list(Path("runs").rglob("lr_finder.json"))


def composed(*overrides):
    """The config of an app that has no key and no group of its own."""
    Path("conf/bare.yaml").write_text("hydra: {searchpath: [pkg://lightning_text_buckets.conf]}")
    with initialize_config_dir(str(Path("conf").resolve()), version_base="1.3"):
        return compose("bare", list(overrides))


@pytest.mark.parametrize("group", ["data", "batching", "callbacks"])
def test_each_option_is_built_by_plain_instantiate(group):
    for file in (ROOT / "conf" / group).glob("*.yaml"):
        config = composed(f"+{group}={file.stem}", *[MASKED_LM] * (file.stem == "own_task"))
        assert list(config) == [group]
        built = instantiate(config[group])
        for each in dict(built).values() if group == "callbacks" else [built]:
            assert type(each).__module__.startswith("lightning_text_buckets.")


def test_nested_splits_and_the_apps_other_groups_reach_the_datamodule():
    train = "data.train={corpora: {a: [a.csv, {path: b.csv, where: {part: [x]}}]}, temperature: 2}"
    test = "data.test={corpora: {b: {source: a.en, target: {path: a.de, encoding: latin-1}}}}"
    config = composed("+data=seq2seq", "+batching=max_tokens", "batching.max_tokens=64", "+seed=null", train, test)
    data = instantiate(config.data)
    assert data.batching == MaxTokens(64)
    assert data.given_splits()["train"] == Mix(
        {"a": ["a.csv", CorpusFile("b.csv", where={"part": ["x"]})]}, temperature=2
    )
    aligned = {"source": "a.en", "target": CorpusFile("a.de", encoding="latin-1")}
    assert data.given_splits()["test"] == NamedSets({"b": aligned})
    assert isinstance(instantiate(composed("+callbacks=[lr_finder,budget_finder]").callbacks.lr_finder), LRFinder)
