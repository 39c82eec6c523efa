"""The groups optimizer and scheduler, and what a sweep's job returns."""

import csv
import json
import math
from pathlib import Path

import pytest
from hydra.errors import HydraException
from omegaconf import OmegaConf

from lightning_text_buckets.cli.commands.sweep_table import Job, optimized_value
from tests.cli.running import QUICK, checkpoint_in, classification, ltb
from tests.toys import labelled, write_csv


def train(*arguments):
    ltb("train", *classification()[:2], *QUICK, "trainer.log_every_n_steps=1", *arguments, "hydra.run.dir=run")


def logged_rates(folder):
    with Path(folder, "metrics.csv").open() as file:
        return [float(row["train/lr"]) for row in csv.DictReader(file) if row["train/lr"]]


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "last"),
    [
        ("adamw", "linear", 1 / 5),
        ("adam", "cosine", (1 - math.cos(math.pi / 5)) / 2),
        ("sgd", "inverse_sqrt", 3**-0.5),
        ("sgd", "constant", 1),
    ],
)
def test_the_groups_reach_the_model(optimizer, scheduler, last):
    groups = f"optimizer={optimizer}", "optimizer.weight_decay=0.2", f"scheduler={scheduler}", "scheduler.warmup=2"
    train(*groups, "optimizer.lr=0.01", "trainer.max_steps=6", "model.label_smoothing=0.1")
    rates, saved = logged_rates("run"), checkpoint_in("run")
    assert [rates[0], rates[1], rates[-1]] == pytest.approx([0.005, 0.01, 0.01 * last])
    decayed = saved["optimizer_states"][0]["param_groups"][0]
    assert (decayed["weight_decay"], "momentum" in decayed) == (0.2, optimizer == "sgd")
    assert saved["hyper_parameters"]["label_smoothing"] == 0.1


def test_a_resume_needs_no_trust_and_takes_a_new_schedule_but_no_other_optimizer():
    train("optimizer=sgd", "scheduler=cosine", "model.lr=0.01", "trainer.max_epochs=1")
    resumed = "train", "ckpt_path=run/last.ckpt", "trainer.max_epochs=2"
    with pytest.raises(SystemExit, match="state of another optimizer"):
        ltb(*resumed, "optimizer=adamw")
    ltb(*resumed, "scheduler=constant", "model.lr=0.02", "hydra.run.dir=more")
    assert list(set(logged_rates("more"))) == pytest.approx([0.02])


def test_the_finder_sets_the_rate_of_a_chosen_optimizer():
    write_csv("easy.csv", [row | {"text": f"{row['label']} {row['label']}"} for row in labelled(200)])
    train("data.train=easy.csv", "optimizer=adam", "callbacks.lr_finder.enabled=true", "trainer.max_epochs=1")
    assert max(logged_rates("run")) == pytest.approx(json.loads(Path("run/lr_finder.json").read_text())["suggestion"])


def test_a_job_returns_the_chosen_metrics():
    Path("metrics.json").write_text('{"val/loss": 0.5, "val/acc": 0.75}')

    def returned(chosen):
        return optimized_value(Job([], Path(), succeeded=True), OmegaConf.create({"optimized_metric": chosen}))

    assert [returned(None), returned("val/acc"), returned(["val/acc", "val/loss"])] == [None, 0.75, [0.75, 0.5]]
    with pytest.raises(HydraException, match=r"has no val/f1\. It has val/loss, val/acc"):
        returned("val/f1")
