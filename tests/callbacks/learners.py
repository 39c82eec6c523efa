"""A model with every kind of state that a trial could leave a trace in, and a task that it can learn."""

import json
import os
import random
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.nn import functional as F

from lightning_text_buckets import ClassificationDataModule, MaxTokens
from lightning_text_buckets.callbacks import curve_files
from tests.ranks import backend, make_trainer
from tests.toys import sentences


def learnable(count=120, seed=0):
    texts = sentences(count, seed, longest=7)
    return [{"text": f"c{row % 3} {text} d{row % 3}", "label": "abc"[row % 3]} for row, text in enumerate(texts)]


def make_data(budget=96, **options):
    return ClassificationDataModule(**{"train": learnable(), "batching": MaxTokens(budget), **options})


class LearnerSteps:
    def __init__(self, rate=0.004, scaled=True, noisy=True):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embedding = torch.nn.Embedding.from_pretrained(torch.randn(64, 8) / 20, freeze=False)
            self.head = torch.nn.Linear(8, 3)
        self.norm = torch.nn.BatchNorm1d(8) if noisy else torch.nn.Identity()
        self.dropout = torch.nn.Dropout(0.2 if noisy else 0)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.register_buffer("steps", torch.zeros(()), persistent=False)
        self.rate, self.scaled = rate, scaled
        self.draws = []

    def forward(self, ids):
        real = (ids > 0)[..., None]
        states = self.norm(self.embedding(ids).transpose(1, 2)).transpose(1, 2)
        return self.head(self.dropout((states * real).sum(1) / real.sum(1)))

    def on_train_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        ids, labels = batch if isinstance(batch, list | tuple) else (batch["input_ids"], batch["labels"])
        logits = self(ids)
        loss = F.cross_entropy(logits, labels)
        self.accuracy.update(logits.detach().nan_to_num(), labels)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True, batch_size=len(ids))
        syncs = backend() == "gloo"  # otherwise Lightning averages whole numbers, which only NCCL can
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(ids), sync_dist=syncs)
        self.steps += 1
        self.losses.append(loss.item())
        self.draws.append((ids.sum().item(), random.random(), np.random.rand(), self.steps.item()))  # noqa: NPY002
        return loss * getattr(batch, "loss_scale", 1) if self.scaled else loss

    def configure_optimizers(self):
        groups = [{"params": self.embedding.parameters(), "lr": self.rate / 10}]
        groups.append({"params": [*self.head.parameters(), *self.norm.parameters()]})
        optimizer = torch.optim.AdamW(groups, lr=self.rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.schedule(optimizer), "interval": "step"}}

    def schedule(self, optimizer):
        steps = abs(self.trainer.estimated_stepping_batches)
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 3, steps / (steps + step)))


class Learner(LearnerSteps, pl.LightningModule):
    pass


class Recorder(pl.loggers.Logger):
    name, version, log_dir = "recorder", 0, "."

    def __init__(self):
        super().__init__()
        self.lines = []

    def log_metrics(self, metrics, step=None):
        self.lines.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        pass


def train(model, data, *callbacks, ckpt_path=None, plot=False, **options):
    """Everything that a run leaves behind, in plain values."""
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    logger = Recorder()
    options = {"max_epochs": 2, "logger": logger, "log_every_n_steps": 1, **options}
    trainer = make_trainer(callbacks=list(callbacks), **options)
    with nullcontext() if plot else mock.patch.object(curve_files, "_plot"):  # it takes longer than the training
        trainer.fit(model, data, ckpt_path=ckpt_path)
    return {
        "weights": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "draws": getattr(model, "draws", None),
        "logged": logger.lines,
        "steps": trainer.global_step,
    }


def saved_curve(folder="."):
    return json.loads((Path(folder) / "lr_finder.json").read_text())
