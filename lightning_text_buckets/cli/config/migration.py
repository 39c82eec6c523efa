"""Translates the config in a checkpoint of an earlier release."""

from typing import Any

from lightning_text_buckets.cli.config.interpolations import map_texts

# An untrusted checkpoint may refer to what the user typed only in the words of today's configs.
_REWORDED = {
    "lightning_text_buckets.cli.build.pretrained_name": "lightning_text_buckets.cli.tokenizer.pretrained",
    "${tokenizer}": "${oc.select:tokenizer,null}",
    "${batching}": "${oc.select:batching,null}",
    "${seed}": "${oc.select:seed,0}",
}
_BASE_URL, _BASE_URL_TODAY = "${base_url}", "${oc.select:base_url,https://raw.githubusercontent.com}"


def migrate_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """The config as today's release would have saved it."""
    config = map_texts(config, lambda _, text: _reworded(text))
    if version == 1 and config.get("test_checkpoint") == "last":  # defaults that would now pass for the user's choices
        config["test_checkpoint"] = "auto"
        if (best := (config.get("callbacks") or {}).get("best_checkpoint")) and best.get("monitor") == "val/loss":
            best["monitor"] = None
    return config


def _reworded(text: str) -> str:
    if text.startswith(_BASE_URL):
        return _BASE_URL_TODAY + text.removeprefix(_BASE_URL)
    return _REWORDED.get(text, text)
