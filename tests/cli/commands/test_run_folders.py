"""No run damages another's folder, and what a run leaves is whole."""

import csv
import os
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import pytorch_lightning as pl
from hydra.core.global_hydra import GlobalHydra

from lightning_text_buckets.callbacks.prediction_files import PredictionFile
from lightning_text_buckets.models import TransformerClassifier
from tests.cli.cluster import WATCH, in_job, steps_taken
from tests.cli.running import QUICK, TRUSTED, checkpoint_in, classification, ltb, metrics_in
from tests.models.pretrained import save_tiny
from tests.ranks import on_ranks

RUN = "hydra.run.dir=run"
LAST = "ckpt_path=run/last.ckpt"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(folder, *line):
    before = contents(folder)
    with pytest.raises(SystemExit, match=f"{folder} is the folder of another run"):
        ltb(*line)
    assert contents(folder) == before


def test_a_used_folder_is_refused_and_left_as_it_was():
    train = "train", *classification(), *QUICK, "trainer.max_steps=1"
    with pytest.raises(SystemExit, match="absent"):
        ltb(*train, "data.label=absent", RUN)
    ltb(*train, RUN)
    ltb(*train, "callbacks.checkpoint.enabled=false", "hydra.run.dir=sweep/0")
    assert_refused("run", *train, "seed=1", RUN)
    assert_refused("run", "test", LAST, RUN)
    assert_refused("run", *train, "seed=0,1", "hydra.sweep.dir=run", "-m")
    assert_refused("sweep", *train, "seed=0,1", "hydra.sweep.dir=sweep", "-m")
    assert_refused("sweep/0", "train", LAST, "hydra.run.dir=sweep/${seed}")
    with pytest.raises(SystemExit, match=r"last\.ckpt is of another run"):
        ltb(*train, "+trainer.default_root_dir=run")

    before = contents("run")
    for line in ("predict", LAST, "data.predict=test.csv", RUN), ("report", LAST, RUN):
        ltb(*line)
        assert_refused("run", *line)
    assert before.items() < contents("run").items()


def test_a_config_of_the_users_is_not_replaced():
    Path("config.yaml").write_text("mine: true")
    with pytest.raises(SystemExit, match=r"would replace config\.yaml"):
        ltb("train", *classification(), *QUICK, "hydra.run.dir=.")
    assert Path("config.yaml").read_text() == "mine: true"


def test_the_jobs_of_a_sweep_share_no_output(monkeypatch):
    monkeypatch.setattr("lightning_text_buckets.cli.launch._run_apart", lambda *_: None)
    with pytest.raises(SystemExit, match=r"An earlier job of this sweep wrote .*out\.csv"):
        ltb("predict", "data.predict=a.csv,b.csv", "output=out.csv", "-m")


class Hold(pl.Callback):
    """Forks a worker that outlives the run. Has a second run try the folder, and is then killed."""

    def on_train_start(self, trainer, pl_module):
        line = "train", *classification(), *QUICK, RUN
        if not (second := os.fork()):
            try:
                GlobalHydra.instance().clear()
                Path("second").write_text(str(in_job(*line)))
            finally:
                os._exit(0)
        os.waitpid(second, 0)
        if not (worker := os.fork()):
            os.closerange(0, 3)
            time.sleep(20)
            os._exit(0)
        Path("worker").write_text(str(worker))
        os.kill(os.getpid(), signal.SIGKILL)


def test_two_runs_at_once_are_refused_and_a_killed_one_leaves_no_lock():
    line = "train", *classification(), *QUICK, "trainer.max_steps=1", RUN
    if not (first := os.fork()):
        try:
            ltb(*line, f"+callbacks.hold._target_={__name__}.Hold")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(first, 0)[1]) == -signal.SIGKILL
    try:
        assert "Another run is using run now" in Path("second").read_text()
        assert "Hold" in Path("run/.hydra/overrides.yaml").read_text()
        ltb(*line)
    finally:
        os.kill(int(Path("worker").read_text()), signal.SIGKILL)
    assert checkpoint_in("run")["global_step"] == 1


def test_only_a_bare_resume_of_an_interrupted_run_goes_on_in_its_folder():
    assert in_job("train", *classification(), *QUICK, WATCH, RUN, SEND="SIGTERM train 1 0") == 143
    before = contents("run")
    ltb("train", LAST, TRUSTED, "trainer.max_steps=3")
    Path("run/lr_finder.json").symlink_to("../test.csv")
    ltb("train", LAST, TRUSTED)
    Path("run/lr_finder.json").unlink()
    assert (contents("run"), len(list(Path("runs").iterdir()))) == (before, 2)
    ltb("train", LAST, TRUSTED)
    assert ("test/loss" in metrics_in("run"), len(list(Path("runs").iterdir()))) == (True, 2)


