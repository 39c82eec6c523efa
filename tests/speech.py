"""A small dataset of `[frames, 80]` tensors, and a model for it."""

import random

import numpy as np
import pytorch_lightning as pl
import torch
from torch.nn import functional as F

from lightning_text_buckets import DatasetDataModule, MaxTokens, PadCollate


class Clips:
    def __init__(self, count=60, augment=False):
        self.lengths = np.random.default_rng(0).integers(4, 40, count)
        self.augment = augment
        self.read = []

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, row):
        self.read.append(row)
        clip = {"frames": torch.full([self.lengths[row], 80], row % 3 - 1.0), "labels": row % 3, "name": f"clip {row}"}
        if self.augment:
            clip["draws"] = [random.random(), np.random.rand(), torch.rand([]).item()]  # noqa: NPY002
        return clip


def count_frames(clip):
    return len(clip["frames"])


def clip_data(train=None, **options):
    defaults = {"lengths": count_frames, "collate": PadCollate(), "batching": MaxTokens(100)}
    return DatasetDataModule(Clips() if train is None else train, **defaults | options)


class Listener(pl.LightningModule):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.head = torch.nn.Linear(80, 3)
        self.seen, self.draws, self.validated = [], [], []

    def forward(self, batch):
        return self.head(batch["frames"][:, 0])

    def training_step(self, batch, batch_idx):
        self.seen.append(batch.indices.tolist())
        self.draws.append(batch["draws"].tolist() if "draws" in batch else None)
        return batch.reduce(F.cross_entropy(self(batch), batch["labels"], reduction="none"))

    def validation_step(self, batch, batch_idx):
        self.validated += batch.indices.tolist()

    def predict_step(self, batch, batch_idx):
        return batch["name"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)
