"""The callbacks' touches of Lightning's semi-private state."""

import copy
import gc
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import pytorch_lightning as pl


def step_arguments(trainer: pl.Trainer, batch: Any, batch_idx: int) -> tuple[Any, ...]:
    """What ``training_step`` is called with: it may leave out ``batch_idx``."""
    return tuple(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_idx).values())


def move_batch(trainer: pl.Trainer, batch: Any) -> Any:
    """Take a batch from a loader to the device, through the casts and hooks that the training loop uses."""
    batch = trainer.precision_plugin.convert_input(batch)
    return trainer.strategy.batch_to_device(trainer.lightning_module._on_before_batch_transfer(batch))


def train_loaders(trainer: pl.Trainer) -> list[Any]:
    """The training loaders in a flat list, however they were nested."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def combine_like_train_loaders(trainer: pl.Trainer, stand_ins: list[Iterable[Any]]) -> Iterator[Any]:
    """One epoch of batches from a stand-in for each training loader, nested and limited as those are."""
    combined: Any = copy.copy(trainer.fit_loop._combined_loader)
    combined.flattened, combined._iterator = stand_ins, None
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
    fit_loop._combined_loader = fit_loop._data_fetcher = fit_loop.epoch_loop.val_loop._combined_loader = None


def renew_ddp(trainer: pl.Trainer) -> None:
    """Wrap the model in a new ``DistributedDataParallel``.

    One that has run has laid out its buckets anew, which changes the order in which three or more ranks' gradients
    are added. It also remembers which parameters were used.
    """
    strategy: Any = trainer.strategy
    strategy.model._remove_autograd_hooks()
    strategy.model = trainer.lightning_module
    strategy._pl_static_graph_delay_done = False
    gc.collect()  # the old buckets are as large as the model
    strategy.configure_ddp()


def logs_this_batch(trainer: pl.Trainer) -> bool:
    """Whether Lightning gives the loggers its step metrics after the batch that is under way."""
    return trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()


def logger_step(trainer: pl.Trainer) -> int:
    """The step under which Lightning logs the batch that is under way, or the next."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
