"""Finds a ``monitor`` that is never logged before training, and not after its first epoch."""

import difflib
import inspect
from typing import Any

import pytorch_lightning as pl

_HIGHER_IS_BETTER = ("accuracy", "f1", "precision", "recall", "pearson", "spearman", "bleu", "chrf", "rouge")
_OWN_TRAINING_METRICS = ("train/loss", "epoch", "step")


def mode_for(monitor: str | None) -> str:
    """What ``mode: auto`` stands for."""
    name = str(monitor).rpartition("/")[2].rpartition("_")[2].lower()
    return "max" if name.startswith(_HIGHER_IS_BETTER) else "min"


def monitors_of(callbacks: list[Any]) -> list[str]:
    """The metrics that these callbacks cannot do without."""
    return [each.monitor for each in callbacks if getattr(each, "monitor", None) and getattr(each, "strict", True)]


class CheckMonitors(pl.Callback):
    """Looks for each monitor among what the sanity check logs, which the Trainer must be told to run."""

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.limit_val_batches and _is_ours(pl_module):
            _refuse_missing(trainer, pl_module, [], "There is no validation: set data.val or data.val_fraction.")

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.sanity_checking and not _knows_of_sanity_check(pl_module):
            logged = list(trainer.callback_metrics)
            _refuse_missing(trainer, pl_module, logged, f"Validation logs {', '.join(logged) or 'nothing'}.")


def _refuse_missing(trainer: Any, model: pl.LightningModule, logged: list[str], note: str) -> None:
    """What someone else's model or callback logs in training is not known yet, unless its name says validation."""
    is_all_known = _is_ours(model) and all(map(_is_ours, trainer.callbacks))
    for monitor in monitors_of(trainer.callbacks):
        if monitor not in (*logged, *_OWN_TRAINING_METRICS) and (is_all_known or monitor.startswith("val")):
            hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(monitor, logged, 1))
            raise ValueError(f"monitor={monitor} is never logged. {note}{hint}")


def _is_ours(part: object) -> bool:
    return type(part).__module__.partition(".")[0] in ("lightning_text_buckets", "pytorch_lightning") and (
        type(part).__name__ not in ("LearningRateMonitor", "LambdaCallback")
    )


def _knows_of_sanity_check(model: pl.LightningModule) -> bool:
    """Such a model may skip a costly metric there."""
    own = [kind for kind in type(model).__mro__ if kind not in pl.LightningModule.__mro__]
    methods = (inspect.unwrap(each) for kind in own for each in vars(kind).values() if inspect.isfunction(each))
    return any("sanity_checking" in method.__code__.co_names for method in methods)
