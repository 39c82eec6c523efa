"""The parts of a training step, for code that follows steps or takes its own."""

import gc
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.datamodules.lightning_state.edits import write


def batch_pulled_by_step(trainer: pl.Trainer) -> Any:
    """What a ``training_step(dataloader_iter)`` has last taken from its loader. For any other step, None."""
    return getattr(trainer.fit_loop._data_fetcher, "_batch", None)


def step_arguments(trainer: pl.Trainer, batch: Any, batch_idx: int) -> tuple[Any, ...]:
    """What ``training_step`` is called with: it may leave out ``batch_idx``."""
    return tuple(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_idx).values())


def move_batch(trainer: pl.Trainer, batch: Any) -> Any:
    """Take a batch from a loader to the device, through the casts and hooks that the training loop uses."""
    batch = trainer.precision_plugin.convert_input(batch)
    return trainer.strategy.batch_to_device(trainer.lightning_module._on_before_batch_transfer(batch))


@contextmanager
def hidden_from_run(trainer: pl.Trainer, loggers: list[Any], *, unwrapped: bool) -> Iterator[None]:
    """Take steps with no callbacks and other loggers. An ``unwrapped`` model shares no gradients between ranks."""
    before = {name: getattr(trainer, name) for name in ("callbacks", "loggers", "should_stop")}
    model = trainer.strategy.model
    try:
        write(trainer, callbacks=[], loggers=loggers, should_stop=False)
        write(trainer.strategy, model=trainer.lightning_module if unwrapped else model)
        yield
    finally:
        write(trainer, **before)
        write(trainer.strategy, model=model)


def gradient_scaler(trainer: pl.Trainer) -> Any:
    """The scaler of float16 training, or None."""
    return getattr(trainer.precision_plugin, "scaler", None)


def renew_optimizers(trainer: pl.Trainer) -> None:
    trainer.strategy.setup_optimizers(trainer)
    trainer.strategy.setup_precision_plugin()


def communication_states(trainer: pl.Trainer) -> list[Any]:
    """What DDP's communication hook, and the averaging that goes with one, carry from step to step."""
    states = [state for _, state in getattr(trainer.strategy.model, "_comm_hooks", ())]
    return [*states, getattr(trainer.strategy, "_model_averager", None)]


def renew_ddp(trainer: pl.Trainer) -> None:
    """Wrap the model in a new ``DistributedDataParallel``.

    One that has run has laid out its buckets anew, which changes the order in which three or more ranks' gradients
    are added. It also remembers which parameters were used.
    """
    strategy: Any = trainer.strategy
    hooks = strategy.model._comm_hooks
    strategy.model._remove_autograd_hooks()
    write(strategy, model=trainer.lightning_module, _pl_static_graph_delay_done=False)
    gc.collect()  # the old buckets are as large as the model
    strategy.configure_ddp()
    for hook, state in () if strategy.model._comm_hooks else hooks:  # one that the user, not the strategy, registered
        strategy.model.register_comm_hook(state, hook)
