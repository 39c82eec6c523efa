"""The commands take a GPU unasked, and what they leave works without one."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from lightning_text_buckets import Predictor
from tests.cli.running import checkpoint_in, ltb, ltb_process, metrics_in
from tests.models.pretrained import save_tiny
from tests.toys import labelled, pairs, prompted, write_csv

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

JOBS = {
    "classification": (labelled, "data=classification"),
    "seq2seq": (pairs, "data=seq2seq", "model.max_new_tokens=5"),
    "compiled": (labelled, "data=classification", "compile=true"),
    "pretrained": (
        prompted,
        "data=causal_lm",
        "model=huggingface",
        "model.name=./tiny-llama",
        "model.max_new_tokens=5",
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_run_on_a_gpu_is_tested_and_predicts_alike_on_a_cpu(job):
    make_rows, *options = JOBS[job]
    save_tiny("llama", causal=True)
    write_csv("train.csv", make_rows(200))
    write_csv("test.csv", rows := make_rows(20, seed=1))
    ltb("train", *options, "data.train=train.csv", "data.test=test.csv", "trainer.max_epochs=2", "hydra.run.dir=run")
    assert all(weights.is_cuda for weights in checkpoint_in("run")["state_dict"].values())

    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        ltb_process("test", "ckpt_path=run/last.ckpt", "hydra.run.dir=scored").check_returncode()
    assert metrics_in("scored")["test/loss"] == pytest.approx(metrics_in("run")["test/loss"], rel=1e-4)

    ltb("predict", "ckpt_path=run/last.ckpt", "data.predict=test.csv", "output=found.jsonl")
    found = [json.loads(line)["prediction"] for line in Path("found.jsonl").read_text().splitlines()]
    for device in None, "cpu":
        assert Predictor.from_checkpoint("run/last.ckpt", device=device).predict(rows) == found
