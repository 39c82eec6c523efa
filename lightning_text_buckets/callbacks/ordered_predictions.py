"""Predictions in the order of the input file, however the rows were batched and sharded."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl

from lightning_text_buckets.callbacks.overwriting import refuse_overwriting
from lightning_text_buckets.callbacks.prediction_files import TABLE_SUFFIXES, write_predictions
from lightning_text_buckets.common.arguments import flag
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.lightning_cluster_state import spawns_ranks
from lightning_text_buckets.datamodules.lightning_state import Callback, TrainerRun
from lightning_text_buckets.loading.batch import exact_extras
from lightning_text_buckets.loading.loader import TextLoader


class OrderedPredictions(Callback):
    """Gathers what ``predict_step`` returns from all ranks: one prediction for each input row, in file order.

    ``predict_step`` returns a tensor, array or list with an item for each row, or a dict of those. Class
    numbers become names, multi-label truth values lists of names, and token ids text. Floats, strings and
    the values of a dict stay as they are.

    Args:
        path: A file for rank 0 to write: JSON Lines if it ends in ``.jsonl``, a table if in ``.csv``, ``.tsv`` or
            ``.parquet``, or else one plain line a row. A file of the DataModule, or the checkpoint, is refused.
        scores: Whether to keep each class's probability too. ``predict_step`` must then return those, as the
            reference models do when this is set.

    Attributes:
        predictions: After ``predict``, on every rank, the prediction of each row. It is None for a row that
            was left out, as by ``limit_predict_batches``.
        scores: With ``scores``, for each class the probability that each row has it.
        extras: For each column of the DataModule's ``extras``, each row's value.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, scores: bool = False) -> None:
        self.path = None if path is None else Path(path)
        self._wants_scores = flag("scores", scores)
        if scores and self.path is not None and self.path.suffix.lower() not in TABLE_SUFFIXES:
            raise ValueError(f"Scores are written to a file that ends in {', '.join(TABLE_SUFFIXES)}, got {path}")
        self.predictions: list[Any] = []
        self.scores: dict[str, list[Any]] = {}
        self.extras: dict[Any, list[Any]] = {}
        self._parts: list[_Part] = []

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _loader_of(trainer)
        if self.path is None and spawns_ranks(trainer):
            raise ValueError("Under ddp_spawn only a file comes back from the ranks, so give OrderedPredictions a path")
        self.predictions, self.scores, self.extras, self._parts = [], {}, {}, []
        if self._wants_scores and not getattr(_text_data(trainer), "classes", None):
            raise ValueError("scores are the probabilities of classes, so predict needs a DataModule that has classes")
        self._ask_for_scores(pl_module, True)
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
            values = _rows_of(outputs, original.num_rows, len(original.row_mask))
            if data := _text_data(trainer):
                values = data.prediction_parts(original, values)
            extras = exact_extras(original)
            for at, (row, value) in enumerate(zip(original.indices.tolist(), values, strict=True)):
                self._parts.append(_Part(row, value, {name: column[at] for name, column in extras.items()}))

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._ask_for_scores(pl_module, False)
        by_row, data = defaultdict[int, list[_Part]](list), _text_data(trainer)
        for part in itertools.chain(*TrainerRun(trainer).gather(self._parts)):
            by_row[part.row].append(part)
        dataset: Any = _loader_of(trainer).dataset
        is_split = data is not None and data.has_split("predict")
        count = max(data.count_input_rows("predict") if data and is_split else len(dataset), max(by_row, default=0) + 1)
        self.predictions, self._parts = [None] * count, []
        for row, parts in by_row.items():
            self.predictions[row], scores = self._read([part.value for part in parts], data)
            for columns, values in (self.scores, scores), (self.extras, parts[0].extras):
                for name, value in values.items():
                    if name not in columns:
                        columns[name] = [None] * count
                    columns[name][row] = value
        if self.path is not None and trainer.is_global_zero:
            separator = data.list_separator if data else ","
            write_predictions(self.path, self.predictions, self.extras, self.scores, separator)
        trainer.strategy.barrier()  # so that every rank can read the file

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._ask_for_scores(pl_module, False)

    def _ask_for_scores(self, model: Any, asked: bool) -> None:
        if self._wants_scores and hasattr(model, "predicts_scores"):
            model.predicts_scores = asked

    def _read(self, parts: list[Any], data: TextDataModule | None) -> tuple[Any, dict[str, Any]]:
        if data is None:
            return parts[0], {}
        value = data.join_prediction(parts)
        value, scores = data.read_scores(value) if self._wants_scores else (value, {})
        return data.read_prediction(value), scores


class _Part(NamedTuple):
    """What one row of a batch adds to the prediction of an input row."""

    row: int
    value: Any
    extras: dict[Any, Any]


def _text_data(trainer: pl.Trainer) -> TextDataModule | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, TextDataModule) else None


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
