"""The range test: train at rising rates, and note the loss."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from lightning_text_buckets.callbacks.curve import Curve, NoSuggestion
from lightning_text_buckets.callbacks.rates import Rates
from lightning_text_buckets.callbacks.trial import Trial, trial_run
from lightning_text_buckets.callbacks.trial_batches import TrialBatch, training_batches, transformed, validation_batches
from lightning_text_buckets.datamodules.stepping.watcher import StepWatcher
from lightning_text_buckets.loading.batch import Batch, unnoticed_scale

_PROBE_SCALE = 256.0


def sweep(
    trainer: pl.Trainer,
    rates: Rates,
    schedule: Iterable[float],
    *,
    window: float,
    is_done: Callable[[Curve], bool],
    accumulation: int,
    val_batches: int,
) -> Curve:
    """Take a step at each rate of ``schedule``, until the curve ``is_done``. All ranks return the same curve."""
    curve, is_overridden = Curve(window), False
    with trial_run(trainer, shared_gradients=True) as trial, closing(training_batches(trainer)) as source:
        first = next(source)
        batches = itertools.chain([first], source)
        scaled = first.original is not None and _loss_is_scaled(trainer, trial, rates, first.original)
        summed = first.original is not None and not scaled and StepWatcher.of(trainer).loss_is_sum
        held_out = validation_batches(trainer, val_batches) if val_batches else []
        trial.start()
        for rate in schedule:
            used = list(itertools.islice(batches, accumulation))
            rates.hold(rate)
            losses = trial.step([each.batch for each in used])
            trial.stop_if_told()
            if is_overridden := trainer.lightning_module.automatic_optimization and not rates.is_held(rate):
                break
            if held_out:
                used, losses = held_out, trial.evaluate([each.batch for each in held_out])
            total, targets = _add_over_ranks(trainer, _totals(used, losses, scaled=scaled, summed=summed))
            if not math.isfinite(total):
                break
            if targets:
                curve.add(rate, total / targets, targets)
                if is_done(curve):
                    break
    if is_overridden:
        raise NoSuggestion("the model sets its own rate in each step")
    return curve


def _loss_is_scaled(trainer: pl.Trainer, trial: Trial, rates: Rates, batch: Batch) -> bool:
    """Whether ``training_step`` multiplies its loss by ``loss_scale``: try one batch at two scales.

    Watching the attribute would not do, as copies and transforms read it too.
    """
    loader: Any = trainer.train_dataloader
    sizes = []
    trial.start()
    for scale in 1.0, _PROBE_SCALE:
        rates.hold(0.0)
        probe = copy.copy(batch)
        probe.loss_scale = scale
        (loss,) = trial.step([transformed(loader, probe).batch])
        trial.stop_if_told()
        sizes.append(0.0 if loss is None else abs(loss.item()))
    plain, magnified = _add_over_ranks(trainer, sizes)
    return magnified > math.sqrt(_PROBE_SCALE) * plain


def _totals(used: Sequence[TrialBatch], losses: Sequence[Tensor | None], *, scaled: bool, summed: bool) -> list[float]:
    """The loss summed over all targets, and their number. A plain loader's batch counts once, as in training."""
    total = targets = 0.0
    for (_, batch), loss in zip(used, losses, strict=True):
        count = 1 if batch is None else batch.num_targets
        if loss is not None and count:
            scale = unnoticed_scale(batch) if scaled and batch is not None else 1
            total += loss.item() if summed else count * loss.item() / scale
            targets += count
    return [total, targets]


def _add_over_ranks(trainer: pl.Trainer, values: list[float]) -> list[float]:
    if trainer.world_size == 1:
        return values
    own = torch.tensor(values, dtype=torch.float64, device=trainer.strategy.root_device)
    return trainer.strategy.reduce(own, reduce_op="sum").tolist()
