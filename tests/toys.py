"""Small corpora and a small model that records what it is given."""

import csv
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch.nn import functional as F


def sentences(count, seed=0, longest=20):
    rng = np.random.default_rng(seed)
    return [" ".join(f"w{word}" for word in rng.integers(40, size=rng.integers(1, longest))) for _ in range(count)]


def labelled(count, seed=0, longest=20):
    texts = sentences(count, seed, longest)
    return [{"text": text, "label": "abc"[row % 3]} for row, text in enumerate(texts)]


def pairs(count, seed=0, longest=20):
    sides = sentences(count, seed, longest), sentences(count, seed + 1000, longest)
    return [{"source": source, "target": target} for source, target in zip(*sides, strict=True)]


def prompted(count, seed=0, prompts=3):
    """Each prompt begins with one of a few texts of 20 words."""
    starts = [" ".join(text.split()[:20]) for text in sentences(prompts, seed + 1000, 10_000)]
    texts = enumerate(sentences(count, seed, longest=8))
    return [{"prompt": f"{starts[row % prompts]} {text}", "completion": f" w{row % 5}"} for row, text in texts]


def tagged(count, seed=0, longest=20):
    """A word's tag follows from the word."""
    tags = ["O", "B-X", "I-X", "O", "B-Y", "I-Y"]
    texts = sentences(count, seed, longest)
    return [{"words": text, "tags": " ".join(tags[int(word[1:]) % 6] for word in text.split())} for text in texts]


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def rows_in(batches):
    """The sorted row numbers in some batches, given as `Batch` or as lists."""
    return sorted(row for batch in batches for row in (batch if isinstance(batch, list) else batch.indices.tolist()))


class ToySteps:
    """A bag of words that predicts a class, or each target token. It has no dropout."""

    def __init__(self, vocab_size=64, outputs=64, schedule=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embedding = torch.nn.Embedding(vocab_size, 8)
            self.head = torch.nn.Linear(8, outputs)
        self.schedule = schedule
        self.seen = []  # (epoch, batch_idx, rows)
        self.validated = []  # (global_step, rows)
        self.batches = []

    def loss(self, batch):
        mask = batch["attention_mask"].unsqueeze(-1)
        state = (self.embedding(batch["input_ids"]) * mask).sum(1) / mask.sum(1)
        if "decoder_input_ids" in batch:
            state = state.unsqueeze(1) + self.embedding(batch["decoder_input_ids"])
        return F.cross_entropy(self.head(state).flatten(0, -2), batch["labels"].flatten())

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, batch.indices.tolist()))
        self.batches.append(batch)
        return self.loss(batch) * batch.loss_scale

    def on_validation_epoch_start(self):
        self.validated.append((self.global_step, []))

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated[-1][1].extend(batch.indices.tolist())

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches.append(batch)

    def predict_step(self, batch, batch_idx):
        return batch.indices.tolist()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        if not self.schedule:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (abs(steps) + 100))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.parameters()]).tolist()


class Toy(ToySteps, pl.LightningModule):
    pass
