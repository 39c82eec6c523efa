"""Stops a command that would need what an untrusted checkpoint may not set, or what no checkpoint keeps."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig

from lightning_text_buckets.cli.cluster.launchers import launched_rank
from lightning_text_buckets.cli.config import saved_config
from lightning_text_buckets.cli.config.build import check_type
from lightning_text_buckets.cli.config.interpolations import interpolations, resolved
from lightning_text_buckets.cli.config.overrides import as_typed, leaves, typed_values, was_typed
from lightning_text_buckets.cli.config.redaction import redact_text
from lightning_text_buckets.cli.config.vetting import REFUSED, is_ours, shipped_texts
from lightning_text_buckets.corpus.sources.urls import is_redacted, is_url, links, split_chain

_PLAIN_PROTOCOLS = ("http", "https", "ftp", "hf", "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hdfs", "memory")


def check_targets(config: DictConfig, nodes: Mapping[str, Any]) -> None:
    """Raise unless the command can build ``nodes``, which are all that it needs, by key. Nothing is imported."""
    trusted = config.get("trust_checkpoint", False)
    check_type("trust_checkpoint", trusted, bool)
    needed = {key: resolved(node) for key, node in nodes.items()}
    saved = saved_config.saved_run(config)
    doubtful = [*_leading_to_secrets(config, saved.settings), *_unusual_urls(needed)] if saved and not trusted else []
    own = {str(key): value for key, value in config.items_ex(resolve=False) if isinstance(value, str)}
    marked = {key: REFUSED + value for key, value in doubtful}
    _refuse_untrusted(own | needed | marked, config.get("ckpt_path"))
    for group, node in needed.items():
        for key, url in _redacted_urls(node, group):
            raise ValueError(f"{key} was saved as {url}, without its password or query. Give the whole URL again.")
    for keys in saved.moved if saved and not launched_rank() else ():
        key = ".".join(map(str, keys))
        if not was_typed(key) and any(key.startswith(f"{node}.") for node in nodes):
            print(f"The checkpoint's {key!a} is ignored. To write there, type it again.", file=sys.stderr)


def _refuse_untrusted(settings: Mapping[str, Any], path: object) -> None:
    """Raise if these plain settings hold a value that ``vetted`` has refused."""
    refused = {key: value for key, value in leaves(settings) if isinstance(value, str) and REFUSED in value}
    lines = [f"  {key.removesuffix('._target_')}: {value.replace(REFUSED, '')}" for key, value in refused.items()]
    if lines:
        raise ValueError(
            f"{path} is not trusted, and these of its settings would run code from outside lightning-text-buckets, "
            "read the environment or choose where to write:\n"
            + "\n".join(line if line.isprintable() else ascii(line) for line in lines)
            + "\nIf you made the checkpoint, or would run a program from its author, pass trust_checkpoint=true. "
            "Or give those settings again."
        )


def _unusual_urls(needed: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Some of fsspec's protocols do more than fetch a file: ``reference://`` renders the templates in one."""
    for split in saved_config.SPLITS:
        for key, value in () if was_typed(f"data.{split}") else leaves(needed.get("data", {}).get(split), split):
            source = split_chain(str(value))[1]
            if is_url(source) and (len(links(source)) > 1 or source.partition("://")[0] not in _PLAIN_PROTOCOLS):
                yield f"data.{key}", redact_text(value)


def _leading_to_secrets(config: DictConfig, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The checkpoint's own references to a secret that the user gave, which they could send to any server."""
    saved, typed = dict(leaves(settings)), typed_values()
    has_secret_url = any(redact_text(each) != each for each in as_typed("task"))
    for keys, text, value, variables in interpolations(config):
        key = ".".join(map(str, keys))
        is_theirs = saved.get(key) == text and typed.get(key) != text and (keys[-1], text) not in shipped_texts()
        if is_theirs and (variables or (has_secret_url and _holds_secret_url(value))):
            yield key, text


def _holds_secret_url(value: Any) -> bool:
    """A URL may stand in the middle of another, so each is taken from its own scheme on."""
    urls = (f"https://{rest}" for _, text in leaves(value) for rest in str(text).split("://")[1:])
    return any(redact_text(url) != url for url in urls)


def _redacted_urls(value: Any, key: str, is_corpus: bool = False) -> Iterator[tuple[str, str]]:
    """Those that other code would request. Our own readers know the mark, and look for the cached copy."""
    if isinstance(value, str) and is_redacted(value) and not is_corpus:
        yield key, value
    elif isinstance(value, dict | list):
        is_corpus &= isinstance(value, list) or "_target_" not in value or is_ours(str(value["_target_"]))
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            is_split = key == "data" and name in saved_config.SPLITS
            yield from _redacted_urls(item, f"{key}.{name}", is_corpus or is_split)
