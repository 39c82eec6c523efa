"""Predictions in the order of the input file, however the rows were batched and sharded."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.callbacks.overwriting import refuse_overwriting
from lightning_text_buckets.callbacks.prediction_files import write_predictions
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.lightning_state import Callback, TrainerRun
from lightning_text_buckets.loading.loader import TextLoader
from lightning_text_buckets.plain import plain


class OrderedPredictions(Callback):
    """Gathers what ``predict_step`` returns from all ranks: one prediction for each input row, in file order.

    ``predict_step`` returns a tensor, array or list with an item for each row, or a dict of those. Class
    numbers become names, multi-label truth values lists of names, and token ids text. Floats, strings and
    the values of a dict stay as they are.

    Args:
        path: A file for rank 0 to write: JSON Lines if it ends in ``.jsonl``, a table if in ``.csv`` or ``.tsv``,
            or else one plain line a row. A file of the DataModule, or the checkpoint, is refused.

    Attributes:
        predictions: After ``predict``, on every rank, the prediction of each row. It is None for a row that
            was left out, as by ``limit_predict_batches``.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else Path(path)
        self.predictions: list[Any] = []
        self._by_row: dict[int, Any] = {}

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _loader_of(trainer)
        self.predictions, self._by_row = [], {}
        if self.path is not None:
            if self.path.is_dir():
                raise IsADirectoryError(f"predictions are written to a file, and {self.path} is a folder")
            refuse_overwriting(self.path, getattr(trainer, "datamodule", None), trainer.ckpt_path)
            self.path.parent.mkdir(parents=True, exist_ok=True)

    def on_predict_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        original = _loader_of(trainer).batch_at(batch_idx)
        if original.num_rows:
            data = getattr(trainer, "datamodule", None)
            values = _rows_of(outputs, original.num_rows, len(original.row_mask))
            if isinstance(data, TextDataModule):
                values = list(map(data.read_prediction, values))
            self._by_row.update(zip(original.indices.tolist(), values, strict=True))

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        ranks = TrainerRun(trainer).gather(self._by_row)
        found = {row: value for rank in ranks for row, value in rank.items()}
        dataset: Any = _loader_of(trainer).dataset
        self.predictions = [found.get(row) for row in range(max(len(dataset), max(found, default=0) + 1))]
        self._by_row = {}
        if self.path is not None and trainer.is_global_zero:
            write_predictions(self.path, self.predictions)
        trainer.strategy.barrier()  # so that every rank can read the file


def _loader_of(trainer: pl.Trainer) -> TextLoader:
    loader = trainer.predict_dataloaders
    if not isinstance(loader, TextLoader):
        raise ValueError(f"OrderedPredictions needs one loader of a text DataModule, got a {type(loader).__name__}")
    return loader


def _rows_of(outputs: Any, real: int, with_filler: int) -> list[Any]:
    """The real rows of a step's outputs, in plain values."""
    if isinstance(outputs, Mapping):
        columns = [_rows_of(column, real, with_filler) for column in outputs.values()]
        return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    rows = plain(outputs)
    if isinstance(outputs, tuple) or not isinstance(rows, list) or len(rows) not in (real, with_filler):
        raise ValueError(
            f"OrderedPredictions needs predict_step to return a tensor or list with an item for each of the batch's "
            f"{real} rows, or a dict of those, got {outputs!r:.80}"
        )
    return rows[:real]
