"""The loaders that a Trainer's loops hold."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.datamodules.lightning_state.edits import write


def train_loaders(trainer: pl.Trainer) -> list[Any]:
    """The training loaders in a flat list, however they were nested."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def load_train_loader(trainer: pl.Trainer) -> Any:
    """The training loader, also where the loop has yet to ask for it."""
    trainer.fit_loop.setup_data()
    return trainer.train_dataloader


def combine_like_train_loaders(trainer: pl.Trainer, copies: list[Iterable[Any]]) -> Iterator[Any]:
    """One epoch of batches from a copy of each training loader, nested and limited as those are."""
    combined: Any = copy.copy(trainer.fit_loop._combined_loader)
    write(combined, flattened=copies, _iterator=None)
    return (batch for batch, _, _ in combined)


def first_val_loader(trainer: pl.Trainer) -> Any:
    """The first validation loader, also where the loop has yet to ask for it; or None."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is not None:
        loaders = loop._combined_loader.flattened
    else:
        loaders = loop._data_source.dataloader() if loop._data_source.is_defined() else []
    return next(iter(loaders), None) if isinstance(loaders, list) else loaders


def forget_loaders(trainer: pl.Trainer) -> None:
    """Make the loops ask for their loaders again, and count their batches anew."""
    fit_loop = trainer.fit_loop
    if fit_loop._data_fetcher is not None:
        fit_loop._data_fetcher.teardown()
    write(fit_loop, _combined_loader=None, _data_fetcher=None)
    write(fit_loop.epoch_loop.val_loop, _combined_loader=None)


def has_validation_step(trainer: pl.Trainer) -> bool:
    model = trainer.lightning_module
    return model is None or type(model).validation_step.__qualname__ != "LightningModule.validation_step"


def forgo_validation(trainer: pl.Trainer) -> None:
    """Make ``fit`` look to the model for a validation loader, as if the DataModule had no such hook."""
    write(trainer.fit_loop.epoch_loop.val_loop._data_source, instance=trainer.lightning_module)
