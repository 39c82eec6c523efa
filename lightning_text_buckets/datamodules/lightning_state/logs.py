"""What ``self.log`` has stored, and when the loggers get it."""

from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.datamodules.lightning_state.edits import write


def results_of_loops(trainer: pl.Trainer) -> list[Any]:
    """What ``self.log`` writes to, in each loop."""
    epoch_loop = trainer.fit_loop.epoch_loop
    return [loop._results for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)]


def logged_metric(results: Any, hook: str, name: str, options: Mapping[str, Any]) -> Any:
    """What Lightning keeps of a logged name for the current loader, or None."""
    is_numbered = options["add_dataloader_idx"] and results.dataloader_idx is not None
    return results.get(f"{hook}.{name}" + f".{results.dataloader_idx}" * is_numbered)


def log_alone(results: Any, hook: str, name: str, value: Any, options: Mapping[str, Any], strategy: Any) -> None:
    """Log on one rank as the others have, without waiting for them."""
    type(results).log(results, hook, name, value, **{**options, "sync_dist": False, "sync_dist_fn": strategy.reduce})
    logged_metric(results, hook, name, options).meta.sync.should = options["sync_dist"]


def set_epoch_value(metric: Any, value: Any) -> None:
    """Give a logged name its value for the epoch, so that Lightning computes none."""
    write(metric, _computed=value)


def logs_this_batch(trainer: pl.Trainer) -> bool:
    """Whether Lightning gives the loggers its step metrics after the batch that is under way."""
    return trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()


def logger_step(trainer: pl.Trainer) -> int:
    """The step under which Lightning logs the batch that is under way, or the next."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
