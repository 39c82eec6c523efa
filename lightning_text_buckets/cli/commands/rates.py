"""Where a run's learning rate comes from: the config, the LR finder, or the checkpoint that is resumed."""

from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig, OmegaConf
from pytorch_lightning.utilities import rank_zero_info

from lightning_text_buckets.callbacks.lr_finder import LRFinder
from lightning_text_buckets.callbacks.rate_recorder import RateRecorder
from lightning_text_buckets.callbacks.rates import rates_of
from lightning_text_buckets.cli.config.overrides import leaves
from lightning_text_buckets.cli.config.saved_config import CHECKPOINT_KEY
from lightning_text_buckets.cli.namespaces import Callback

_RATE_KEYS = ("lr", "learning_rate")
_WITHOUT_RATES = ("callbacks", "data", "batching", "tokenizer", "trainer", "logger", "seed")


def without_null_rates(options: Any) -> Any:
    """A model's options, in plain values, less the rates that are left null. Defaults hold until the finder has run."""
    if isinstance(options, list):
        return list(map(without_null_rates, options))
    if not isinstance(options, Mapping):
        return options
    unset = {key for key in _RATE_KEYS if options.get(key) is None}
    return {key: without_null_rates(value) for key, value in options.items() if key not in unset}


def with_rates(config: DictConfig, callbacks: list[pl.Callback]) -> list[pl.Callback]:
    """The callbacks of a run, with those that let a configured rate win and that record the rate."""
    finders = [each for each in callbacks if isinstance(each, LRFinder)]
    return [ConfiguredRate(config, finders), *([] if finders else [RateRecorder()]), *callbacks]


class ConfiguredRate(Callback):
    """Lets a rate in the config win over the finder and, where the rate is new, over a checkpoint's.

    A key sets a rate if it is named for one, or if the optimizer turns out to have the key's value for a rate.
    """

    def __init__(self, config: DictConfig, finders: list[LRFinder]) -> None:
        self._finders = finders
        self._model = dict(leaves(OmegaConf.to_container(config.model, resolve=True), "model"))
        self._settings = _settings(OmegaConf.to_container(config))
        self._changed: dict[str, Any] = {}  # since the checkpoint
        self._bases: list[list[float]] = []  # as the config sets them

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        saved = _settings(checkpoint[CHECKPOINT_KEY]["config"]) if CHECKPOINT_KEY in checkpoint else self._settings
        self._changed = {key: value for key, value in self._settings.items() if value != saved.get(key)}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._bases = [rates.bases for rates in rates_of(trainer)]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._key_of_rate(trainer, self._changed):
            for rates, bases in zip(rates_of(trainer), self._bases, strict=True):
                rates.rebase(bases)
        key = self._key_of_rate(trainer, self._model)
        is_null = any(value is None and _last_name(each) in _RATE_KEYS for each, value in self._model.items())
        for finder in self._finders if key or not is_null else ():
            finder.enabled = False
            if not trainer.global_step:
                reason = f"{key} sets the rate" if key else "the model has no lr that is null. ++model.lr=null adds one"
                rank_zero_info(f"LRFinder is left out: {reason}.")

    def _key_of_rate(self, trainer: pl.Trainer, settings: Mapping[str, Any]) -> str | None:
        bases = {base for each in self._bases for base in each if base}
        # These, and an optimizer's other options, may equal a default rate by chance.
        others = {"dropout", "max_suggested_lr"}.union(*(each.param_groups[0] for each in trainer.optimizers))
        others -= {"max_lr"}
        for key, value in settings.items():
            name = _last_name(key)
            if type(value) in (int, float) and (name in _RATE_KEYS or (value in bases and name not in others)):
                return key
        return None


def _settings(config: Any) -> dict[str, Any]:
    """The values that may set a rate, by their dotted keys. The model may refer to a key outside its own."""
    return dict(leaves({key: value for key, value in config.items() if key not in _WITHOUT_RATES}))


def _last_name(key: str) -> str:
    return key.rpartition(".")[2]
