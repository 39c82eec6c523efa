"""Stops a run in which the choice of ``optimizer`` or ``scheduler`` would not take effect."""

import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lightning_text_buckets.cli.config.overrides import leaves, was_typed
from lightning_text_buckets.cli.config.saved_config import saved_run


def check_optimization(config: DictConfig) -> None:
    texts = [str(value) for _, value in leaves(OmegaConf.to_container(config))]
    for group in "optimizer", "scheduler":
        is_used = any(re.search(rf"\$\{{(oc\.select:|\.*){group}\b", text) for text in texts)
        if config.get(group) is not None and was_typed(group) and not is_used:
            raise ValueError(
                f"The model's config does not use {group}. If the model takes one, add '++model.{group}=${{{group}}}'."
            )
    saved = saved_run(config)
    if saved and was_typed("optimizer") and _optimizer_of(saved.settings) != _optimizer_of(config):
        raise ValueError(
            f"{config.ckpt_path} holds the state of another optimizer, so leave out optimizer=, or start a new run."
        )


def _optimizer_of(settings: Mapping[Any, Any]) -> Any:
    node = settings.get("optimizer")
    return node.get("_target_") if isinstance(node, Mapping) else node
