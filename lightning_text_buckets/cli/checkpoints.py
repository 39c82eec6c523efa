"""The callbacks by which a run can be resumed."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint

from lightning_text_buckets.arguments import whole_number
from lightning_text_buckets.callbacks.rates import Rates
from lightning_text_buckets.cli.saved_config import CHECKPOINT_KEY


class LastCheckpoint(Checkpoint):
    """Keeps ``last.ckpt`` in the run folder: saved after each epoch, and every so many optimizer steps.

    The file is replaced in one move, so a run that is killed while saving leaves the one before.
    """

    def __init__(self, every_n_steps: int | None = 1000) -> None:
        if every_n_steps is not None:
            whole_number("every_n_steps", every_n_steps, 1)
        self.every_n_steps = every_n_steps
        self._last_step = 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._last_step = trainer.global_step

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self.every_n_steps and trainer.global_step >= self._last_step + self.every_n_steps:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: pl.Trainer) -> None:
        self._last_step = trainer.global_step
        unfinished = Path(trainer.strategy.broadcast(trainer.default_root_dir), "last.ckpt.part")
        trainer.save_checkpoint(unfinished, weights_only=False)
        if trainer.is_global_zero:
            unfinished.replace(unfinished.with_suffix(""))


class KeepConfig(pl.Callback):
    """Puts the config in every checkpoint, and lets a new ``model.lr`` win over the optimizer's saved state."""

    def __init__(self, description: dict[str, Any]) -> None:
        self._description = description
        self._new_rate: float | None = None

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[CHECKPOINT_KEY] = self._description

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        saved = checkpoint.get(CHECKPOINT_KEY, self._description)
        before, now = (each["config"]["model"].get("lr") for each in (saved, self._description))
        self._new_rate = now if now != before and isinstance(now, int | float) else None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._new_rate is not None:
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            Rates(trainer.optimizers[0], schedulers).rescale(self._new_rate)
