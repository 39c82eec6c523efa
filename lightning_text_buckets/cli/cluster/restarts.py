"""Lets a command that SLURM or torchrun has started again go on where it stopped."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.cli.checkpoints import last_checkpoint_in
from lightning_text_buckets.cli.cluster.launchers import ATTEMPT_KEY, JobAttempt, lacks_srun, launched_rank
from lightning_text_buckets.cli.cluster.rendezvous import leave_torchruns_store
from lightning_text_buckets.cli.config.overrides import was_typed
from lightning_text_buckets.cli.config.saved_config import read_checkpoint
from lightning_text_buckets.cli.namespaces import Callback, ParallelStrategy, lightning_class
from lightning_text_buckets.common.states import check_version
from lightning_text_buckets.datamodules import lightning_state

VERSION = 1


class Restarts(Callback):
    """Notes in each checkpoint which attempt saved it, so that no other run in that folder is taken for this one."""

    def __init__(self, attempt: JobAttempt | None) -> None:
        self._attempt = attempt
        self._stopped_early = False
        self._is_extended = any(map(was_typed, ("trainer.max_epochs", "trainer.max_steps", "callbacks.early_stopping")))

    def find_checkpoint(self, trainer: pl.Trainer) -> str | None:
        """The checkpoint that this run saved before it was restarted. Rank 0 alone knows the run's folder."""
        if self._attempt is None:
            return None
        found = None if launched_rank() else self._look_in_folder(trainer, self._attempt)
        if isinstance(trainer.strategy, ParallelStrategy) and not lightning_state.spawns_ranks(trainer):
            _connect_ranks(trainer)
            found = trainer.strategy.broadcast(found)
        if found is None:
            return None
        path, self._stopped_early = found
        if not Path(path).exists():
            raise FileNotFoundError(f"This machine lacks {path}. To restart, all machines must share the run folder.")
        return path

    def _look_in_folder(self, trainer: pl.Trainer, attempt: JobAttempt) -> tuple[str, bool] | None:
        path = last_checkpoint_in(Path(trainer.default_root_dir))
        if path is None or (saved := read_checkpoint(str(path)).get(ATTEMPT_KEY)) is None:
            return None
        check_version(saved, VERSION, "checkpoint's record of its job")
        return (str(path), saved["stopped_early"]) if attempt.continues(saved) else None

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._attempt is not None:
            checkpoint[ATTEMPT_KEY] = {
                "version": VERSION,
                **asdict(self._attempt),
                "stopped_early": trainer.should_stop,
            }

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Lightning would train on after an early stop, which only a new limit or stopper asks for."""
        is_exhausted = any(each.wait_count >= max(each.patience, 1) for each in trainer.early_stopping_callbacks)
        trainer.should_stop |= self._stopped_early or (is_exhausted and not self._is_extended)


def _connect_ranks(trainer: pl.Trainer) -> None:
    """Do what ``fit`` would do first, and will then find done."""
    if lacks_srun():
        raise ValueError(
            "This job has several tasks, and would wait for ever for the others. Use `srun ltb-train ...`."
        )
    leave_torchruns_store()
    strategy = trainer.strategy
    strategy.connect(lightning_class("LightningModule", trainer)())
    if strategy.launcher is None:
        strategy.setup_environment()
    else:
        strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
