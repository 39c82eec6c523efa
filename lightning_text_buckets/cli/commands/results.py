"""What a run prints before it trains, and the metrics and the model that it leaves."""

import csv
import io
import itertools
import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.batching import Packed
from lightning_text_buckets.cli.namespaces import Callback, lightning_class
from lightning_text_buckets.common.atomic import append_whole, atomic_write
from lightning_text_buckets.datamodules.base import TextDataModule


class PrintSteps(Callback):
    """Prints how many optimizer steps the run will take, once the budget is settled."""

    def on_train_start(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        steps, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
        parts = [f"{steps:,} steps" if 0 <= steps < math.inf else "an unknown number of steps"]
        if batches < math.inf:
            parts.append(f"{math.ceil(batches / trainer.accumulate_grad_batches):,} in each epoch")
        if budget := getattr(trainer.datamodule.batching, "max_tokens", None):
            parts.append(f"with max_tokens={budget}")
        if isinstance(trainer.datamodule.batching, Packed):
            parts.append("packed")
        if trainer.global_step:
            parts.append(f"going on after step {trainer.global_step:,}")
        print(f"Training for {', '.join(parts)}.", flush=True)


class GuardResults(Callback):
    """Keeps ``metrics.csv`` whole, and sets a finished run's metrics and export aside once its weights train on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_done = False

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if type(logger) is lightning_class("loggers.CSVLogger", trainer) and "://" not in logger.log_dir:
                logger.experiment.save = partial(_save_whole_rows, logger.experiment)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if trainer.is_global_zero and not self._is_done:
            for name in "metrics.json", "model", "adapter":
                set_aside(self._folder / name)
        self._is_done = True


def _save_whole_rows(writer: Any) -> None:
    """Lightning's CSV writer would empty the file to add a column, and leave half a row on a full disk."""
    if not writer.metrics:
        return
    path, text = Path(writer.metrics_file_path), io.StringIO()
    columns = sorted(set(writer.metrics_keys).union(*writer.metrics))
    table = csv.DictWriter(text, columns)
    if columns == writer.metrics_keys and path.exists():
        table.writerows(writer.metrics)
        append_whole(path, text.getvalue().encode())
    else:
        table.writeheader()
        table.writerows(csv.DictReader(io.StringIO(path.read_bytes().decode() if path.exists() else "", newline="")))
        table.writerows(writer.metrics)
        with atomic_write(path) as new:
            new.write_bytes(text.getvalue().encode())
    writer.metrics, writer.metrics_keys = [], columns


def set_aside(path: Path) -> None:
    """Rename ``metrics.csv`` to ``metrics.1.csv``, or to the next number that is free."""
    if path.exists():
        names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))


def write_metrics(folder: Path, logged: Mapping[str, Any], data: Any) -> None:
    """Write ``metrics.json``, with any tokens that the data's limits have cost, and print the scores in it."""
    metrics = {name: float(value) for name, value in logged.items()}
    lost = data.tokens_lost() if isinstance(data, TextDataModule) else {}
    counts = {f"{split}/tokens_lost": count for split, count in lost.items()}
    with atomic_write(folder / "metrics.json") as file:
        file.write_text(json.dumps(metrics | counts, indent=2) + "\n", encoding="utf-8")
    print(f"\nThe run is in {folder}")
    for name, value in metrics.items():
        if name.startswith(("val", "test")):
            print(f"  {name:<{max(map(len, metrics))}}  {value:.4f}")
