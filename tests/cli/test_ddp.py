"""The commands as real processes, started as a user starts them."""

from pathlib import Path

import pytest

from tests.cli.commands import QUICK, checkpoint_in, classification, ltb, ltb_process, metrics_in
from tests.ranks import free_port

TWO_RANKS = "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"


def test_a_sweep_runs_each_job_once_and_outlives_one_that_fails():
    sweep = "data.label=absent,label", "hydra.sweep.dir=sweep", "--multirun"
    done = ltb_process("train", *classification(), *QUICK, *TWO_RANKS, *sweep)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "absent" in done.stderr
    assert done.stdout.count("The run is in") == 1
    assert "distributed_backend=gloo" in done.stderr
    assert list(Path().glob("**/*.ckpt")) == [Path("sweep/1/last.ckpt")]

    ltb("train", "ckpt_path=sweep/1/last.ckpt", "trainer=cpu", "hydra.run.dir=alone")
    assert metrics_in("alone")["test/loss"] == pytest.approx(metrics_in("sweep/1")["test/loss"])


def test_torchrun_makes_one_run_folder():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    done = ltb_process("train", *classification(), *QUICK, *TWO_RANKS, launcher=torchrun)
    assert done.returncode == 0, done.stderr
    (folder,) = Path("runs").iterdir()
    assert checkpoint_in(folder)["epoch"] == 1
    assert sorted(path.name for path in Path().iterdir()) == ["ltb-cache", "runs", "test.csv", "train.csv"]


def test_a_sweep_under_torchrun_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(SystemExit):
        ltb("train", "-m", "seed=0,1")
    assert "ltb-train -m trainer=ddp" in capsys.readouterr().err
