"""Which rate a command trains at."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from lightning_text_buckets.models import TransformerClassifier
from tests.cli.cluster import in_job, same_weights
from tests.cli.running import SMALL, checkpoint_in, classification, ltb
from tests.toys import labelled, write_csv

OWN = f"model._target_={__name__}.Own.from_data"
PARTIAL = "+model.optimizer={_target_: torch.optim.Adam, _partial_: true, lr: null}"


class Own(TransformerClassifier):
    @classmethod
    def from_data(cls, data, optimizer=None, pace=None, learning_rate=None, **options):
        model = TransformerClassifier.from_data(data, **options)
        rate = pace or (2 * learning_rate if learning_rate else 0.002)
        make = optimizer or (lambda parameters: torch.optim.Adam(parameters, rate))
        model.configure_optimizers = lambda: make(model.parameters())
        return model


def run(folder, *arguments):
    """The rate of a run, and the finder's suggestion if it swept."""
    ltb("train", *arguments, f"hydra.run.dir={folder}")
    curve = Path(folder, "lr_finder.json")
    rate = checkpoint_in(folder)["optimizer_states"][0]["param_groups"][0]["initial_lr"]
    return rate, json.loads(curve.read_text())["suggestion"] if curve.exists() else None


@pytest.fixture
def easy():
    files = classification()[:2]
    write_csv("train.csv", [row | {"text": f"{row['label']} {row['label']}"} for row in labelled(200)])
    return *files, *SMALL, "trainer.max_epochs=1", "trainer.enable_progress_bar=false"


@pytest.mark.parametrize(
    ("given", "key", "factor"),
    [((PARTIAL,), "model.optimizer.lr", 1), ((), "++model.learning_rate", 2), ((), "++model.pace", 1)],
)
def test_a_rate_under_any_key_wins_over_the_finder_and_over_a_checkpoint(easy, given, key, factor):
    assert run("first", *easy, OWN, *given, f"{key}=0.01") == (factor * 0.01, None)
    resumed = "ckpt_path=first/last.ckpt", "trainer.max_epochs=2", "trust_checkpoint=true"
    assert run("second", *resumed, f"{key}=0.03") == (pytest.approx(factor * 0.03), None)


def test_the_finder_needs_a_null_rate_at_any_depth(easy):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/own.yaml").write_text(f"_target_: {__name__}.Own.from_data\nwidth: 8\nlayers: 1")
    own = "-cd", "conf", *easy, "model=own"
    assert run("none", *own) == (0.002, None)
    rate, suggestion = run("found", *own, PARTIAL)
    assert rate == suggestion


def test_a_resumed_run_records_the_rate_that_was_found(easy):
    rate, _ = run("first", *easy)
    again = "ckpt_path=first/last.ckpt", "trainer.max_epochs=2", "callbacks.lr_finder.enabled=false"
    assert run("second", *again) == (rate, None)
    for folder in "first", "second":
        assert checkpoint_in(folder)["hyper_parameters"]["lr"] == rate != 3e-3
        assert yaml.safe_load(Path(folder, "hparams.yaml").read_text())["lr"] == rate


@pytest.mark.parametrize("search", ["false", "true"])
def test_a_run_that_is_stopped_in_a_trial_goes_on_as_an_unbroken_one(easy, search):
    finder = f"callbacks.budget_finder={{enabled: {search}, search: true, limit: 200}}"
    arguments = "train", *easy, "model._target_=tests.cli.cluster.Classifier.from_data", finder
    assert in_job(*arguments, "hydra.run.dir=whole") == 0
    assert in_job(*arguments, "hydra.run.dir=run", job=8, SEND="SIGTERM sweep 0 0") == 143
    assert checkpoint_in("run")["global_step"] == 0
    assert not Path("run/lr_finder.json").exists()
    assert in_job(*arguments, "hydra.run.dir=run", job=8, requeues=1) == 0
    assert same_weights("whole", "run")


def test_a_signal_in_the_check_of_a_resumed_run_leaves_its_checkpoint_alone(easy):
    model = "model._target_=tests.cli.cluster.Classifier.from_data", "model.lr=0.01"
    arguments = "train", *easy, *model, "callbacks.budget_finder.enabled=true", "hydra.run.dir=run"
    assert in_job(*arguments) == 0
    saved = Path("run/last.ckpt").read_bytes()
    assert in_job(*arguments, requeues=1, SEND="SIGTERM sweep 0 0") == 143
    assert Path("run/last.ckpt").read_bytes() == saved
