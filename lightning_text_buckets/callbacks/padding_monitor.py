"""Logs what batching costs, as training goes."""

import time
from typing import Any

import numpy as np
import pytorch_lightning as pl

from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.datamodules.lightning_state import Callback, TrainerRun
from lightning_text_buckets.loading.batch import count_tokens
from lightning_text_buckets.loading.loader import TextLoader


class PaddingMonitor(Callback):
    """Logs five figures every ``log_every_n_steps`` and at the end of each epoch. It counts on the CPU.

    Each covers all ranks and all fields, over the steps since the last were logged:

    - ``batching/tokens_per_second``: real tokens, over the time spent training.
    - ``batching/padding_share``: padding and filler, as a share of the tokens computed on.
    - ``batching/step_efficiency``: real tokens, as a share of those computed on or waited for. A step lasts as long
      as its largest batch.
    - ``batching/data_wait_share``: the share of the time spent waiting for the loader, on the worst rank.
    - ``batching/distinct_shapes``: the shapes of batch that the worst rank has met since ``fit`` began.
    """

    def __init__(self) -> None:
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()
        self._steps: list[tuple[int, int, float, float]] = []  # real tokens, padded tokens, seconds, seconds waited
        self._loader: TextLoader | None = None
        self._waited_before = self._waited = 0.0
        self._clock: float | None = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not isinstance(loader := trainer.train_dataloader, TextLoader):
            raise ValueError(f"PaddingMonitor needs the training loader of a text DataModule, got {loader!r}")
        self._steps, self._shapes, self._clock = [], set(), None

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        loader: Any = trainer.train_dataloader
        if loader is not self._loader:
            self._loader, self._waited_before = loader, 0.0
        self._waited, self._waited_before = loader.seconds_waited - self._waited_before, loader.seconds_waited
        if self._clock is None:
            self._clock = time.perf_counter() - self._waited

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not trainer.loggers or self._loader is None or self._clock is None:
            return
        began, self._clock = self._clock, time.perf_counter()
        original = self._loader.batch_at(batch_idx)
        self._steps.append((*count_tokens(original), self._clock - began, self._waited))
        self._shapes.add(tuple(getattr(value, "shape", ()) for value in original.values()))
        if lightning_state.logs_this_batch(trainer):
            self._log(trainer, lightning_state.logger_step(trainer))

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._clock = None

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._clock = None
        if self._steps:
            self._log(trainer, lightning_state.logger_step(trainer) - 1)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._loader = None

    def _log(self, trainer: pl.Trainer, step: int) -> None:
        # Under NCCL this waits for the device, as Lightning does anyway before each step of a distributed run.
        ranks, shapes = zip(*TrainerRun(trainer).gather((self._steps, len(self._shapes))), strict=True)
        self._steps = []
        real, padded, seconds, waited = np.moveaxis(np.array(ranks), 2, 0)  # each [ranks, steps]
        elapsed = seconds.sum(axis=1).max()
        metrics = {
            "tokens_per_second": real.sum() / elapsed,
            "padding_share": 1 - real.sum() / padded.sum(),
            "step_efficiency": real.sum() / (len(ranks) * padded.max(axis=0).sum()),
            "data_wait_share": waited.sum(axis=1).max() / elapsed,
            "distinct_shapes": max(shapes),
        }
        # Not through `self.log`, which puts each number on the device and reads it back.
        for logger in trainer.loggers:
            logger.log_metrics({f"batching/{name}": float(value) for name, value in metrics.items()}, step)
