"""Gives a mean that a step logs for the epoch its true value, over all batches and ranks.

Lightning counts filler, takes a packed batch's sequences for its rows, and divides by an integer mean of the ranks'
counts. So the sums are kept here, and their quotient is handed to Lightning as the value that it has computed.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.datamodules.lightning_state import TrainerRun
from lightning_text_buckets.loading.batch import Batch, unnoticed_scale, usage_of

# A total and its weight. Either may be a tensor, so that no step waits for the device.
Share = tuple[Any, Any]


@dataclass(frozen=True)
class _Sums:
    """What one rank has logged under one name.

    Attributes:
        as_given: The values, weighed by the ``batch_size`` that came with each.
        by_targets: The values, weighed as if none had come.
        sizes: Each ``batch_size`` that came.
        sizes_are_rows: Whether each was read off its batch.
    """

    as_given: Share = (0.0, 0.0)
    by_targets: Share = (0.0, 0.0)
    sizes: frozenset[Any] = frozenset()
    sizes_are_rows: bool = True

    def __add__(self, other: "_Sums") -> "_Sums":
        as_given, by_targets = (
            (ours[0] + theirs[0], ours[1] + theirs[1])
            for ours, theirs in ((self.as_given, other.as_given), (self.by_targets, other.by_targets))
        )
        sizes = self.sizes if len(self.sizes) > 1 else self.sizes | other.sizes  # two show that they vary
        return _Sums(as_given, by_targets, sizes, self.sizes_are_rows and other.sizes_are_rows)

    @property
    def mean(self) -> float:
        """One ``batch_size`` for batches of all sizes counts nothing. People write it to quiet Lightning."""
        is_constant = len(self.sizes) == 1 and not self.sizes_are_rows
        total, weight = self.by_targets if is_constant else self.as_given
        return total / weight if weight else math.nan

    def to_list(self) -> list[Any]:
        return [*map(float, self.as_given + self.by_targets), list(self.sizes), self.sizes_are_rows]

    @classmethod
    def from_list(cls, values: list[Any]) -> "_Sums":
        return cls((values[0], values[1]), (values[2], values[3]), frozenset(values[4]), values[5])


class _Logged:
    """A name's sums, and the call that logged it. It is no dataclass, which Lightning would walk in every step."""

    def __init__(self, sums: _Sums, hook: str, name: str, options: dict[str, Any], skips_filler: bool) -> None:
        self.sums, self.call, self.skips_filler = sums, (hook, name, options | {"sync_dist_fn": None}), skips_filler


def log_in_batch(
    log: Callable[..., None], results: Any, batch: Batch, hook: str, name: str, value: Any, options: dict[str, Any]
) -> None:
    """Stand in for ``log`` of a loop's results, during ``batch``."""
    reduce_fx, size = options["reduce_fx"], options["batch_size"]
    reduction = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", None)
    is_for_all_ranks = not options["rank_zero_only"] and options["sync_dist_group"] is None
    if isinstance(value, Tensor) and reduction == "sum" and not batch.num_rows:
        value = torch.zeros_like(value)
    if not (isinstance(value, Tensor) and options["on_epoch"] and reduction in ("mean", "avg") and is_for_all_ranks):
        log(hook, name, value, **options)
        return
    metric = lightning_state.logged_metric(results, hook, name, options)
    sums = metric.logged.sums if hasattr(metric, "logged") and not metric.has_reset else _Sums()
    skips_filler = hasattr(metric, "logged") and metric.logged.skips_filler
    if batch.num_rows and batch.num_targets + (size or 0):
        mean, size = value.detach().float(), None if size is None else float(size)
        skips_filler = skips_filler or _check_filler(batch, name, mean, size)
        sums += _sums_of(batch, mean, size)
    options = options | {"batch_size": 1}
    log(hook, name, value, **options)
    lightning_state.logged_metric(results, hook, name, options).logged = _Logged(
        sums, hook, name, options, skips_filler
    )


def _sums_of(batch: Batch, value: Tensor, batch_size: float | None) -> _Sums:
    """What a batch's mean adds to the epoch's."""
    rows, ids = len(batch.row_mask), batch.get("input_ids")
    # A size that was read off a tensor counts filler or, in a packed batch, sequences.
    is_of_tensor = batch_size == rows or (batch.packed and isinstance(ids, Tensor) and batch_size == len(ids))
    is_rows = is_of_tensor or batch_size == batch.num_rows
    reduced, scale = usage_of(batch).reduced, unnoticed_scale(batch)

    def share(weight: float) -> Share:
        if reduced is None or not scale:
            return value * weight if weight else 0.0, weight
        is_reduced = value == reduced.float()  # and so is a mean times loss_scale
        total = value * torch.where(is_reduced, batch.total_weight / scale, weight)
        return total, torch.where(is_reduced, batch.total_weight, weight)

    by_targets = share(batch.num_targets)
    as_given = by_targets if batch_size is None else share(batch.num_rows if is_rows else batch_size)
    return _Sums(as_given, by_targets, frozenset([batch_size]), is_rows)


