"""Runs that are stopped by a signal, requeued by SLURM or resumed by hand."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from lightning_text_buckets.cli.cluster import launchers as cluster
from tests.cli.cluster import WATCH, in_job, same_weights, steps_taken
from tests.cli.running import QUICK, TRUSTED, checkpoint_in, classification, ltb, metrics_in
from tests.ranks import on_ranks

SHORT = [*QUICK, "model.dropout=0", "data.val=test.csv", "logger=none", WATCH]
SWEEP = "model._target_=tests.cli.cluster.Classifier.from_data", "callbacks.lr_finder.enabled=true"


@pytest.fixture
def scontrol(monkeypatch):
    """The file in which a stand-in for scontrol notes its arguments."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> requests\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    return Path("requests")


def test_a_requeued_job_takes_each_step_once_and_tests_its_final_weights(scontrol):
    arguments = "train", *classification(), *SHORT
    ltb(*arguments, "hydra.run.dir=whole")
    steps = steps_taken()
    array = {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}
    assert in_job(*arguments, SEND="SIGUSR1 train 2 0", **array) == 138
    assert scontrol.read_text() == "requeue 5_2\n"
    (folder,) = Path("runs").glob("slurm-5_2-*")
    assert checkpoint_in(folder)["global_step"] == 3
    shutil.copy(folder / "last.ckpt", folder / "hpc_ckpt_1.ckpt")

    assert in_job(*arguments, requeues=1, SEND=f"SIGTERM test {len(steps)} 0", **array) == 143
    assert in_job(*arguments, requeues=2, **array) == 0
    assert (steps_taken(), list(Path("runs").iterdir())) == (steps, [folder])
    assert same_weights("whole", folder)
    assert metrics_in(folder)["test/loss"] == metrics_in("whole")["test/loss"]
    assert scontrol.read_text() == "requeue 5_2\n"

    (folder / "hpc_ckpt_1.ckpt").write_text("would fail to load")
    predict = f"ckpt_path={folder}/last.ckpt", "data.predict=test.csv", f"hydra.run.dir={folder}"
    assert in_job("predict", *predict) == 0


def test_a_job_without_srun_is_requeued_too(scontrol):
    arguments = "train", *classification(), *SHORT, "hydra.run.dir=run"
    assert in_job(*arguments, SEND="SIGUSR1 train 2 0", SLURM_NTASKS=None, SLURM_STEP_ID=None) == 138
    assert (scontrol.read_text(), checkpoint_in("run")["global_step"]) == ("requeue 7\n", 3)


def _without_enough_tasks(folder, arguments):
    os.chdir(folder)
    one_task = in_job(*arguments, SLURM_NTASKS_PER_NODE=None)
    script = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_STEP_ID": None, "ENVIRONMENT": "BATCH"}
    assert "Use `srun ltb-train" in in_job(*arguments, **script)
    return one_task


def test_a_job_that_starts_fewer_tasks_than_devices_says_so():
    arguments = "train", *classification(), *SHORT, "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"
    (one_task,) = on_ranks(1, _without_enough_tasks, Path.cwd(), arguments)
    assert "set for 2 ranks, but 1 were started" in one_task


def test_a_fixed_folder_is_resumed_only_by_its_own_job_after_a_requeue():
    arguments = "train", *classification(), *SHORT, "trainer.max_steps=2", "hydra.run.dir=run"
    outcomes = []
    for job, requeues in (7, 0), (7, 0), (7, 1), (8, 2):
        status = in_job(*arguments, job=job, requeues=requeues)
        outcomes.append((status and "the folder of another run" in status, steps_taken()))
    assert outcomes == [(0, [0, 1]), (True, []), (0, []), (True, [])]


def test_a_run_that_stopped_early_trains_no_further_after_a_requeue():
    stopping = "callbacks.early_stopping={enabled: true, patience: 1, monitor: val/accuracy}", "model.lr=0"
    arguments = "train", *classification(), *SHORT, *stopping, "trainer.max_epochs=9"
    assert (in_job(*arguments), bool(steps_taken())) == (0, True)
    assert (in_job(*arguments, requeues=1), steps_taken()) == (0, [])


