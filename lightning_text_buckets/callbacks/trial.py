"""Training steps that leave no trace, for both finders."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers.logger import DummyLogger, Logger
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_text_buckets.callbacks.interruptions import Signals, stopping_cleanly
from lightning_text_buckets.callbacks.snapshot import Snapshot
from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.loading.generators import kept_generators
from lightning_text_buckets.loading.leaks import evaluating


def why_unsupported(trainer: pl.Trainer) -> str | None:
    """Why steps under this Trainer could not be run or undone, if they could not."""
    module = trainer.lightning_module
    wrapped_by_ddp = isinstance(trainer.model, DistributedDataParallel)
    is_parallel = trainer.world_size > 1 or module.device_mesh is not None
    if not wrapped_by_ddp and (trainer.model is not module or is_parallel):
        return f"it works on one device or under DDP, and the strategy is {type(trainer.strategy).__name__}"
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        return "the model has lazy parameters, which have no values yet to go back to"
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        return "training_step takes dataloader_iter, and not a batch"
    return None


class Trial:
    """Runs the model's own ``training_step``, with the Trainer's precision, clipping and optimizers.

    Attributes:
        stop_if_told: Ends the trial and the run if any rank has had a signal to stop. All ranks call it together.
    """

    def __init__(self, trainer: pl.Trainer, signals: Signals) -> None:
        self.stop_if_told = signals.raise_if_received
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._batch_idx = 0
        self._manual_loss: Tensor | None = None
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        scaler = lightning_state.gradient_scaler(trainer)
        communication = lightning_state.communication_states(trainer)
        self._snapshot = Snapshot(self._module, *trainer.optimizers, *schedulers, scaler, *communication)

    def undo(self) -> None:
        """Put the model and its optimizers back as they were before the trial."""
        self._snapshot.restore()
        self._module.zero_grad()

    def start(self, *, fit_started: bool = True) -> None:
        """Begin from the untouched model, as its first epoch would."""
        self.undo()
        self._batch_idx = 0
        module, manual_backward = self._module, self._module.manual_backward

        def note_loss(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            self._manual_loss = loss.detach()
            manual_backward(loss, *args, **kwargs)

        vars(module).update(log=lambda *_, **__: None, manual_backward=note_loss)
        # A training step may rely on what these set up.
        if not fit_started:
            module.on_fit_start()
        module.on_train_start()
        module.on_train_epoch_start()

    def step(self, batches: Sequence[Any]) -> list[Tensor | None]:
        """Take one optimizer step over some batches from a loader, and return the loss of each."""
        if not self._module.automatic_optimization:
            return [self._train_on(batch) for batch in batches]
        trainer, optimizer = self._trainer, self._trainer.optimizers[0]
        losses: list[Tensor | None] = []

        def closure() -> Tensor | None:
            for count, batch in enumerate(batches, 1):
                with getattr(trainer.model, "no_sync", nullcontext)() if count < len(batches) else nullcontext():
                    loss = self._train_on(batch)
                    if count == 1:
                        optimizer.zero_grad()  # after the forward pass, as Lightning does, to need as much memory
                    if loss is not None:
                        trainer.strategy.backward(loss / len(batches), optimizer)
                    losses.append(loss)
            return losses[-1]

        trainer.strategy.optimizer_step(optimizer, closure)
        return losses[: len(batches)]  # L-BFGS calls the closure several times

    def evaluate(self, batches: Sequence[Any]) -> list[Tensor | None]:
        """The loss that ``training_step`` gives each batch in evaluation mode. Nothing is trained."""
        trainer, losses = self._trainer, []
        with evaluating(self._module), torch.no_grad(), trainer.precision_plugin.val_step_context():
            for index, batch in enumerate(batches):
                arguments = lightning_state.step_arguments(trainer, lightning_state.move_batch(trainer, batch), index)
                losses.append(_loss_in(self._module.training_step(*arguments)))
        return losses

    def _train_on(self, batch: Any) -> Tensor | None:
        trainer, module, index = self._trainer, self._module, self._batch_idx
        self._batch_idx, self._manual_loss = index + 1, None
        batch = lightning_state.move_batch(trainer, batch)
        module.on_train_batch_start(batch, index)
        output = trainer.strategy.training_step(*lightning_state.step_arguments(trainer, batch, index))
        loss = _loss_in(output)
        return self._manual_loss if loss is None else loss


def _loss_in(output: Any) -> Tensor | None:
    return output.get("loss") if isinstance(output, Mapping) else output


@contextmanager
def trial_run(trainer: pl.Trainer, *, shared_gradients: bool) -> Iterator[Trial]:
    """Let all ranks train, unseen by loggers and callbacks, and then undo it, down to the random generators.

    Without ``shared_gradients`` each rank trains alone, so one may fail while the others go on.
    """
    with stopping_cleanly(trainer) as signals, kept_generators(trainer.strategy.root_device):
        loggers = [_Muted(logger) for logger in trainer.loggers]
        with torch.enable_grad(), lightning_state.hidden_from_run(trainer, loggers, unwrapped=not shared_gradients):
            trial = Trial(trainer, signals)
            try:
                trial.stop_if_told()
                yield trial
            finally:
                trial.undo()
        # Not after an error: this needs every rank.
        if isinstance(trainer.model, DistributedDataParallel):
            lightning_state.renew_ddp(trainer)


class _Muted(DummyLogger):
    """Logs nothing, but has a logger's folder, which the model may ask for."""

    def __init__(self, logger: Logger) -> None:
        super().__init__()
        self._logger = logger

    @property
    def log_dir(self) -> str | None:
        return self._logger.log_dir or self._logger.save_dir

    save_dir = log_dir
