"""Gives a mean that a step logs for the epoch its true value, over all batches and ranks.

Lightning counts filler, takes a packed batch's sequences for its rows, and divides by an integer mean of the ranks'
counts. So the sums are kept here, and their quotient is handed to Lightning as the value that it has computed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.datamodules.lightning_state import TrainerRun
from lightning_text_buckets.loading.batch import Batch, unnoticed_scale, usage_of


@dataclass
class _Sums:
    """What one rank has logged under one name, and the arguments that it was logged with."""

    hook: str
    name: str
    options: dict[str, Any]
    total: Any = 0.0
    weight: Any = 0.0


def log_mean(
    log: Callable[..., None], results: Any, batch: Batch, hook: str, name: str, value: Any, options: dict[str, Any]
) -> None:
    """Stand in for ``log`` of a loop's results, during ``batch``."""
    is_mean = options["reduce_fx"] in ("mean", "avg", torch.mean)
    is_for_all_ranks = not options["rank_zero_only"] and options["sync_dist_group"] is None
    if not (isinstance(value, Tensor) and options["on_epoch"] and is_mean and is_for_all_ranks):
        log(hook, name, value, **options)
        return
    metric = lightning_state.logged_metric(results, hook, name, options)
    goes_on = metric is not None and not metric.has_reset and hasattr(metric, "sums")
    sums = metric.sums if goes_on else _Sums(hook, name, options | {"sync_dist_fn": None, "batch_size": 1})
    if batch.num_rows and batch.num_targets + (options["batch_size"] or 0):
        total, weight = _share_of(batch, name, value.detach().float(), options["batch_size"])
        sums.total, sums.weight = sums.total + total, sums.weight + weight
    log(hook, name, value, **options | {"batch_size": 1})
    lightning_state.logged_metric(results, hook, name, options).sums = sums


def _share_of(batch: Batch, name: str, value: Tensor, batch_size: Any) -> tuple[Any, Any]:
    """What a batch's mean adds to the epoch's total, and to its weight."""
    rows, labels = len(batch.row_mask), batch.get("labels")
    ids = batch.get("input_ids")
    # A size that was read off a tensor counts filler or, in a packed batch, sequences.
    is_of_tensor = batch_size == rows or (batch.packed and isinstance(ids, Tensor) and batch_size == len(ids))
    weight = batch.num_targets if batch_size is None else batch.num_rows if is_of_tensor else batch_size
    if (reduced := usage_of(batch).reduced) is not None and (scale := unnoticed_scale(batch)):
        is_reduced = value == reduced.float()  # and so is a mean times loss_scale
        total = value * torch.where(is_reduced, batch.total_weight / scale, weight)
        return total, torch.where(is_reduced, batch.total_weight, weight)
    if batch.num_rows < rows and batch_size in (None, rows) and _counts_filler(value, labels, batch.num_rows, rows):
        raise ValueError(
            f"{name!r} is logged as a mean over all {rows} rows of a batch, and under static_shapes "
            f"{rows - batch.num_rows} of them are filler. Take the mean over the first batch.num_rows rows, and log it "
            "with batch_size=batch.num_rows."
        )
    return value * weight if weight else 0.0, weight


def _counts_filler(value: Tensor, labels: Any, real: int, rows: int) -> bool:
    """A loss leaves out labels of -100, but a share of the rows, such as an accuracy, does not."""
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return True
    share = np.float32(value.item())
    of_rows, of_real = (share == np.float32(np.round(share * count) / count) for count in (rows, real))
    return bool(labels.ndim == 1 and of_rows and not of_real)


def settle_means(run: TrainerRun, results: Any) -> None:
    """At the end of a loader, on all ranks. A rank that had only filler need not have logged at all."""
    own = {key: metric.sums for key, metric in results.valid_items() if hasattr(metric, "sums")}
    plain = {key: _Sums(s.hook, s.name, s.options, float(s.total), float(s.weight)) for key, s in own.items()}
    ranks, strategy = run.gather(plain), run.trainer.strategy
    for key, first in {key: sums for rank in ranks for key, sums in rank.items()}.items():
        total, weight = np.sum([(rank[key].total, rank[key].weight) for rank in ranks if key in rank], axis=0)
        mean = torch.tensor(total / weight if weight else np.nan, dtype=torch.float32, device=strategy.root_device)
        if key not in own:
            lightning_state.log_alone(results, first.hook, first.name, mean, first.options, strategy)
        lightning_state.set_epoch_value(results[key], mean)
