"""Ends a run that is told to stop with a checkpoint, and with a status that says it is unfinished."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import pytorch_lightning as pl
from torch.multiprocessing.spawn import ProcessExitedException

from lightning_text_buckets.callbacks.interruptions import SignalHandler, received_on_any_rank
from lightning_text_buckets.cli.checkpoints import LastCheckpoint
from lightning_text_buckets.cli.cluster.launchers import slurm_job, under_torchrun
from lightning_text_buckets.cli.namespaces import Callback, SLURMEnvironment
from lightning_text_buckets.datamodules import lightning_state


class StopOnSignal(SignalHandler, Callback):
    """After SIGTERM on any rank, all ranks finish their batch, save ``last.ckpt`` and exit with status 143.

    SLURM's requeue signal does the same, and requeues the job. Outside training there is nothing to save, so a
    process exits at once.
    """

    def __init__(self) -> None:
        self._training = False

    @contextmanager
    def handling(self, trainer: pl.Trainer) -> Iterator[None]:
        """Handle the signals in the command's own process, which under ``ddp_spawn`` is none of the ranks."""
        before = self._install(trainer)
        try:
            yield
        except ProcessExitedException as error:
            if error.exit_code != 128 + signal.SIGTERM:
                raise
            sys.exit(error.exit_code)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._install(trainer)
        self._training = stage == "fit"

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._stop_if_told(trainer)

    def on_validation_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self._training and not trainer.sanity_checking:
            self._stop_if_told(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop_if_told(trainer)
        self._training = False

    def _install(self, trainer: pl.Trainer) -> dict[int, Any]:
        handler = partial(self._receive, trainer)
        numbers = filter(None, (signal.SIGTERM, _requeue_signal(trainer)))
        return {number: signal.signal(number, handler) for number in numbers}

    def _receive(self, trainer: pl.Trainer, number: int, _frame: Any) -> None:
        if self._training:  # the signal may have come in the middle of a step, and to this rank alone
            self.received = self.received or number
            return
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)
        if lightning_state.waits_for_spawned_ranks(trainer):
            return  # they will end, and this process with them
        _requeue_if_told(trainer, number)
        sys.exit(128 + number)

    def _stop_if_told(self, trainer: pl.Trainer) -> None:
        if number := received_on_any_rank(trainer, self.received):
            self.stop(trainer, number)

    def stop(self, trainer: pl.Trainer, number: int) -> NoReturn:
        savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, LastCheckpoint)]
        step, outcome = trainer.global_step, "Checkpoints are off"
        if half_restored := lightning_state.loaded_checkpoint(trainer):  # the optimizers have yet to get their state
            step, outcome = half_restored["global_step"], f"Go on with ckpt_path={trainer.ckpt_path}"
        elif savers:
            path = savers[0].save(trainer)
            outcome = f"Go on with ckpt_path={path} hydra.run.dir={path.parent}"
        if trainer.is_global_zero:
            print(f"\n{signal.Signals(number).name} stopped the run at step {step}. {outcome}", file=sys.stderr)
        for logger in trainer.loggers:
            logger.save()
        _requeue_if_told(trainer, number)
        trainer.strategy.barrier()  # a launcher kills all ranks once one has failed
        sys.exit(128 + number)


def _requeue_signal(trainer: pl.Trainer) -> int | None:
    cluster = lightning_state.cluster_environment(trainer)
    if isinstance(cluster, SLURMEnvironment):
        return cluster.requeue_signal if cluster.auto_requeue else None
    return signal.SIGUSR1 if slurm_job() and not under_torchrun() else None  # a job that has no srun


def _requeue_if_told(trainer: pl.Trainer, number: int) -> None:
    if number == _requeue_signal(trainer) and trainer.is_global_zero and (job := slurm_job()):
        subprocess.call(["scontrol", "requeue", job])
