"""The metrics that callbacks monitor: which way is better, and whether they are logged at all."""

import difflib
import re
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig

from lightning_text_buckets.cli.namespaces import Callback

_LOWER_IS_BETTER = re.compile(
    "loss|error|perplexity|inaccura|rows_at_limit|(?<![a-z])(ppl|nll|r?mse|mae|wer|cer)(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(
    "accuracy|f1|precision|recall|exact_?match|pearson|spearman|bleu|chrf|rouge"
    "|(?<![a-z])(acc|em|auc|auroc|mcc|mrr|ndcg)(?![a-z])"
)
# Beside one of these words, a metric's name no longer tells the direction.
_QUALIFIED = re.compile("(?<![a-z])(neg|negative|minus|inv|inverse|no|non|free|drop|gap|diff|delta|gain|std)(?![a-z])")
_SPLIT_AT_END = re.compile(r"(/(train|val|valid|validation|dataloader_idx_\d+))+$")
_STOPPER = re.compile(r"(pytorch_)?lightning\..*\.EarlyStopping")
_OWN_TRAINING_METRICS = ("train/loss", "epoch", "step")


def monitor_options(node: Any) -> dict[str, Any]:
    """The options that follow from the ``monitor`` in a callback's config."""
    if not isinstance(node, DictConfig) or "monitor" not in node:
        return {}
    # Without a mode, Lightning's callbacks would keep the lowest accuracy.
    default = "auto" if str(node.get("_target_")).endswith((".EarlyStopping", ".ModelCheckpoint")) else None
    options: dict[str, Any] = {"mode": mode_for(node.monitor)} if node.get("mode", default) == "auto" else {}
    if _STOPPER.fullmatch(str(node.get("_target_"))) and str(node.monitor).startswith("val"):
        # An epoch that max_steps cuts short is not validated, and at its end the missing metric would be an error.
        options["check_on_train_epoch_end"] = node.get("check_on_train_epoch_end", False)
    return options


def mode_for(monitor: str | None) -> str:
    """What ``mode: auto`` stands for. The metric's own name decides, not that of the set in ``val/SET/METRIC``."""
    if monitor is None:
        return "min"
    name = _SPLIT_AT_END.sub("", str(monitor).lower()).rpartition("/")[2]
    lower, higher = list(_LOWER_IS_BETTER.finditer(name)), _HIGHER_IS_BETTER.search(name)
    if not _QUALIFIED.search(name):
        if lower and (not higher or lower[-1].end() == len(name)):  # f1_loss is a loss, but error_f1 may be either
            return "min"
        if higher and not lower:
            return "max"
    raise ValueError(
        f"monitor={monitor}: the name does not tell whether higher or lower is better. Set the callback's mode to "
        "max or min, as in callbacks.early_stopping.mode=max."
    )


def monitors_of(callbacks: list[Any]) -> list[str]:
    """The metrics that these callbacks cannot do without."""
    return [each.monitor for each in callbacks if getattr(each, "monitor", None) and getattr(each, "strict", True)]


class CheckMonitors(Callback):
    """Looks for each monitor among what the sanity check logs, which the Trainer must be told to run."""

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.limit_val_batches:
            _refuse_missing(trainer, pl_module, [], "There is no validation: set data.val or data.val_fraction.")

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.sanity_checking:
            logged = list(trainer.callback_metrics)
            _refuse_missing(trainer, pl_module, logged, f"Validation logs {', '.join(logged) or 'nothing'}.")


def _refuse_missing(trainer: Any, model: pl.LightningModule, logged: list[str], note: str) -> None:
    """The user's own model or callback may log more in training, but hardly under a name that begins with val."""
    is_all_known = all(map(_is_known, [model, *trainer.callbacks]))
    for monitor in monitors_of(trainer.callbacks):
        if monitor not in (*logged, *_OWN_TRAINING_METRICS) and (is_all_known or monitor.startswith("val")):
            hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(monitor, logged, 1))
            later = "" if is_all_known else " If your code logs it only later, set check_monitors=false."
            raise ValueError(f"monitor={monitor} is never logged. {note}{hint}{later}")


def _is_known(part: object) -> bool:
    """Whether it logs nothing in training but ``train/loss``."""
    package, name = type(part).__module__.partition(".")[0], type(part).__name__
    is_library = package in ("lightning_text_buckets", "pytorch_lightning", "lightning")
    return is_library and name not in ("LearningRateMonitor", "LambdaCallback")
