"""Translates the config in a checkpoint of an earlier release."""

from typing import Any

_MOVED_TARGETS = {"lightning_text_buckets.cli.build.pretrained_name": "lightning_text_buckets.cli.tokenizer.pretrained"}


def migrate_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """The config as today's release would have saved it."""
    config = _with_moved_targets(config)
    if version == 1 and config.get("test_checkpoint") == "last":  # defaults that would now pass for the user's choices
        config["test_checkpoint"] = "auto"
        if (best := (config.get("callbacks") or {}).get("best_checkpoint")) and best.get("monitor") == "val/loss":
            best["monitor"] = None
    return config


def _with_moved_targets(config: Any) -> Any:
    if isinstance(config, list):
        return list(map(_with_moved_targets, config))
    if isinstance(config, dict):
        return {key: _with_moved_targets(value) for key, value in config.items()}
    return _MOVED_TARGETS.get(config, config) if isinstance(config, str) else config
