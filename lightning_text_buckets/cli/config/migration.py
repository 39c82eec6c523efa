"""Translates the config in a checkpoint of an earlier release."""

from typing import Any

_MOVED_TARGETS = {"lightning_text_buckets.cli.build.pretrained_name": "lightning_text_buckets.cli.tokenizer.pretrained"}


def migrate_config(config: Any) -> Any:
    """The config with today's name for each target that has moved."""
    if isinstance(config, list):
        return list(map(migrate_config, config))
    if isinstance(config, dict):
        return {key: migrate_config(value) for key, value in config.items()}
    return _MOVED_TARGETS.get(config, config) if isinstance(config, str) else config
