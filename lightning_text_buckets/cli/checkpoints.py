"""Saves the checkpoints by which a run can be resumed."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.strategies import Strategy

from lightning_text_buckets.cli.config.saved_config import CHECKPOINT_KEY, read_checkpoint
from lightning_text_buckets.cli.namespaces import (
    Callback,
    CheckpointCallback,
    FSDPStrategy,
    ModelParallelStrategy,
)
from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.common.checkpoint_files import joined_weights
from lightning_text_buckets.common.locks import delete


class CheckpointFiles(TorchCheckpointIO):
    """Saves a checkpoint whole or not at all, and loads the weights of a sharded checkpoint too."""

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if Path(path).is_dir():
            return read_checkpoint(str(path)) | {"state_dict": joined_weights(path)}
        return super().load_checkpoint(path, *args, **kwargs)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        # Lightning would copy the file from TMPDIR over the old one, and torch hides the cause of a failed write.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with _saving(path), atomic_write(path) as new:
            new.write_bytes(content.getbuffer())


@contextmanager
def _saving(path: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot save the checkpoint {path}: {error.strerror or error}. Its folder must be writable and have "
            "room; hydra.run.dir= chooses another."
        ) from error


def save_shards_whole(trainer: pl.Trainer) -> None:
    """Make a sharded strategy, which bypasses ``CheckpointFiles``, save under another name first."""
    if isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy):
        strategy: Any = trainer.strategy
        strategy.save_checkpoint = partial(_save_and_rename, strategy, strategy.save_checkpoint)


def _save_and_rename(
    strategy: Strategy, save: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any
) -> None:
    if "://" in str(filepath):
        save(checkpoint, filepath, **options)
        return
    unfinished = Path(f"{filepath}.part")
    if strategy.is_global_zero:
        delete(unfinished)  # a killed run may have left the shards of more ranks
    strategy.barrier()
    try:
        with _saving(filepath):
            save(checkpoint, unfinished, **options)
            strategy.barrier()
            if strategy.is_global_zero:
                _replace(Path(filepath), unfinished)
    except OSError:
        delete(unfinished)
        raise


class LastCheckpoint(CheckpointCallback):
    """Keeps ``last.ckpt`` in the run folder: saved after each epoch, and every so many optimizer steps."""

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
        last = trainer.strategy.broadcast(Path(trainer.default_root_dir, "last.ckpt"))
        trainer.save_checkpoint(last, weights_only=False)
        return last


def last_checkpoint_in(folder: Path) -> Path | None:
    """What ``LastCheckpoint`` has left there."""
    return next(filter(Path.exists, (folder / "last.ckpt", folder / "last.ckpt.old")), None)


def check_root_dir(trainer: pl.Trainer, resumed: str | None) -> None:
    """``trainer.default_root_dir`` may lead out of the run folder, and so to the checkpoint of another run."""
    root = Path(trainer.default_root_dir).resolve()
    is_own = resumed is not None and root in Path(str(resumed)).resolve().parents[:2]
    if not is_own and (last := last_checkpoint_in(root)):
        raise FileExistsError(f"{last} is of another run, and would be replaced. Resume it, or choose another folder.")


def _replace(target: Path, new: Path) -> None:
    """A file replaces a file in one move. A sharded checkpoint is a folder, which takes two."""
    old = Path(f"{target}.old")
    if target.exists() and (new.is_dir() or target.is_dir()):
        delete(old)
        target.rename(old)
    new.replace(target)
    delete(old)


class KeepConfig(Callback):
    """Puts the config in every checkpoint."""

    def __init__(self, description: dict[str, Any]) -> None:
        self._description = description

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[CHECKPOINT_KEY] = self._description
