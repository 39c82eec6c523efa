"""What a command writes holds no secret, and a run goes on without it."""

import shutil
import stat
import sys
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from omegaconf import OmegaConf
from pytorch_lightning.loggers import CSVLogger

from lightning_text_buckets import ClassificationDataModule, CorpusFile
from lightning_text_buckets.cli.config.interpolations import escaped, unescaped
from lightning_text_buckets.cli.config.redaction import redact_config, redact_text
from lightning_text_buckets.corpus.sources.urls import redacted
from tests.cli.running import QUICK, checkpoint_in, classification, forked_jobs, ltb
from tests.corpus.serving import server  # noqa: F401
from tests.ranks import make_trainer
from tests.toys import Toy, labelled, write_csv

KEYED_MODEL = """
from lightning_text_buckets.models import TransformerClassifier

class Keyed(TransformerClassifier):
    def __init__(self, vocab_size, num_classes, key, index, client, **options):
        super().__init__(vocab_size, num_classes, **options)
        self.save_hyperparameters()
        assert "hunter" in key and "hunter" in index
"""


def files_with_a_secret():
    paths = [path for path in Path().rglob("*") if path.suffix not in (".py", ".pyc")]
    return [path for path in paths if "hunter" in path.name or (path.is_file() and b"hunter" in path.read_bytes())]


@pytest.fixture
def url(server):  # noqa: F811
    classification()
    server.files = {f"/{name}": Path(name).read_bytes() for name in ("train.csv", "test.csv")}
    return server.url.replace("//", "//me:hunter2@") + "/{}.csv?token=hunter3"


def test_a_run_keeps_no_secret_and_goes_on_from_the_copy_that_it_read(server, url, capfd):  # noqa: F811
    splits = f"data.train='{url.format('train')}'", f"data.test={{path: '{url.format('test')}'}}"
    ltb("train", "data=classification", *splits, *QUICK, "trainer.max_epochs=1", "hydra.run.dir=run")
    server.files["/train.csv"] = Path(write_csv("new.csv", labelled(70, seed=2))).read_bytes()
    assert ClassificationDataModule(url.format("train")).classes  # which downloads the new version
    server.requests.clear()
    resume = "train", "ckpt_path=run/last.ckpt", "trainer.max_epochs=2"
    ltb(*resume, "hydra.run.dir=resumed")
    ltb("test", "ckpt_path=resumed/last.ckpt")
    ltb(*resume, *splits)
    assert checkpoint_in("resumed")["global_step"] == 2 * checkpoint_in("run")["global_step"]
    assert (files_with_a_secret(), "hunter" in str(capfd.readouterr())) == ([], False)
    assert stat.S_IMODE(Path("ltb-cache").stat().st_mode) == 0o700

    shutil.rmtree("ltb-cache")
    with pytest.raises(SystemExit, match=r"train\.csv was saved without its password.*Give the whole URL again"):
        ltb(*resume)
    assert server.requests == []


def test_a_models_options_are_kept_without_their_secrets(url, monkeypatch):
    monkeypatch.setenv("KEY", "hunter4")
    Path("keyed.py").write_text(KEYED_MODEL)
    sys.modules.pop("keyed", None)
    model = "model._target_=keyed.Keyed", "+model.key=${oc.env:KEY}"
    model += ("+model.client={_target_: builtins.dict, _partial_: true, key: '${oc.env:KEY}'}",)
    best = "data.val=test.csv", "test_checkpoint=best", "+callbacks.best_checkpoint.save_weights_only=true"
    ltb("train", *classification(), *QUICK, *model, *best, f"+model.index='{url.format('a')}'", "hydra.run.dir=run")
    assert files_with_a_secret() == []
    assert checkpoint_in("run")["hyper_parameters"]["key"] == "${oc.env:KEY}"
    assert OmegaConf.load("run/config.yaml").model.key == "hunter4"
    with pytest.raises(SystemExit, match=r"model\.index was saved as .* Give the whole URL again"):
        ltb("test", "ckpt_path=run/last.ckpt", *model)


def test_a_path_from_the_environment_stays_out_of_the_cache_and_of_errors(server, url, monkeypatch):  # noqa: F811
    server.files["/hunter5/a.csv"] = server.files["/train.csv"]
    monkeypatch.setenv("FOLDER", f"{server.url}/hunter5")
    ltb("report", "data=classification", "data.train=${oc.env:FOLDER}/a.csv")
    assert files_with_a_secret() == []
    with pytest.raises(SystemExit, match=r"error: \$\{oc.env:FOLDER\}/b.csv cannot be read"):
        ltb("report", "data=classification", "data.train=${oc.env:FOLDER}/b.csv")


