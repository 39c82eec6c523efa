"""Runs the commands in this process, which spares each test the seconds that torch takes to import."""

import json
import os
import subprocess
import sys
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import omegaconf
import torch
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra

from tests.toys import labelled, write_csv

SMALL = ["model.width=8", "model.layers=1", "trainer.max_epochs=2", "batching.max_tokens=128", "trainer=cpu"]
QUICK = [*SMALL, "trainer.enable_progress_bar=false", "callbacks.lr_finder.enabled=false"]
TRUSTED = "trust_checkpoint=true"  # for a checkpoint that names a class of the tests


# Hydra takes half of a small run: it composes the config twice, once only for its mode, and parses each text anew.
_parse = cache(omegaconf.base.parse)


def ltb(command, *arguments):
    main = import_module(f"lightning_text_buckets.cli.{command}").main
    argv = [f"ltb-{command}", *arguments]
    with (
        patch.dict(os.environ),
        patch.multiple(sys, argv=argv, path=sys.path[:]),
        patch.object(Hydra, "get_mode", lambda *_, **__: None),
        patch.object(omegaconf.base, "parse", _parse),
        warnings.catch_warnings(),
    ):
        try:
            main()
        finally:
            torch.backends.cuda.enable_cudnn_sdp(True)


def ltb_process(command, *arguments):
    """Run a command in a process of its own, as a user does."""
    line = [sys.executable, "-m", f"lightning_text_buckets.cli.{command}", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=600)


class ForkedJob:
    """Stands in for the Popen of a sweep's job."""

    def __init__(self, line, env):
        self.pid = os.fork()
        if not self.pid:
            status = 1
            try:
                os.environ.update(env)
                GlobalHydra.instance().clear()
                ltb(line[2].rpartition(".")[2], *line[3:])
                status = 0
            except SystemExit as stop:
                status = stop.code if isinstance(stop.code, int) else 1
            finally:
                os._exit(status)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


forked_jobs = patch("lightning_text_buckets.cli.launch.subprocess", SimpleNamespace(Popen=ForkedJob))


def classification():
    """Write a small corpus, and return the overrides that choose it."""
    write_csv("train.csv", labelled(60))
    write_csv("test.csv", labelled(20, seed=1))
    return ["data=classification", "data.train=train.csv", "data.test=test.csv"]


def checkpoint_in(folder):
    return torch.load(Path(folder, "last.ckpt"), weights_only=True)


def metrics_in(folder):
    return json.loads(Path(folder, "metrics.json").read_text())