def test_each_command_of_a_job_has_a_folder_that_it_finds_again(monkeypatch):
    def folders(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        lines = ["seed=0"], ["seed=1"], ["seed=0"]
        return [cluster.JobAttempt.detect(line).claim_folder(Path("runs")) for line in lines]

    first = folders(SLURM_JOB_ID=7)
    assert folders(SLURM_RESTART_COUNT=1) == first
    others = folders(SLURM_JOB_ID=8), folders(SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=1), folders(SLURM_PROCID=1)
    assert len({*first}.union(*others)) == 12


def test_steps_of_a_job_meet_on_different_ports(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.delenv("MASTER_PORT", raising=False)
    ports = set()
    for step in range(20):
        monkeypatch.setenv("SLURM_STEP_ID", str(step))
        ports |= {cluster.port_setting(job)["MASTER_PORT"] for job in range(5)}
    assert len(ports) == 100


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({}, 3),
        ({"SLURM_JOB_NAME": "interactive"}, 0),
        ({"SLURM_NTASKS": "1"}, 0),
        ({"TORCHELASTIC_RUN_ID": "none", "RANK": "0"}, 0),
    ],
)
def test_slurms_tasks_are_ranks_where_lightning_takes_them_for_such(monkeypatch, variables, rank):
    for name, value in ({"SLURM_NTASKS": "4", "SLURM_PROCID": "3"} | variables).items():
        monkeypatch.setenv(name, value)
    assert cluster.launched_rank() == rank


def _preempted_on_ranks(folder, arguments):
    os.chdir(folder)
    statuses = [in_job(*arguments, "hydra.run.dir=whole")]
    sent = "SIGTERM sweep 0 1", "SIGTERM train 1 0", "SIGUSR1 train 2 1", "SIGTERM val 4 1", ""
    return statuses + [in_job(*arguments, requeues=count, SEND=send) for count, send in enumerate(sent)]


@pytest.mark.ranks
def test_a_signal_to_one_task_stops_all_with_a_checkpoint(scontrol):
    ranks = "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2", "trainer.val_check_interval=1"
    arguments = "train", *classification(), *SHORT, *SWEEP, "callbacks.lr_finder.num_steps=20", *ranks
    assert on_ranks(2, _preempted_on_ranks, Path.cwd(), arguments) == 2 * [[0, 143, 143, 138, 143, 0]]
    (folder,) = Path("runs").iterdir()
    assert steps_taken() == 2 * list(range(checkpoint_in("whole")["global_step"]))
    assert same_weights("whole", folder)
    assert metrics_in(folder)["test/loss"] == metrics_in("whole")["test/loss"]
    assert scontrol.read_text() == "requeue 7\n"
    assert not list(Path().glob("*.ckpt")) + list(Path().glob("*.yaml"))


def _stop_the_parent(folder, arguments):
    os.chdir(folder)
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE":
        del os.environ[name]
    os.environ.update(SEND="SIGTERM train 2 1", SEND_TO=str(os.getpid()))
    with pytest.raises(SystemExit) as stop:
        ltb(*arguments)
    return stop.value.code


@pytest.mark.ranks
def test_the_parent_of_spawned_ranks_passes_the_signal_on():
    ranks = "trainer.strategy=ddp_fork", "trainer.devices=2", "trainer.max_epochs=1000", "hydra.run.dir=run"
    assert on_ranks(1, _stop_the_parent, Path.cwd(), ("train", *classification(), *SHORT, *ranks)) == [143]
    assert checkpoint_in("run")["global_step"] == len(steps_taken())


def test_a_resumed_run_keeps_its_best_checkpoint_and_score():
    def best(folder):
        (state,) = (each for each in checkpoint_in(folder)["callbacks"].values() if "best_model_score" in each)
        (file,) = Path(folder, "best").resolve().iterdir()
        assert state["best_model_path"] == str(file)
        return state["best_model_score"].item(), torch.load(file, weights_only=True)["global_step"]

    # The highest loss counts as the best, so that the first epoch stays the best.
    options = "callbacks.best_checkpoint={enabled: true, mode: max}", "data.val=train.csv", "trainer.max_epochs=1"
    ltb("train", *classification(), *SHORT, *options, "hydra.run.dir=first")
    expected = best("first")
    Path("first").rename("moved")
    ltb("train", "ckpt_path=moved/last.ckpt", TRUSTED, "trainer.max_epochs=2", "hydra.run.dir=second")
    assert metrics_in("second")["val/loss"] < expected[0]
    assert best("second") == expected
    assert Path("moved/best/best.ckpt").exists()

    shutil.rmtree("second/best")
    with pytest.warns(UserWarning, match="best checkpoint .* is gone"):
        ltb("train", "ckpt_path=second/last.ckpt", TRUSTED, "trainer.max_epochs=3", "hydra.run.dir=second")
    assert best("second")[1] > expected[1]
