"""Tells a feed of its Trainer: the ranks, the device and the place to start."""

import math
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.datamodules.lightning_state.edits import unsupported, write
from lightning_text_buckets.datamodules.lightning_state.loaders import forget_loaders, train_loaders
from lightning_text_buckets.datamodules.lightning_state.progress import (
    Progress,
    load_progress,
    loaded_checkpoint,
    resume_from_loaders,
    settle_restart,
    write_progress,
)
from lightning_text_buckets.datamodules.lightning_state.running import requested_checkpoint
from lightning_text_buckets.loading.feed import Position, Run
from lightning_text_buckets.loading.loader import TextLoader


class TrainerRun(Run):
    """A run under a Trainer."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        # A stream is first read before Lightning has restored its counters, so the position cannot come from them.
        self._resumed: Progress | None = None
        self._checkpoint: dict[str, Any] = {}  # the one that is resumed, until its first batch
        self._counters_checked = self._epoch_started = False

    @property
    def rank(self) -> int:
        return (self.trainer.distributed_sampler_kwargs or {}).get("rank", 0)

    @property
    def world_size(self) -> int:
        ranks = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        if ranks > self.processes:  # Lightning lets this pass, and the rows of the missing ranks would be lost
            raise ValueError(
                f"The Trainer is set for {ranks} ranks, but {self.processes} were started. "
                "Under SLURM, ask for one task for each device with --ntasks-per-node, and start them with srun."
            )
        return ranks

    @property
    def processes(self) -> int:
        return self.trainer.world_size

    @property
    def pins(self) -> bool:
        return self.trainer.strategy.root_device.type == "cuda"

    def start(self) -> Position:
        # `current_epoch` counts completed epochs, and lags this one after some resumes.
        trainer: Any = self.trainer
        position = Position(trainer.fit_loop.epoch_progress.current.processed, 0)
        if self._resumed is not None and position.epoch <= self._resumed.position.epoch:
            position = self._resumed.position
        return position._replace(epoch=0) if trainer.overfit_batches else position

    def resume(self, progress: Progress) -> None:
        """Make the Trainer go on from ``progress``, by the checkpoint that it is loading or else by its own loop."""
        self._resumed, loop = progress, self.trainer.fit_loop
        if checkpoint := loaded_checkpoint(self.trainer):
            write_progress(self.trainer, progress, checkpoint["loops"]["fit_loop"], checkpoint["global_step"])
            if self._checkpoint:
                write(loop, run=self._run_from_first_checkpoint)
            self._checkpoint = self._checkpoint or checkpoint
        else:
            load_progress(self.trainer, progress)
        # Batches may have been fetched before the checkpoint was read, as by `estimated_stepping_batches` under FSDP.
        if (fetcher := loop._data_fetcher) is not None:
            iter(fetcher)

    def _run_from_first_checkpoint(self) -> None:
        """Lightning's own finder loads a second checkpoint, and so drops the first before its optimizers are read."""
        loop, connector = self.trainer.fit_loop, self.trainer._checkpoint_connector
        del loop.run
        write(connector, _loaded_checkpoint=self._checkpoint)
        connector.restore_training_state()
        write(connector, _loaded_checkpoint={})
        loop.run()

    def on_iter(self, loader: Any) -> None:
        """Resume from the loaders' own states, where no DataModule has taken its progress from the checkpoint."""
        loop = self.trainer.fit_loop
        is_setting_up = loop._data_fetcher is not None and loop._data_fetcher.iterator is None
        if not is_setting_up or self._resumed is not None or not loader.sampler.training:
            return
        feeds = [each.sampler for each in train_loaders(self.trainer) if isinstance(each, TextLoader)]
        if not feeds or loader.sampler is not feeds[0]:
            return
        is_unread = requested_checkpoint(self.trainer) and not loop.is_resuming  # a strategy that shards reads it late
        if is_unread or loaded_checkpoint(self.trainer):
            # Lightning restores loaders only as it sets them up, and `estimated_stepping_batches` does that before
            # the loop is restored. No hook lies between that and the loop's decision whether any epoch is left.
            write(loop, run=self._run_with_restored_loaders)
        elif loop.is_resuming:
            try:
                self._resumed = resume_from_loaders(self.trainer, feeds)
            except Exception:
                write(loop, _data_fetcher=None)  # half made, it would fail in teardown and hide this error
                raise

    def _run_with_restored_loaders(self) -> None:
        loop = self.trainer.fit_loop
        del loop.run
        if loop.is_resuming and self._resumed is None:
            forget_loaders(self.trainer)
        loop.run()

    def on_epoch_start(self) -> None:
        self._epoch_started = True
        if self._resumed is not None:
            settle_restart(self.trainer.fit_loop)

    def on_next_batch(self) -> None:
        """At the first batch after a resume, check that Lightning has taken the counters that it was given."""
        if self._resumed is None or self._counters_checked or not self._epoch_started:
            return
        if loaded_checkpoint(self.trainer):  # a callback, such as Lightning's own finder, trains before the restore
            return
        self._counters_checked, self._checkpoint = True, {}
        loop: Any = self.trainer.fit_loop
        (epoch, step), batches = self._resumed.position, loop.epoch_loop.batch_progress
        found = Position(loop.epoch_progress.current.processed, batches.current.processed)
        may_be_over = self._resumed.is_last_batch or not step < self.trainer.num_training_batches < math.inf
        is_next = found == (epoch, step) or (may_be_over and found.epoch == epoch + 1)
        if not is_next or batches.total.processed != self._resumed.batches:
            raise unsupported(f"resumes at {found} after {batches.total.processed} batches, not at {self._resumed}")
