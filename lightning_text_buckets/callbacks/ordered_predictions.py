"""Predictions in the order of the input file, however the rows were batched and sharded."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.callbacks.gathering import RowPart, ask_for_scores, check_scores, joined_rows, row_parts
from lightning_text_buckets.callbacks.overwriting import refuse_overwriting
from lightning_text_buckets.callbacks.prediction_files import check_suffix, write_predictions
from lightning_text_buckets.common.arguments import flag
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.lightning_state import Callback, TrainerRun, spawns_ranks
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
        if self.path is not None:
            check_suffix(self.path, scores=scores)
        self.predictions: list[Any] = []
        self.scores: dict[str, list[Any]] = {}
        self.extras: dict[Any, list[Any]] = {}
        self._parts: list[RowPart] = []

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _loader_of(trainer)
        if self.path is None and spawns_ranks(trainer):
            raise ValueError("Under ddp_spawn only a file comes back from the ranks, so give OrderedPredictions a path")
        self.predictions, self.scores, self.extras, self._parts = [], {}, {}, []
        if self._wants_scores:
            check_scores(_text_data(trainer))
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
        self._parts += row_parts(_loader_of(trainer).batch_at(batch_idx), outputs, _text_data(trainer))

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._ask_for_scores(pl_module, False)
        data, parts = _text_data(trainer), itertools.chain(*TrainerRun(trainer).gather(self._parts))
        dataset: Any = _loader_of(trainer).dataset
        count = data.count_input_rows("predict") if data and data.has_split("predict") else len(dataset)
        rows, self._parts = joined_rows(parts, count, data, scores=self._wants_scores), []
        self.predictions = [row.prediction for row in rows]
        self.scores, self.extras = _columns([row.scores for row in rows]), _columns([row.extras for row in rows])
        if self.path is not None and trainer.is_global_zero:
            separator = data.list_separator if data else ","
            write_predictions(self.path, self.predictions, self.extras, self.scores, separator)
        trainer.strategy.barrier()  # so that every rank can read the file

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._ask_for_scores(pl_module, False)

    def _ask_for_scores(self, model: Any, asked: bool) -> None:
        if self._wants_scores:
            ask_for_scores(model, asked)


def _columns(rows: list[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    return {name: [row.get(name) for row in rows] for name in next(filter(None, rows), ())}


def _text_data(trainer: pl.Trainer) -> TextDataModule | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, TextDataModule) else None


def _loader_of(trainer: pl.Trainer) -> TextLoader:
    loader = trainer.predict_dataloaders
    if not isinstance(loader, TextLoader):
        raise ValueError(f"OrderedPredictions needs one loader of a text DataModule, got a {type(loader).__name__}")
    return loader
