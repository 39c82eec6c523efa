"""A task's options as plain values. The cache's key and a checkpoint's settings are derived from them here."""

import inspect
import json
import os
import re
import sysconfig
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from lightning_text_buckets.common.plain import digest, plain
from lightning_text_buckets.core.field import Field, fixed_texts
from lightning_text_buckets.core.template import Template

# As a dataclass field's metadata: the option only says what would otherwise be learned, and counts as that.
LEARNED = {"encodes": False, "compared": False}
# As a dataclass field's metadata: `encode` does not read the option, so changing it tokenizes nothing.
NOT_ENCODED = {"encodes": False}

_PLAIN = (str, int, float, list, type(None))
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), f"{Path(__file__).parents[1]}{os.sep}")


def options_of(task: Any, only: str | None = None) -> dict[str, Any]:
    """The fields of a dataclass, as a config would give them; with ``only``, but for those whose metadata denies it."""
    names = [each.name for each in fields(task) if each.metadata.get(only, True)]
    return {name: _described(getattr(task, name), f"{type(task).__name__}.{name}") for name in names}


def cache_key(task: Any) -> list[str]:
    """All that a task adds to its text: its class, the code of its methods, and its options in their order."""
    cls: type = type(task)
    return [cls.__qualname__, _code_digest(cls), json.dumps(options_of(task, "encodes"))]


def templates_of(task: Any) -> dict[str, Any]:
    """For each text that training reads through a ``Template``, the fixed text around its columns."""
    given = {each.name: getattr(task, each.name) for each in fields(task)}
    given |= {name: each for name, each in task.token_fields.items() if each.column is not None}
    texts = {name: given.get(name) for name, wanted in task.columns("train").items() if wanted.required}
    return {name: fixed for name, text in texts.items() if (fixed := fixed_texts(list(_texts_in(text))))}


def _texts_in(option: Any) -> Iterator[Any]:
    for each in option if isinstance(option, tuple | list) else [option]:
        column = each.column if isinstance(each, Field) else each
        yield column if isinstance(column, Template) else None


def _described(value: Any, name: str) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return options_of(value)
    if isinstance(value, Mapping):
        return {_described(key, name): _described(item, name) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted((_described(item, name) for item in value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_described(item, name) for item in value]
    if isinstance(value := os.fspath(value) if isinstance(value, os.PathLike) else plain(value), _PLAIN):
        return value
    raise ValueError(
        f"{name} is a {type(value).__name__}, but a task's options are the key of the cache and are saved in "
        "checkpoints, so they must be numbers, text, or lists, dicts and dataclasses of those. Make a function a method"
    )


@cache
def _code_digest(cls: type) -> str:
    """Covers the methods and the constants of a class, and the functions and constants of the user's that they name."""
    parts, seen = list[str](), set[Any]()
    for name, member in (item for base in cls.__mro__ for item in vars(base).items()):
        if isinstance(member, (*_PLAIN, tuple, dict)) and not name.startswith("__"):
            parts.append(f"{name}={member!r}")
        parts += _sources(getattr(member, "fget", None) or getattr(member, "func", member), seen)
    return digest(parts)


def _sources(function: Any, seen: set[Any]) -> Iterator[str]:
    with suppress(OSError, TypeError):  # it is no function, or was generated
        yield inspect.getsource(function)
    function = inspect.unwrap(function) if callable(function) else None
    if not inspect.isfunction(function) or function in seen or _is_installed(function):
        return
    seen.add(function)
    for name in _names_in(function.__code__):
        if isinstance(named := function.__globals__.get(name), str | int | float | re.Pattern):
            yield f"{name}={getattr(named, 'pattern', named)!r}"
        elif callable(named) and inspect.isfunction(named := inspect.unwrap(named)) and not _is_installed(named):
            yield from _sources(named, seen)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_in(inner))


def _is_installed(function: Any) -> bool:
    """Whether it is a library's or ours, and so is not what a user edits."""
    return function.__code__.co_filename.startswith(_LIBRARIES)
