"""A user's training script, for the launchers that start their own processes."""

import json
import os
import sys
from pathlib import Path

import pytorch_lightning as pl

from lightning_text_buckets import ClassificationDataModule, MaxTokens
from tests.ranks import QUIET
from tests.toys import Toy


class Reporting(Toy):
    def on_train_end(self):
        report = {"rows": [rows for _, _, rows in self.seen], "weights": self.weights()}
        Path(f"rank-{self.global_rank}.json").write_text(json.dumps(report))


def main(strategy, cache_dir):
    data = ClassificationDataModule("train.csv", batching=MaxTokens(64), cache_dir=os.path.expandvars(cache_dir))
    data.setup("fit")
    layout = {"devices": 2} if strategy == "ddp_spawn" else {"devices": 1, "num_nodes": 2}
    trainer = pl.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, **layout, **QUIET)
    trainer.fit(Reporting(data.vocab_size), data)


if __name__ == "__main__":
    main(*sys.argv[1:])
