"""Keeps a URL's password and query, and the values of environment variables, out of what a command writes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hydra._internal import config_loader_impl
from hydra.core.utils import JobReturn
from omegaconf import DictConfig, OmegaConf

from lightning_text_buckets.cli.config.interpolations import escaped, interpolations, map_texts
from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.corpus.sources.urls import WITHHELD, redact_urls, redacted

CONFIG_HEADER = "# The settings of a run of lightning-text-buckets.\n"  # tells it from a config.yaml of the user's

_INTERPOLATION = r"(?<!\\)\$\{(?:[^{}]|\{[^{}]*\})*\}"
_URL_IN_TEXT = re.compile(
    rf"""(['"])((?:(?!\1)\S)*(?:://|\$\{{)(?:\\.|(?!\1).)*)\1"""
    rf"""|(?:[A-Za-z][\w+.-]+://|{_INTERPOLATION}(?=/))(?:{_INTERPOLATION}|\\.|\[[\w:]+\]|[^\s,\]}}'"])+"""
)
# While a URL is taken apart, each of its interpolations stands as a number between two null characters.
_MASK = r"\0(\d+)\0"
_INTERPOLATED_SECRETS = re.compile(rf"(?<=://)(?:[^/:@]*:)?{_MASK}@|\?(?:[^=&]*=?{_MASK}&?)+$")
_HUB_TOKEN = re.compile(r"""(pretrained_options(?:\.|=.*?\b)token\s*[=:]\s*)(?!['"\s]*\$\{)[^,}\s]+""")
_SOME_SERVER = "any://server"


def redact_config(config: Any) -> Any:
    """An unresolved config, in plain values, with each URL redacted and without a token for the Hub."""

    def without_token(keys: tuple[Any, ...], text: str) -> str | None:
        return None if keys[-2:] == ("pretrained_options", "token") and not re.fullmatch(_INTERPOLATION, text) else text

    return redact_urls(map_texts(config, without_token), _redact_value)


def redact_text(text: str) -> str:
    """An override or a message, with each URL and each token for the Hub redacted."""

    def redact(found: re.Match[str]) -> str:
        return f"{found[1]}{_redact_value(found[2])}{found[1]}" if found[1] else _redact_value(found[0])

    return _URL_IN_TEXT.sub(redact, _HUB_TOKEN.sub(r"\1REDACTED", text))


def save_config(config: DictConfig, path: Path) -> None:
    """Write a config that gives the same values when it is loaded. All is resolved but what the environment gave."""
    values = {keys: escaped(value) for keys, _, value, variables in interpolations(config) if not variables}
    settings = map_texts(OmegaConf.to_container(config), lambda keys, text: values.get(keys, text))
    with atomic_write(path) as file:
        file.write_text(CONFIG_HEADER + OmegaConf.to_yaml(redact_config(settings)), encoding="utf-8")


@contextmanager
def withholding_environment(config: DictConfig) -> Iterator[None]:
    """Keep the variables that a config reads out of error messages and of the names in the cache."""
    names = {name for *_, variables in interpolations(config) for name in variables if name in os.environ}
    token = WITHHELD.set({os.environ[name]: f"${{oc.env:{name}}}" for name in names})
    try:
        yield
    finally:
        WITHHELD.reset(token)


@contextmanager
def redacting_hydra() -> Iterator[None]:
    """Hydra has no hook between composing a config and writing it, so the three ways out are wrapped."""
    to_yaml, name_folder = OmegaConf.to_yaml, config_loader_impl.get_overrides_dirname

    def redacted_yaml(config: Any, *, resolve: bool = False, sort_keys: bool = False) -> str:
        """For ``.hydra/``, ``multirun.yaml`` and ``--cfg``."""
        given: Any = OmegaConf.to_container(config, resolve=resolve) if OmegaConf.is_config(config) else config
        kept = map_texts(
            redact_config(given),
            lambda keys, text: redact_text(text) if isinstance(given, list) or keys[0] == "hydra" else text,
        )
        if kept == given:
            return to_yaml(config, resolve=resolve, sort_keys=sort_keys)
        return to_yaml(escaped(kept) if resolve else kept, sort_keys=sort_keys)

    def redacted_folder(overrides: list[Any], **options: Any) -> str:
        """For ``${hydra.job.override_dirname}``."""
        return name_folder([replace(each, input_line=redact_text(each.input_line)) for each in overrides], **options)

    # Hydra prints a failed job's overrides.
    overrides = property(
        lambda job: vars(job).get("overrides"),
        lambda job, typed: vars(job).update(overrides=typed and list(map(redact_text, typed))),
    )
    with (
        patch.object(OmegaConf, "to_yaml", staticmethod(redacted_yaml)),
        patch.object(config_loader_impl, "get_overrides_dirname", redacted_folder),
        patch.object(JobReturn, "overrides", overrides),
    ):
        yield


def _redact_value(text: str) -> str:
    """A URL whose password or query is made of interpolations stays whole, since it holds no secret itself."""
    if "${" not in text:
        return redacted(text)
    parts: list[str] = []

    def mask(found: re.Match[str]) -> str:
        parts.append("${" + redact_text(found[0][2:-1]) + "}")  # a default may be a URL too
        return f"\0{len(parts) - 1}\0"

    url = re.sub(_INTERPOLATION, mask, text.replace("\0", ""))
    server = _SOME_SERVER if url.startswith("\0") else ""
    if redacted(literal := server + _INTERPOLATED_SECRETS.sub("", url)) != literal:
        url = redacted(server + url).removeprefix(server)
    return re.sub(_MASK, lambda found: parts[int(found[1])], url)
