"""Keeps secrets, and objects such as networks and partials, out of a run's saved and logged hyperparameters."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from types import NoneType
from typing import Any

import pytorch_lightning as pl
import torch
from omegaconf import DictConfig, OmegaConf

import lightning_text_buckets
from lightning_text_buckets.cli.config.interpolations import interpolations, map_texts
from lightning_text_buckets.cli.config.redaction import redact_config
from lightning_text_buckets.cli.namespaces import Callback
from lightning_text_buckets.corpus.sources.urls import is_redacted, redact_urls, redacted

_PLAIN = (NoneType, bool, int, float, str, torch.Tensor, torch.Size, torch.dtype, torch.device)
# Were the name left out, load_from_checkpoint would take the argument's default in silence.
_NOT_SAVED = "<not saved: pass {}= to load_from_checkpoint>"


class CleanHyperparameters(Callback):
    """Redacts URLs, puts ``${oc.env:NAME}`` back in place of its value, and saves only what ``weights_only`` loads.

    The model keeps the values that it uses, and a later command builds the objects from the config.
    """

    def __init__(self, config: DictConfig) -> None:
        self._sources: dict[str, dict[str, str]] = {"model": {}, "data": {}}  # from a value to its interpolation
        self._options: Any = redact_config(OmegaConf.to_container(config.model))
        self._secret_options = {name for name, value in self._options.items() if is_redacted(str(value))}
        for keys, text, value, variables in interpolations(config):
            if keys[0] == "model" and not isinstance(value, int | float) and (variables or redact_urls(value) != value):
                self._secret_options.update(keys[1:2])
            if variables and isinstance(value, str) and value:
                self._sources["model" if keys[0] == "model" else "data"][value] = redact_config(text)

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        for group, owner in ("model", pl_module), ("data", trainer.datamodule):
            if logged := getattr(owner, "_hparams_initial", None):
                logged.update(self._redacted(group, logged))
                for name, value in list(logged.items()):
                    if isinstance(value, torch.nn.Module | pl.LightningDataModule):  # whose weights would be YAML
                        del logged[name]
        logged, of_data = (getattr(each, "_hparams_initial", {}) for each in (pl_module, trainer.datamodule))
        for name in logged.keys() & of_data.keys():
            if of_data[name] is None:  # Lightning refuses two values for a name, such as a task that was left open
                del of_data[name]
        # A logger writes out all that a partial holds, so one that was built from a secret gives way.
        logged.update({name: self._options[name] for name in self._secret_options if name in logged})
        if stage == "fit":  # for a checkpoint of the weights alone, Lightning calls no on_save_checkpoint
            trainer.strategy.save_checkpoint = partial(self._save, trainer, trainer.strategy.save_checkpoint)

    def _save(self, trainer: Any, save: Any, checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
        for group, owner in ("model", trainer.lightning_module), ("data", trainer.datamodule):
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)  # OmegaConf's class, for a config saved whole
            if saved := checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY):
                checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = {
                    name: value if _is_plain(value, self._sources[group]) else _NOT_SAVED.format(name)
                    for name, value in self._redacted(group, saved).items()
                }
        for tokenizer in checkpoint.get(type(trainer.datamodule).__qualname__, {}).get("tokenizers", ()):
            tokenizer["name"] = self._sources["data"].get(tokenizer["name"], tokenizer["name"])
        save(checkpoint, *args, **options)

    def _redacted(self, group: str, hparams: Any) -> dict[str, Any]:
        sources = self._sources[group]

        def name_alone(keys: tuple[Any, ...], text: str) -> str:
            return sources.get(text, text) if keys[-1:] == ("_name_or_path",) or keys[:1] == ("options",) else text

        return {
            # A pretrained model is built again from its architecture, in which the user's are its name and options.
            name: map_texts(value, name_alone)
            if name == "architecture"
            else redact_urls({name: value}, lambda text: sources.get(text) or redacted(text))[name]
            for name, value in hparams.items()
        }


def _is_plain(value: Any, secrets: Iterable[str]) -> bool:
    """Our own arguments, such as a policy, count as plain unless they hold an object or a secret."""
    kind = type(value)
    if kind is getattr(lightning_text_buckets, kind.__name__, None) and kind in torch.serialization.get_safe_globals():
        return _is_plain(vars(value), secrets) and not any(repr(secret) in repr(value) for secret in secrets)
    if kind in (dict, OrderedDict, list, tuple, set):
        return all(_is_plain(item, secrets) for item in (value.items() if isinstance(value, dict) else value))
    return kind in _PLAIN
