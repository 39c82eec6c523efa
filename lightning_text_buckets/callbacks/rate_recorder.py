"""Puts the learning rate that a run uses into the model's hyperparameters and the loggers."""

import copy
import re
from argparse import Namespace
from collections.abc import Mapping, MutableMapping
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.core.saving import save_hparams_to_yaml
from pytorch_lightning.loggers.utilities import _log_hyperparams
from torch.optim import Optimizer

from lightning_text_buckets.callbacks.rates import rates_of
from lightning_text_buckets.datamodules.lightning_state import CallbackWithFindings

# The value alone would not tell a rate from a weight decay or a dropout that equals it.
_NAME_OF_RATE = re.compile(r"(^|_)(lr|learning_?rate)(_|$)|^(rate|eta|step_size)$", re.IGNORECASE)


class RateRecorder(CallbackWithFindings):
    """Where training starts at other rates than ``configure_optimizers`` set, writes them in place of those.

    The hyperparameters are logged only then, since some loggers take no second value for a name.
    """

    _configured: list[float] | None = None  # until the rates are recorded
    _changes: Mapping[float, float] = {}
    _owes_log = False

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._configured = _bases(trainer)
        self._owes_log, trainer.enable_autolog_hparams = trainer.enable_autolog_hparams, False

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for rates in rates_of(trainer):
            rates.keep_bases()
        self._record(trainer, pl_module)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._record(trainer, pl_module)  # a run that had no step left never started

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        trainer.enable_autolog_hparams |= self._owes_log

    def findings(self) -> dict[str, Any]:
        return {"changes": self._changes}

    def adopt(self, trainer: pl.Trainer, findings: dict[str, Any]) -> None:
        if findings["changes"] and trainer.state.fn == "fit":
            _rewrite_model(trainer.lightning_module, findings["changes"])

    def _record(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        configured, self._configured = self._configured, None
        if configured is None:
            return
        used = _bases(trainer)
        self._changes = changes = {old: new for old, new in zip(configured, used, strict=False) if old != new}
        has_rate = bool(changes) and (_rewrite_model(model, changes) or "lr" in model.hparams)
        if not self._owes_log:
            return
        trainer.enable_autolog_hparams = True
        _log_hyperparams(trainer)
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if changes and not (has_rate and model._log_hyperparams):
                logger.log_hyperparams({"lr": max(used)})
            if name := getattr(type(logger), "NAME_HPARAMS_FILE", None):  # TensorBoard's logger never writes it twice
                save_hparams_to_yaml(f"{logger.log_dir}/{name}", logger.hparams)  # type: ignore[attr-defined]


def _bases(trainer: pl.Trainer) -> list[float]:
    return [base for rates in rates_of(trainer) for base in rates.bases]


def _rewrite_model(model: pl.LightningModule, changes: Mapping[float, float]) -> bool:
    """Replace the rates in the hyperparameters and in attributes such as ``self.lr``. Tell if the first had any."""
    attributes = {name: value for name, value in vars(model).items() if isinstance(value, float | partial)}
    vars(model).update(_new_entries(attributes, changes))
    found = False
    for hparams in model.hparams, getattr(model, "_hparams_initial", {}):
        entries = _new_entries(hparams, changes)
        hparams.update(entries)
        found |= bool(entries)
    return found


def _new_entries(settings: Mapping[Any, Any], changes: Mapping[float, float]) -> dict[Any, Any]:
    """The entries that hold a changed rate, at any depth, with the new rate. What holds one is copied."""
    entries = {}
    for name, value in settings.items():
        if isinstance(value, int | float):
            if value in changes and _NAME_OF_RATE.search(str(name)):
                entries[name] = changes[value]
        elif (rewritten := _rewritten(value, changes)) is not None:
            entries[name] = rewritten
    return entries


def _rewritten(holder: Any, changes: Mapping[float, float]) -> Any:
    """A copy of a partial, a mapping or a config object with the new rates; or None if it has none."""
    if isinstance(holder, partial):
        keywords = holder.keywords
        if isinstance(holder.func, type) and issubclass(holder.func, Optimizer):
            keywords = {"lr": max(changes)} | keywords  # the optimizer's default was used
        entries = _new_entries(keywords, changes)
        return partial(holder, **entries) if entries else None
    is_object = isinstance(holder, Namespace | SimpleNamespace) or (is_dataclass(holder) and type(holder) is not type)
    settings = getattr(holder, "__dict__", None) if is_object else holder
    if not isinstance(settings, MutableMapping) or not (entries := _new_entries(settings, changes)):
        return None
    rewritten = copy.copy(holder)
    (vars(rewritten) if is_object else rewritten).update(entries)
    return rewritten
