"""The commands as real processes, started as a user starts them."""

import os
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from lightning_text_buckets.cli.cluster.rendezvous import leave_torchruns_store
from lightning_text_buckets.loading.feed import Run
from tests.cli.cluster import WATCH, in_job, steps_taken
from tests.cli.running import QUICK, checkpoint_in, classification, forked_jobs, ltb, ltb_process, metrics_in
from tests.ranks import free_port, on_ranks
from tests.torchrun import torchrun

TWO_RANKS = "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"


@pytest.mark.ranks
def test_a_sweep_runs_each_job_once_and_outlives_one_that_fails():
    Path("sweep/0").mkdir(parents=True)
    Path("sweep/0/config.yaml").touch()  # which fails the job before it has imported torch
    sweep = "seed=0,1", "hydra.sweep.dir=sweep", "--multirun"
    done = ltb_process("train", *classification(), *QUICK, *TWO_RANKS, *sweep)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "would replace" in done.stderr
    assert done.stdout.count("The run is in") == 1
    assert "distributed_backend=gloo" in done.stderr
    assert list(Path().glob("**/*.ckpt")) == [Path("sweep/1/last.ckpt")]
    header, failed, ended = (line.split(",") for line in Path("sweep/results.csv").read_text().splitlines())
    assert (header[:3], failed[:3]) == (["job", "seed", "test/loss"], ["0 (failed)", "0", ""])
    assert ended[:3] == ["1", "1", str(metrics_in("sweep/1")["test/loss"])]

    ltb("train", "ckpt_path=sweep/1/last.ckpt", "trainer=cpu", "hydra.run.dir=alone")
    assert metrics_in("alone")["test/loss"] == pytest.approx(metrics_in("sweep/1")["test/loss"])


@pytest.mark.ranks
def test_torchrun_makes_one_run_folder_and_resumes_in_it(monkeypatch):
    monkeypatch.setenv("SEND", "SIGTERM train 2 1")
    options = "--nproc-per-node=2", f"--master-port={free_port()}", "--max-restarts=1"
    on_ranks(1, torchrun, options, "lightning_text_buckets.cli.train", *classification(), *QUICK, *TWO_RANKS, WATCH)
    assert "SIGTERM stopped the run at step 3" in Path("torchrun.log").read_text()
    (folder,) = Path("runs").iterdir()
    assert checkpoint_in(folder)["epoch"] == 1
    assert steps_taken() == list(range(checkpoint_in(folder)["global_step"]))
    assert sorted(map(str, Path().iterdir())) == ["ltb-cache", "runs", "test.csv", "torchrun.log", "train.csv"]


def _meet_in_store(port, late_rank):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    time.sleep(0.2 * (int(os.environ["RANK"]) == late_rank))
    leave_torchruns_store()
    dist.init_process_group("gloo")
    # An old address does harm only now and then, but a count that goes on shows the old store every time.
    return sorted(Run().gather(dist.distributed_c10d._get_default_store().add("arrivals", 1)))


@pytest.mark.ranks
def test_restarted_ranks_read_nothing_of_the_attempt_before():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    for late_rank in None, 0, 1:
        assert on_ranks(2, _meet_in_store, store.port, late_rank, timeout=60) == 2 * [[1, 2]]


@forked_jobs
def test_a_signal_to_a_sweep_stops_its_job_with_a_checkpoint_and_starts_no_other():
    arguments = *classification(), *QUICK, WATCH, "trainer.max_epochs=1000", "seed=0,1", "--multirun"
    assert in_job("train", *arguments, SEND="SIGTERM train 2 0", SEND_TO=str(os.getpid())) == 143
    (folder,) = Path("runs").glob("slurm-7-*/[0-9]")
    assert checkpoint_in(folder)["global_step"] == len(steps_taken())


@pytest.mark.ranks
def test_slurms_tasks_are_runs_of_their_own_where_the_trainer_has_one_device(monkeypatch):
    for name, value in {"JOB_ID": 7, "NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": 1, "LOCALID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    done = ltb_process("train", *classification(), *QUICK, "trainer.max_steps=1")
    assert done.returncode == 0, done.stderr
    (folder,) = Path("runs").iterdir()
    assert {"config.yaml", "last.ckpt", "metrics.csv"} <= {path.name for path in folder.iterdir()}


def test_a_sweep_under_torchrun_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(SystemExit):
        ltb("train", "-m", "seed=0,1")
    assert "ltb-train -m trainer=ddp" in capsys.readouterr().err