def _resume_and_export(folder, line):
    os.chdir(folder)
    return in_job(*line, SEND="SIGTERM train 1 0"), in_job("train", LAST, TRUSTED, job=8)


@pytest.mark.ranks
def test_ranks_resume_an_interrupted_run_in_its_folder_and_export_there():
    ranks = "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"
    model = "model=huggingface", f"model.name={save_tiny('bert')}", "model.lr=0.01", "trainer.max_epochs=1"
    line = "train", *classification(), *model, "batching.max_tokens=128", *ranks, WATCH, RUN
    assert on_ranks(2, _resume_and_export, Path.cwd(), line) == 2 * [(143, 0)]
    assert steps_taken() == list(range(checkpoint_in("run")["global_step"]))
    assert Path("run/model/config.json").exists()
    assert not Path("model").exists()


def test_a_requeued_job_takes_its_folders_again_even_without_a_checkpoint():
    train = "train", *classification(), *QUICK, "trainer.max_steps=1", WATCH
    lines = (*train, RUN), ("test", LAST, "hydra.run.dir=scored", TRUSTED)
    lines += ((*train, "callbacks.checkpoint.enabled=false", "hydra.run.dir=bare"),)
    assert [in_job(*line, requeues=requeues) for requeues in (0, 1) for line in lines] == 6 * [0]
    assert steps_taken() == [0, 0, 0]


class Exporting(TransformerClassifier):
    def save_pretrained(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text("{}")
        if os.environ.get("DIE"):
            os.kill(os.getpid(), signal.SIGKILL)
        (folder / "vocabulary").write_text("whole")


def test_a_run_killed_in_its_export_has_its_metrics_and_no_model(monkeypatch):
    model = f"model._target_={__name__}.Exporting.from_data"
    with monkeypatch.context() as patch:
        patch.setenv("DIE", "1")
        on_ranks(1, ltb, "train", *classification(), *QUICK, model, RUN, may_die=True)
    assert "test/loss" in metrics_in("run")
    assert not Path("run/model").exists()

    ltb("train", LAST, model, RUN)
    assert sorted(path.name for path in Path("run/model").iterdir()) == ["config.json", "vocabulary"]
    assert not list(Path("run").glob("*.partial"))

    ltb("train", LAST, model, RUN, "trainer.max_epochs=3", "export=false")
    assert (Path("run/model").exists(), Path("run/model.1").exists()) == (False, True)


@contextmanager
def full_disk(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_predictions(path, predictions):
    path.parent.mkdir(exist_ok=True)
    file = PredictionFile(path)
    try:
        file.append(predictions, {}, {})
        file.finish()
    finally:
        file.abandon()


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "txt"])
def test_predictions_that_do_not_fit_leave_the_earlier_ones(suffix):
    path = Path(f"out/predictions.{suffix}")
    write_predictions(path, ["earlier"])
    before = contents("out")
    with pytest.raises(OSError, match="too large"), full_disk(2000):
        write_predictions(path, [f"row {number}" for number in range(5000)])
    assert contents("out") == before


class FillDisk(pl.Callback):
    """Has the log grow by rows and by a column, where there is room for a part of each."""

    def on_train_start(self, trainer, pl_module):
        logger, path = trainer.logger, Path("run/metrics.csv")
        for step in range(20):
            logger.log_metrics({"first": 0.5}, step)
        logger.save()
        for name in "first", "second":
            before = path.read_bytes()
            logger.log_metrics({name: 0.123456789}, 20)
            with pytest.raises(OSError, match=r"too large.*metrics\.csv"), full_disk(len(before) + 5):
                logger.save()
            assert path.read_bytes() == before
            logger.save()


def test_a_full_disk_leaves_whole_rows_in_the_log():
    ltb("train", *classification(), *QUICK, "trainer.max_steps=1", f"+callbacks.fill._target_={__name__}.FillDisk", RUN)
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert [row["first"] for row in rows[:22]] == [*["0.5"] * 20, "0.123456789", ""]
    assert (rows[21]["second"], float(rows[-1]["test/loss"])) == ("0.123456789", metrics_in("run")["test/loss"])
