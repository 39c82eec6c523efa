"""Resolving a config's values exactly once, and knowing which of them come from the environment."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

Keys = tuple[Any, ...]  # the way from the top of a config to one value

# It opens an interpolation if the backslashes before it are even in number.
OPENING = re.compile(r"(\\*)\$\{")


def resolved(node: Any) -> Any:
    """A config in plain values. It raises for a value that is missing, or that refers to one."""
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def escaped(value: Any) -> Any:
    """Plain values, written so that a config gives them back as they are."""
    return map_texts(value, lambda _, text: OPENING.sub(r"\1\1\\${", text))


def unescaped(text: str) -> str:
    """The text that ``escaped`` was given. An interpolation stays as it is."""
    return OPENING.sub(lambda found: found[1][: len(found[1]) // 2] + "${", text)


def map_texts(value: Any, change: Callable[[Keys, str], Any], keys: Keys = ()) -> Any:
    """A copy of nested dicts and lists, with each string changed."""
    if isinstance(value, dict):
        return {key: map_texts(item, change, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change, (*keys, place)) for place, item in enumerate(value)]
    return change(keys, value) if isinstance(value, str) else value


def interpolations(config: DictConfig) -> Iterator[tuple[Keys, str, Any, list[str]]]:
    """Each interpolation that resolves: its keys, its text, its value, and the environment variables that it read."""
    found: dict[Keys, str] = {}
    map_texts(OmegaConf.to_container(config), lambda keys, text: "${" in text and found.setdefault(keys, text))
    for keys, text in found.items():
        node: Any = config
        try:
            with _noting_variables() as variables:
                for key in keys:
                    node = node[key]
                value = resolved(node)
        except OmegaConfBaseException:  # a split that is not needed may refer to a variable that is not set
            continue
        yield keys, text, value, variables


@contextmanager
def _noting_variables() -> Iterator[list[str]]:
    names: list[str] = []

    def env(name: str, *default: Any) -> str | None:
        names.append(name)
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        yield names
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
