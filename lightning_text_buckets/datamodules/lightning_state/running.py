"""Knows which Trainer is at work. Lightning tells that to a DataModule, but not to a loader that it is given alone."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.datamodules.lightning_state.edits import intercept_class

# A callback may run a second Trainer inside the first, and each thread may run its own.
_started: ContextVar[tuple[weakref.ref[pl.Trainer], ...]] = ContextVar("started", default=())
_saving: ContextVar[pl.Trainer | None] = ContextVar("saving", default=None)


def requested_checkpoint(trainer: pl.Trainer) -> Any:
    """The ``ckpt_path`` of the run. A strategy that shards tells it only after the optimizers are made."""
    return vars(trainer).get("_ltb_ckpt_path")


def running_trainer() -> pl.Trainer | None:
    """The innermost Trainer of this thread that is running or saving, if any."""
    return _saving.get() or next(reversed(_running()), None)


@contextmanager
def saving(trainer: pl.Trainer) -> Iterator[None]:
    """A Trainer also asks its loaders for their states when its run is over."""
    token = _saving.set(trainer)
    try:
        yield
    finally:
        _saving.reset(token)


def _running() -> list[pl.Trainer]:
    trainers = (reference() for reference in _started.get())
    return [trainer for trainer in trainers if trainer is not None and trainer.state.status == "running"]


def _note(trainer: pl.Trainer) -> None:
    others = [each for each in _running() if each is not trainer]
    _started.set(tuple(map(weakref.ref, [*others, trainer])))


def _run(run: Callable[..., Any], trainer: pl.Trainer, *args: Any, **kwargs: Any) -> Any:
    _note(trainer)
    vars(trainer)["_ltb_ckpt_path"] = kwargs.get("ckpt_path")
    return run(trainer, *args, **kwargs)


def _prepare_loader(prepare: Callable[..., Any], connector: Any, *args: Any, **kwargs: Any) -> Any:
    """For a program that first imports this package in a hook, when its run has begun."""
    _note(connector.trainer)
    return prepare(connector, *args, **kwargs)


intercept_class("trainer.trainer.Trainer._run", _run)
intercept_class("trainer.connectors.data_connector._DataConnector._prepare_dataloader", _prepare_loader)
