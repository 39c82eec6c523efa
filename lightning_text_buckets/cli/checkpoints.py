"""Saves the checkpoints by which a run can be resumed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from lightning_text_buckets.arguments import whole_number
from lightning_text_buckets.callbacks.rates import Rates
from lightning_text_buckets.cli.saved_config import CHECKPOINT_KEY, read_checkpoint
from lightning_text_buckets.cli.sharded import joined_weights


class CheckpointFiles(TorchCheckpointIO):
    """Names the file and the remedy when saving fails, and loads the weights of a sharded checkpoint too."""

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if Path(path).is_dir():
            return read_checkpoint(str(path)) | {"state_dict": joined_weights(path)}
        return super().load_checkpoint(path, *args, **kwargs)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with _saving(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            system, name = fsspec.url_to_fs(str(path))
            if not system.exists(name):  # Lightning passes over a PermissionError in silence
                raise PermissionError("Permission denied")


@contextmanager
def _saving(path: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot save the checkpoint {str(path).removesuffix('.part')}: {error.strerror or error}. Its folder and "
            f"{tempfile.gettempdir()} must be writable and have room; hydra.run.dir= and TMPDIR choose others."
        ) from error


class LastCheckpoint(Checkpoint):
    """Keeps ``last.ckpt`` in the run folder: saved after each epoch, and every so many optimizer steps.

    It is saved under another name first, so a run that is killed while saving leaves the one before.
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
            self.save(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.save(trainer)

    def save(self, trainer: pl.Trainer) -> Path:
        """Every rank must call this."""
        self._last_step = trainer.global_step
        unfinished = Path(trainer.default_root_dir, "last.ckpt.part")
        if trainer.is_global_zero:
            _remove(unfinished)  # a killed run may have left the shards of more ranks
        unfinished = trainer.strategy.broadcast(unfinished)
        last = unfinished.with_suffix("")
        try:
            trainer.save_checkpoint(unfinished, weights_only=False)
            if trainer.is_global_zero:
                with _saving(last):
                    _replace(last, unfinished)
        except OSError:
            _remove(unfinished)
            raise
        return last


def last_checkpoint_in(folder: Path) -> Path | None:
    """What ``LastCheckpoint`` has left there."""
    return next(filter(Path.exists, (folder / "last.ckpt", folder / "last.ckpt.old")), None)


def _replace(last: Path, new: Path) -> None:
    """A file replaces a file in one move. A sharded checkpoint is a folder, which takes two."""
    old = last.with_name("last.ckpt.old")
    if last.exists() and (new.is_dir() or last.is_dir()):
        _remove(old)
        last.rename(old)
    new.replace(last)
    _remove(old)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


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
