"""Predictions in the order of the input file, however the rows were batched and sharded."""

import itertools
import os
from collections.abc import Sized
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import pytorch_lightning as pl

from lightning_text_buckets.callbacks.gathering import (
    PredictedRow,
    RowPart,
    ask_for_scores,
    check_scores,
    joined_rows,
    row_parts,
)
from lightning_text_buckets.callbacks.overwriting import refuse_overwriting
from lightning_text_buckets.callbacks.partial_output import take_over
from lightning_text_buckets.callbacks.prediction_files import PredictionFile, check_suffix
from lightning_text_buckets.callbacks.prediction_job import job_digest
from lightning_text_buckets.common.arguments import flag
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.lightning_state import Callback, TrainerRun, spawns_ranks
from lightning_text_buckets.loading.chunked import ChunkedFeed
from lightning_text_buckets.loading.loader import TextLoader

_ROWS_AT_A_TIME = 1024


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
        keep: False only writes the file, in bounded memory, and leaves the attributes empty. An interrupted run
            then goes on where it stopped, if the model, the input and the options are the same.

    Attributes:
        predictions: After ``predict``, on every rank, the prediction of each row. It is None for a row that
            was left out, as by ``limit_predict_batches``.
        scores: With ``scores``, for each class the probability that each row has it.
        extras: For each column of the DataModule's ``extras``, each row's value.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, scores: bool = False, keep: bool = True) -> None:
        self.path = None if path is None else Path(path)
        self._wants_scores, self._keeps = flag("scores", scores), flag("keep", keep)
        if self.path is not None:
            check_suffix(self.path, scores=scores)
        elif not keep:
            raise ValueError("With keep=False the predictions are only written, so give OrderedPredictions a path")
        self._file: PredictionFile | None = None
        self._reset()

    def job_options(self) -> Any:
        """Plain values that must be the same for an interrupted file to be taken up. A subclass may add to them."""
        return {"scores": self._wants_scores}

    def earlier_paths(self) -> list[Path]:
        """Other names under which an interrupted run of this job may have written. A subclass may know some."""
        return []

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        feed = _loader_of(trainer).sampler
        if self.path is None and spawns_ranks(trainer):
            raise ValueError("Under ddp_spawn only a file comes back from the ranks, so give OrderedPredictions a path")
        self._reset()
        if self._wants_scores:
            check_scores(_text_data(trainer))
        self._ask_for_scores(pl_module, True)
        if self.path is not None:
            self._open_file(trainer, self.path)
        if self._rows_done and isinstance(feed, ChunkedFeed):
            feed.skip_rows(self._rows_done)
            trainer.num_predict_batches[0] = len(feed)

    def on_predict_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loader = _loader_of(trainer)
        self._parts += row_parts(loader.batch_at(batch_idx), outputs, _text_data(trainer))
        if isinstance(feed := loader.sampler, ChunkedFeed) and (count := feed.rows_complete_at(batch_idx)):
            self._gather_up_to(count, trainer, commit=True)

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._ask_for_scores(pl_module, False)
        data, dataset = _text_data(trainer), cast(Sized, _loader_of(trainer).dataset)
        count = data.count_input_rows("predict") if data and data.has_split("predict") else len(dataset)
        self._gather_up_to(count, trainer, commit=False)
        with _writing_together(trainer):  # so that every rank can read the file
            if self._file is not None:
                self._file.finish()
        self._file = None

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._ask_for_scores(pl_module, False)
        if self._file is not None:
            self._file.abandon()
        self._file = None

    def _reset(self) -> None:
        self.predictions: list[Any] = []
        self.scores: dict[str, list[Any]] = {}
        self.extras: dict[Any, list[Any]] = {}
        self._parts: list[RowPart] = []
        self._rows_done = 0
        self._column_names: PredictedRow | None = None

    def _open_file(self, trainer: pl.Trainer, path: Path) -> None:
        if path.is_dir():
            raise IsADirectoryError(f"predictions are written to a file, and {path} is a folder")
        refuse_overwriting(path, getattr(trainer, "datamodule", None), trainer.ckpt_path)
        data, feed = _text_data(trainer), _loader_of(trainer).sampler
        job = None
        if not self._keeps and data and feed is getattr(data.predict_dataloader(), "sampler", None):
            is_limited = trainer.num_predict_batches != [len(feed)]
            job = None if is_limited else job_digest(trainer, data, self.job_options())
        with _writing_together(trainer):
            if trainer.is_global_zero:
                path.parent.mkdir(parents=True, exist_ok=True)
                if job is not None:
                    take_over(path, job, self.earlier_paths())
                self._file = PredictionFile(path, data.list_separator if data else ",", job)
        self._rows_done = trainer.strategy.broadcast(self._file.rows if self._file else 0)

    def _gather_up_to(self, count: int, trainer: pl.Trainer, *, commit: bool) -> None:
        """Take from all ranks the parts of the rows before ``count``, and keep or write those rows."""
        parts, self._parts = list(itertools.chain(*TrainerRun(trainer).gather(self._parts))), []
        with _writing_together(trainer):
            if self._keeps or self._file is not None:
                self._take(parts, range(self._rows_done, count), _text_data(trainer))
            if self._file is not None and commit:
                self._file.commit()
        self._rows_done = max(self._rows_done, count)

    def _take(self, parts: list[RowPart], numbers: range, data: TextDataModule | None) -> None:
        rows = joined_rows(parts, numbers, data, scores=self._wants_scores)
        while some := list(itertools.islice(rows, _ROWS_AT_A_TIME)):
            if self._column_names is None:  # the first rows may have been left out, so any that has a part names them
                own = [part for part in parts if part.row == parts[0].row]
                self._column_names = next(joined_rows(own, range(own[0].row, 0), data, scores=self._wants_scores))
            predictions = [row.prediction for row in some]
            scores = {name: [row.scores.get(name) for row in some] for name in self._column_names.scores}
            extras = {name: [row.extras.get(name) for row in some] for name in self._column_names.extras}
            if self._file is not None:
                self._file.append(predictions, extras, scores)
            if self._keeps:
                self.predictions += predictions
                for kept, columns in (self.scores, scores), (self.extras, extras):
                    for name, values in columns.items():
                        kept.setdefault(name, []).extend(values)

    def _ask_for_scores(self, model: Any, asked: bool) -> None:
        if self._wants_scores:
            ask_for_scores(model, asked)


def _writing_together(trainer: pl.Trainer) -> AbstractContextManager[None]:
    return TrainerRun(trainer).failing_together("write the predictions")


def _text_data(trainer: pl.Trainer) -> TextDataModule | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, TextDataModule) else None


def _loader_of(trainer: pl.Trainer) -> TextLoader:
    loader = trainer.predict_dataloaders
    if not isinstance(loader, TextLoader):
        raise ValueError(f"OrderedPredictions needs one loader of a text DataModule, got a {type(loader).__name__}")
    return loader