def _check_filler(batch: Batch, name: str, value: Tensor, batch_size: float | None) -> bool:
    """Refuse a mean that counts filler. Returns whether it is seen not to, after which no step need wait to read it.

    A loss leaves out labels of -100, but a share of the rows, such as an accuracy, does not.
    """
    real, rows, labels = batch.num_rows, len(batch.row_mask), batch.get("labels")
    if usage_of(batch).reduced is not None or real == rows or batch_size not in (None, rows):
        return False
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        if labels.ndim != 1:
            return False
        share = np.float32(value.item())
        of_rows, of_real = (share == np.float32(np.round(share * count) / count) for count in (rows, real))
        if of_real or not of_rows:
            return bool(np.isfinite(share) and not of_rows)
    raise ValueError(
        f"{name!r} is logged as a mean over all {rows} rows of a batch, and under static_shapes {rows - real} of them "
        "are filler. Take the mean over the first batch.num_rows rows, and log it with batch_size=batch.num_rows."
    )


@contextmanager
def weighed_updates(metrics: list[MeanMetric], batch: Batch) -> Iterator[None]:
    """Count a batch's mean by its targets in a ``MeanMetric`` too, which would give each batch the same weight."""
    updates = [metric.update for metric in metrics]
    for metric in metrics:
        vars(metric)["update"] = partial(_update_mean, metric.update, batch)
    try:
        yield
    finally:
        for metric, update in zip(metrics, updates, strict=True):
            vars(metric)["update"] = update


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _update_mean(update: Callable[..., None], batch: Batch, value: Any, weight: Any = None) -> None:
    is_plain_mean = weight is None and not getattr(value, "ndim", 0) and not usage_of(batch).scale
    update(value, batch.num_targets if is_plain_mean else weight)


class EpochMeans:
    """The sums of one Trainer's loops."""

    def __init__(self, run: TrainerRun) -> None:
        self._run = run
        self._resumed: dict[str, _Sums] = {}  # of all ranks, in the part of a training epoch before a resume
        self._ended: dict[str, _Sums] = {}  # this rank's, since Lightning drops them when max_steps ends an epoch

    def of_training(self) -> dict[str, _Sums]:
        """This process's part of the epoch so far. The parts of all processes add up to the whole."""
        own = self._ended or _sums_in(lightning_state.results_of_loops(self._run.trainer)[0])
        return _added([own, self._resumed]) if self._resumed and self._run.rank == 0 else own

    def resume(self, saved: Iterable[Mapping[str, list[Any]]]) -> None:
        """Go on from what ``to_plain`` made of each part of an epoch; or from nothing."""
        self._resumed, self._ended = _added(map(_from_plain, saved)), {}

    def settle(self, results: Any) -> None:
        """At the end of a loader, on all ranks. A rank that had only filler need not have logged at all."""
        is_training = results is lightning_state.results_of_loops(self._run.trainer)[0]
        if is_training:
            self._ended = _sums_in(results)
        own_calls = {key: results[key].logged.call for key in _sums_in(results)}
        ranks = self._run.gather((to_plain(self.of_training() if is_training else _sums_in(results)), own_calls))
        sums, strategy = _added(_from_plain(part) for part, _ in ranks), self._run.trainer.strategy
        for key, (hook, name, options) in {key: call for _, calls in ranks for key, call in calls.items()}.items():
            mean = torch.tensor(sums[key].mean, dtype=torch.float32, device=strategy.root_device)
            if key not in own_calls:
                lightning_state.log_alone(results, hook, name, mean, options, strategy)
            lightning_state.set_epoch_value(results[key], mean)


def to_plain(sums: Mapping[str, _Sums]) -> dict[str, list[Any]]:
    return {key: each.to_list() for key, each in sums.items()}


def _from_plain(saved: Mapping[str, list[Any]]) -> dict[str, _Sums]:
    return {key: _Sums.from_list(each) for key, each in saved.items()}


def _sums_in(results: Any) -> dict[str, _Sums]:
    return {key: metric.logged.sums for key, metric in results.valid_items() if hasattr(metric, "logged")}


def _added(parts: Iterable[Mapping[str, _Sums]]) -> dict[str, _Sums]:
    added: dict[str, _Sums] = {}
    for part in parts:
        for key, sums in part.items():
            added[key] = added.get(key, _Sums()) + sums
    return added
