"""Runs the commands in this process, which spares each test the seconds that torch takes to import."""

import json
import os
import subprocess
import sys
import warnings
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch

from tests.toys import labelled, write_csv

SMALL = ["model.width=8", "model.layers=1", "trainer.max_epochs=2", "batching.max_tokens=128", "trainer=cpu"]
QUICK = [*SMALL, "trainer.enable_progress_bar=false", "callbacks.lr_finder.enabled=false"]
TRUSTED = "trust_checkpoint=true"  # for a checkpoint that names a class of the tests


def ltb(command, *arguments):
    main = import_module(f"lightning_text_buckets.cli.{command}").main
    argv = [f"ltb-{command}", *arguments]
    with patch.dict(os.environ), patch.multiple(sys, argv=argv, path=sys.path[:]), warnings.catch_warnings():
        try:
            main()
        finally:
            torch.backends.cuda.enable_cudnn_sdp(True)


def ltb_process(command, *arguments, launcher=()):
    """Run a command in a process of its own, for DDP."""
    line = [sys.executable, *launcher, "-m", f"lightning_text_buckets.cli.{command}", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=600)


def classification():
    """Write a small corpus, and return the overrides that choose it."""
    write_csv("train.csv", labelled(60))
    write_csv("test.csv", labelled(20, seed=1))
    return ["data=classification", "data.train=train.csv", "data.test=test.csv"]


def checkpoint_in(folder):
    return torch.load(Path(folder, "last.ckpt"), weights_only=True)


def metrics_in(folder):
    return json.loads(Path(folder, "metrics.json").read_text())
