"""Keeps secrets out of the hyperparameters that checkpoints and loggers get."""

from functools import partial
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig, OmegaConf

from lightning_text_buckets.cli.config.interpolations import interpolations, map_texts
from lightning_text_buckets.cli.config.redaction import redact_config
from lightning_text_buckets.cli.namespaces import Callback
from lightning_text_buckets.corpus.sources.urls import is_redacted, redact_urls, redacted


class RedactHyperparameters(Callback):
    """Redacts URLs, and puts ``${oc.env:NAME}`` back in place of its value. The model keeps the values that it uses."""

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
        # A logger writes out all that a network or a partial holds, so one that was built from a secret gives way.
        logged = getattr(pl_module, "_hparams_initial", {})
        logged.update({name: self._options[name] for name in self._secret_options if name in logged})
        if stage == "fit":  # for a checkpoint of the weights alone, Lightning calls no on_save_checkpoint
            trainer.strategy.save_checkpoint = partial(self._save, trainer, trainer.strategy.save_checkpoint)

    def _save(self, trainer: Any, save: Any, checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
        for group, owner in ("model", trainer.lightning_module), ("data", trainer.datamodule):
            if saved := checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY):
                checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = self._redacted(group, saved)
        for tokenizer in checkpoint.get(type(trainer.datamodule).__qualname__, {}).get("tokenizers", ()):
            tokenizer["name"] = self._sources["data"].get(tokenizer["name"], tokenizer["name"])
        save(checkpoint, *args, **options)

    def _redacted(self, group: str, hparams: Any) -> dict[str, Any]:
        sources = self._sources[group]

        def name_alone(keys: tuple[Any, ...], text: str) -> str:
            return sources.get(text, text) if keys[-1:] == ("_name_or_path",) else text

        return {
            # A pretrained model is built again from its architecture, in which only the name is the user's.
            name: map_texts(value, name_alone)
            if name == "architecture"
            else redact_urls({name: value}, lambda text: sources.get(text) or redacted(text))[name]
            for name, value in hparams.items()
        }
