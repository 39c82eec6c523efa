"""SLURM's variables, and what the commands are given to be interrupted or sharded."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytorch_lightning as pl
import torch
from torch.distributed.fsdp import fully_shard

from lightning_text_buckets.models import TransformerClassifier
from tests.cli.running import checkpoint_in, ltb
from tests.toys import Toy


def in_job(command, *arguments, requeues=0, job=7, **variables):
    """Run a command as a task of a SLURM job, on as many ranks as `on_ranks` has started. Return its status."""
    tasks, task = os.environ.get("TEST_RANKS", 1), os.environ.get("RANK", 0)
    slurm = {"JOB_ID": job, "JOB_NAME": "fit", "NTASKS": tasks, "NTASKS_PER_NODE": tasks, "NODEID": 0, "STEP_ID": 0}
    slurm |= {"PROCID": task, "LOCALID": task, **({"RESTART_COUNT": requeues} if requeues else {})}
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK")}
    environment |= {f"SLURM_{name}": str(value) for name, value in slurm.items()} | variables
    environment = {name: value for name, value in environment.items() if value is not None}
    with patch.dict(os.environ, environment, clear=True):
        try:
            ltb(command, *arguments)
        except SystemExit as stop:
            return stop.code
    return 0


def same_weights(*folders):
    first, second = (checkpoint_in(folder)["state_dict"] for folder in folders)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def steps_taken():
    """The steps that `Watch` has noted since the last call."""
    steps = Path("steps").read_text().split() if Path("steps").exists() else []
    Path("steps").unlink(missing_ok=True)
    return list(map(int, steps))


def send(trainer, place):
    """With SEND="SIGTERM train 3 1", rank 1 gets SIGTERM in step 3 of training. With SEND_TO, that process does."""
    name, _, where = os.environ.get("SEND", "").partition(" ")
    if where == f"{place} {trainer.global_step} {trainer.global_rank}":
        os.kill(int(os.environ.get("SEND_TO", os.getpid())), signal.Signals[name])


class Watch(pl.Callback):
    """Notes each step, and sends the signal of the variable SEND."""

    def on_before_optimizer_step(self, trainer, *_):
        send(trainer, "train")
        if trainer.is_global_zero:
            with Path("steps").open("a") as file:
                print(trainer.global_step, file=file)

    def on_validation_batch_start(self, trainer, *_):
        send(trainer, "val")

    def on_test_batch_start(self, trainer, *_):
        send(trainer, "test")


WATCH = "+callbacks.watch._target_=tests.cli.cluster.Watch"


class Classifier(TransformerClassifier):
    """Sends the signal in the LR sweep, which callbacks do not see."""

    def training_step(self, batch, batch_idx):
        if not self.trainer.callbacks:
            send(self.trainer, "sweep")
        return super().training_step(batch, batch_idx)


class Sharded(Toy):
    def __init__(self, vocab_size, num_classes, parts):
        super().__init__(vocab_size, num_classes)
        self.parts = parts

    def configure_model(self):
        for part in map(self.get_submodule, self.parts if self.device_mesh else ()):
            if not hasattr(part, "reshard"):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0, momentum=0.5)  # Adam would hide a wrong clipping

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch), sync_dist=True, batch_size=1)

    def predict_step(self, batch, batch_idx):
        return self.head(self.embedding(batch["input_ids"][:, 0])).argmax(1)[: batch.num_rows]