@forked_jobs
def test_a_sweep_writes_and_prints_no_secret_and_hands_on_escaped_text(server, url, capfd):  # noqa: F811
    write_csv("${test}.csv", labelled(20))
    jobs = f"data.train='{url.format('train')}'", r"data.test='\${test}.csv'", r"data.text={template:'\${text}'}"
    folders = "hydra.sweep.dir=sweep", "hydra.sweep.subdir=${hydra.job.override_dirname}"
    excluded = "hydra.job.config.override_dirname.exclude_keys=[data,data.test,data.text]"
    ltb("report", "-m", "data=classification", *jobs, *folders, excluded)
    assert len(list(Path("sweep").rglob("report.png"))) == 1
    assert server.requests[0][0].endswith("hunter3")
    assert (files_with_a_secret(), "hunter" in str(capfd.readouterr())) == ([], False)


@pytest.mark.parametrize("mistake", ["data.train={}é", "data.trian='{}'", "ckpt_path='{}'", "model.width='{}'"])
def test_an_error_shows_no_secret(url, mistake, capfd):
    with pytest.raises(SystemExit) as stop:
        ltb("train", *classification(), *QUICK, mistake.format(url.format("train")))
    assert "hunter" not in f"{stop.value} {capfd.readouterr()}"


def test_the_traceback_of_a_bug_shows_no_secret(url, monkeypatch, capfd):
    monkeypatch.setattr("lightning_text_buckets.cli.commands.report.run", lambda config: 1 / 0)
    with pytest.raises(SystemExit):
        ltb("report", f"data.test='{url.format('test')}'")
    printed = capfd.readouterr().err
    assert ("ZeroDivisionError" in printed, "hunter" in printed) == (True, False)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_resume_in_python_keeps_its_bytes_and_hyperparameters_keep_no_secret(server, url, recorded):  # noqa: F811
    class Data(ClassificationDataModule):
        def __init__(self, train):
            super().__init__(train)
            self.save_hyperparameters()

        def state_dict(self):
            return super().state_dict() | ({} if recorded else {"downloads": None})

    trainer = make_trainer(max_epochs=1, logger=CSVLogger("."))
    trainer.fit(Toy(), Data(CorpusFile(url.format("train"))))
    trainer.save_checkpoint("a.ckpt")
    assert files_with_a_secret() == []
    server.files["/train.csv"] = Path(write_csv("new.csv", labelled(700, seed=2))).read_bytes()
    resumed = make_trainer(max_epochs=2)
    resumed.fit(Toy(), Data(url.format("train")), ckpt_path="a.ckpt")
    assert resumed.global_step == 2 * trainer.global_step


def test_an_interpolation_is_no_secret():
    for text in "https://me:${oc.env:A}@b/c.csv?d=${oc.env:E}", "${base_url}/a?.csv", r"\${a}?b=c":
        assert redact_config(text) == text
    for text in "${base_url}/a?b=hunter2", "https://me:hunter2@a/${b}", "${oc.env:A,'https://me:hunter2@b/c'}":
        assert "hunter" not in redact_config(text) + redact_text(f"a='{text}'".replace("''", "'"))
    base = "https://me:hunter2@mirror"
    assert f"{redact_config(base)}/a.csv" == redacted(f"{base}/a.csv")


def test_escaped_text_stays_text_in_the_config_the_checkpoint_and_a_resume():
    classification()
    write_csv("${train}.csv", labelled(60))
    texts = r"data.train='\${train}.csv'", r"data.text={template: 'costs \${text}'}"
    ltb("train", "data=classification", *texts, *QUICK, "trainer.max_epochs=1", "hydra.run.dir=run")
    data = OmegaConf.load("run/config.yaml").data
    assert (data.train, data.text.template) == ("${train}.csv", "costs ${text}")
    Path("elsewhere").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("elsewhere")
        ltb("train", "ckpt_path=../run/last.ckpt", "trainer.max_epochs=2", "hydra.run.dir=resumed")
    assert checkpoint_in("elsewhere/resumed")["global_step"] == 2 * checkpoint_in("run")["global_step"]


@given(st.lists(st.sampled_from(["\\", "${", "$", "{", "}", "a", ":", "'"])).map("".join))
def test_any_text_comes_back_from_a_config(text):
    assert OmegaConf.create({"a": escaped(text)}).a == unescaped(escaped(text)) == text


def test_the_default_cache_is_made_private_and_a_shared_one_is_left(monkeypatch):
    monkeypatch.delenv("LTB_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda _: "default")
    for name in "default", "shared":
        Path(name).mkdir()
        Path(name).chmod(0o775)
    for folder in None, "shared", "new/cache":
        assert ClassificationDataModule(labelled(9), cache_dir=folder).classes
    modes = [stat.S_IMODE(Path(name).stat().st_mode) for name in ("default", "shared", "new/cache")]
    assert modes == [0o700, 0o775, 0o700]
