"""`batching=auto` packs for an encoder-decoder that passes the check, and otherwise pads."""

import os
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from lightning_text_buckets.models import TransformerSeq2Seq
from tests.cli.cluster import in_job, same_weights, steps_taken
from tests.cli.running import QUICK, TRUSTED, checkpoint_in, ltb
from tests.models.pretrained import save_tiny
from tests.ranks import on_ranks
from tests.toys import pairs, write_csv

DATA = "data=seq2seq", "data.train=pairs.csv", "model.text_metrics=[]", "hydra.run.dir=run"
STEP = "trainer.max_steps=1", "trainer=cpu", "callbacks.lr_finder.enabled=false", "export=false"
WATCH = "+callbacks.watch._target_=tests.cli.cluster.Watch"


class OwnModel(TransformerSeq2Seq):
    pass


def unchanged(batch):
    return batch


@pytest.fixture(autouse=True)
def _corpus():
    write_csv("pairs.csv", pairs(60))


def policy_in(folder):
    """The policy that planned the batches, which both saved configs must name too."""
    checkpoint = checkpoint_in(folder)
    name = checkpoint["Seq2SeqDataModule"]["progress"]["loader"]["legs"][-1]["policy"]["name"]
    for config in checkpoint["ltb_config"]["config"], OmegaConf.load(Path(folder, "config.yaml")):
        assert config["batching"]["_target_"] == f"lightning_text_buckets.{name}"
    return name


@pytest.mark.parametrize(("family", "policy"), [("t5", "Packed"), ("bart", "MaxTokens")])
def test_a_pretrained_model_is_packed_only_if_it_keeps_rows_apart(family, policy):
    ltb("train", *DATA, *STEP, "model=huggingface", f"model.name={save_tiny(family)}")
    assert policy_in("run") == policy


@pytest.mark.parametrize(
    "choice",
    [
        "batching=max_tokens",
        "batching.max_rows=4",
        f"model._target_={__name__}.OwnModel.from_data",
        f"data.transform={{_target_: {__name__}.unchanged, _partial_: true}}",
    ],
)
def test_what_the_user_chose_stays_padded(choice):
    ltb("train", *DATA, *STEP, "model.width=8", choice)
    assert policy_in("run") == "MaxTokens"


def test_a_stream_is_packed(capsys):
    ltb("train", *DATA, *STEP, "model.width=8", "data.streaming=true", f"data.tokenizer={save_tiny('t5')}")
    assert "packed" in capsys.readouterr().out


def _train_in(folder):
    os.chdir(folder)
    ltb("train", *DATA, *QUICK, "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_steps=3")


@pytest.mark.ranks
def test_two_ranks_both_pack():
    """Ranks that differ in their policy would stop."""
    on_ranks(2, _train_in, Path.cwd())
    assert policy_in("run") == "Packed"


def test_a_packed_run_resumes_and_is_requeued_to_the_same_weights():
    ltb("train", *DATA, *QUICK, "hydra.run.dir=whole")
    assert in_job("train", *DATA, *QUICK, WATCH, SEND="SIGTERM train 1 0")
    assert policy_in("run") == "Packed"
    ltb("train", "ckpt_path=run/last.ckpt", TRUSTED, "hydra.run.dir=resumed")
    assert in_job("train", *DATA, *QUICK, WATCH, requeues=1) == 0
    assert same_weights("whole", "resumed")
    assert same_weights("whole", "run")


def test_a_job_that_began_padded_is_requeued_padded(monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("lightning_text_buckets.cli.commands.train.settle_batching", lambda *_: False)
        assert in_job("train", *DATA, *QUICK, WATCH, SEND="SIGTERM train 1 0")
    saved = len(steps_taken())
    assert in_job("train", *DATA, *QUICK, WATCH, requeues=1, SEND=f"SIGTERM train {saved} 0")
    assert steps_taken() == [saved]
    assert policy_in("run") == "MaxTokens"
