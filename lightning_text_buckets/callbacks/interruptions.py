"""Lets a signal end a run that is in the middle of trial steps, once those are undone."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NoReturn

import pytorch_lightning as pl
import torch

from lightning_text_buckets.datamodules import lightning_state


class SignalHandler(pl.Callback):
    """A callback that handles signals in Lightning's place. A trial asks it for them, and leaves it to end the run.

    Attributes:
        received: The signal that this rank has had, or 0.
    """

    received = 0

    def stop(self, trainer: pl.Trainer, number: int) -> NoReturn:
        """End the run. All ranks call this together."""
        raise NotImplementedError


def received_on_any_rank(trainer: pl.Trainer, number: int) -> int:
    """The signal that some rank has had, or 0. All ranks call this together, each with its own."""
    if trainer.world_size == 1:
        return number
    return int(trainer.strategy.reduce(torch.tensor(number, device=trainer.strategy.root_device), reduce_op="max"))


class _Interrupted(BaseException):
    """Carries the number of a signal out of a trial."""


@dataclass
class Signals:
    """The signals that come during a trial."""

    trainer: pl.Trainer
    handler: SignalHandler

    def raise_if_received(self) -> None:
        if number := received_on_any_rank(self.trainer, self.handler.received):
            raise _Interrupted(number)


@contextmanager
def stopping_cleanly(trainer: pl.Trainer) -> Iterator[Signals]:
    """End the run once the block has been left, where ``raise_if_received`` has found a signal."""
    own = next((each for each in trainer.callbacks if isinstance(each, SignalHandler)), None)  # type: ignore[attr-defined]
    handler = own or _Deferred(trainer)
    try:
        yield Signals(trainer, handler)
    except _Interrupted as interruption:
        handler.stop(trainer, *interruption.args)
    finally:
        if isinstance(handler, _Deferred):
            handler.uninstall()


class _Deferred(SignalHandler):
    """Stands in for Lightning's handlers, which would save the trial's weights, or broadcast within a step."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.received = signal.SIGTERM if trainer.received_sigterm else 0
        self._is_stopping = False
        cluster: Any = lightning_state.cluster_environment(trainer)
        numbers = [signal.SIGTERM, *([cluster.requeue_signal] if getattr(cluster, "auto_requeue", False) else [])]
        may_handle = threading.current_thread() is threading.main_thread()
        self._replaced = {each: signal.signal(each, self._receive) for each in numbers if each and may_handle}

    def _receive(self, number: int, _frame: Any) -> None:
        self.received = self.received or number

    def uninstall(self) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)
        if self.received and not self._is_stopping:  # it came after the last step
            signal.raise_signal(self.received)

    def stop(self, trainer: pl.Trainer, number: int) -> NoReturn:
        self._is_stopping, connector = True, trainer._signal_connector
        handler: Any = self._replaced.get(number)
        if number == signal.SIGTERM:
            connector.received_sigterm = True
            handler = connector._original_handlers.get(number, handler)  # the program's own, without Lightning's
        if callable(handler):
            handler(number, None)
        trainer.strategy.barrier()  # a launcher kills all ranks once one has failed
        if lightning_state.loaded_checkpoint(trainer):
            # An exception would have OnExceptionCheckpoint save a run whose optimizers have yet to get their state.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number != signal.SIGTERM:
            sys.exit(128 + number)
        is_unified = not isinstance(trainer, pl.Trainer)
        package = "lightning.pytorch" if is_unified else "pytorch_lightning"
        raise import_module(f"{package}.utilities.exceptions").SIGTERMException
