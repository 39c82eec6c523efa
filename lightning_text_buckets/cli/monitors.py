"""The metrics that callbacks monitor: which way is better, and whether they are logged at all."""

import difflib
import re
import warnings
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig

_LOWER_IS_BETTER = re.compile("loss|error|perplexity|(?<![a-z])(ppl|nll|r?mse|mae|wer|cer)(?![a-z])")
_HIGHER_IS_BETTER = re.compile(
    "accuracy|f1|precision|recall|pearson|spearman|bleu|chrf|rouge|(?<![a-z])(acc|auc|auroc)(?![a-z])"
)
_OWN_TRAINING_METRICS = ("train/loss", "epoch", "step")


def monitor_options(node: Any) -> dict[str, Any]:
    """The options that follow from the ``monitor`` in a callback's config."""
    if not isinstance(node, DictConfig) or "monitor" not in node:
        return {}
    options: dict[str, Any] = {"mode": mode_for(node.monitor)} if node.get("mode") == "auto" else {}
    if node.get("_target_") == "pytorch_lightning.callbacks.EarlyStopping" and str(node.monitor).startswith("val"):
        # An epoch that max_steps cuts short is not validated, and at its end the missing metric would be an error.
        options["check_on_train_epoch_end"] = node.get("check_on_train_epoch_end", False)
    return options


def mode_for(monitor: str | None) -> str:
    """What ``mode: auto`` stands for. The last part of the name that tells decides, as in ``val/SET/METRIC``."""
    for part in reversed(str(monitor).lower().split("/")):
        if _LOWER_IS_BETTER.search(part):
            return "min"
        if _HIGHER_IS_BETTER.search(part):
            return "max"
    if monitor is not None:
        warnings.warn(f"mode=auto takes lower for better in {monitor}. Set mode=min or mode=max.", stacklevel=1)
    return "min"


def monitors_of(callbacks: list[Any]) -> list[str]:
    """The metrics that these callbacks cannot do without."""
    return [each.monitor for each in callbacks if getattr(each, "monitor", None) and getattr(each, "strict", True)]


class CheckMonitors(pl.Callback):
    """Looks for each monitor among what the sanity check logs, which the Trainer must be told to run."""

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.limit_val_batches:
            _report_missing(trainer, pl_module, [], "There is no validation: set data.val or data.val_fraction.")

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.sanity_checking:
            logged = list(trainer.callback_metrics)
            _report_missing(trainer, pl_module, logged, f"Validation logs {', '.join(logged) or 'nothing'}.")


def _report_missing(trainer: Any, model: pl.LightningModule, logged: list[str], note: str) -> None:
    """The user's own model or callback may log more in training, or skip a costly metric in the sanity check."""
    is_all_known = all(map(_is_known, [model, *trainer.callbacks]))
    for monitor in monitors_of(trainer.callbacks):
        if monitor in (*logged, *_OWN_TRAINING_METRICS):
            continue
        hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(monitor, logged, 1))
        if is_all_known:
            raise ValueError(f"monitor={monitor} is never logged. {note}{hint}")
        if monitor.startswith("val") and trainer.is_global_zero:
            warnings.warn(f"monitor={monitor} was not logged before training. {note}{hint}", stacklevel=1)


def _is_known(part: object) -> bool:
    """Whether it logs nothing in training but ``train/loss``."""
    return type(part).__module__.partition(".")[0] in ("lightning_text_buckets", "pytorch_lightning") and (
        type(part).__name__ not in ("LearningRateMonitor", "LambdaCallback")
    )
