"""Policies as plain data, for checkpoints. Every later release must read what this writes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_text_buckets.common.plain import plain

from .buckets import Buckets
from .fixed_size import FixedSize
from .max_tokens import MaxTokens
from .no_repeats import NoRepeats
from .packed import Packed
from .policy import BatchingPolicy
from .sorted_pool import SortedPool

_VERSION = 1
_MOST_ITEMS = 10_000  # a longer list is data about the rows, and too large for a checkpoint
BUILT_IN: dict[str, type[BatchingPolicy]] = {
    policy.__name__: policy for policy in (MaxTokens, Buckets, SortedPool, FixedSize, Packed, NoRepeats)
}


def describe_policy(policy: BatchingPolicy) -> dict[str, Any]:
    """A policy's name and options in JSON's types.

    Of a user's policy, only a dataclass has options to describe, and only those that are plain data.
    """
    options = None
    if dataclasses.is_dataclass(policy):
        described = (field.name for field in dataclasses.fields(policy) if _is_described(policy, field))
        given = {name: getattr(policy, name) for name in described}
        options = {name: plain(value) for name, value in given.items() if _is_plain_option(value)}
    return {"version": _VERSION, "name": _name_of(type(policy)), "options": options}


def restore_policy(description: Mapping[str, Any], like: BatchingPolicy | None = None) -> BatchingPolicy | None:
    """The policy that was described, or `None` if it cannot be rebuilt.

    Nothing is imported by name. A user's policy is rebuilt only from `like`, a dataclass of the same class,
    which also supplies the options that were not plain data.
    """
    name, options = description["name"], description["options"]
    if description["version"] > _VERSION or options is None:
        return None
    try:
        if name in BUILT_IN:
            return BUILT_IN[name](**options)
        if dataclasses.is_dataclass(like) and name == _name_of(type(like)):
            current = describe_policy(like)["options"]
            changed = {key: value for key, value in options.items() if (key, value) not in current.items()}
            return dataclasses.replace(like, **changed)
    except (TypeError, ValueError):  # the class no longer takes these options
        pass
    return None


def _is_described(policy: object, field: dataclasses.Field[Any]) -> bool:
    """An option that is left out while it is off leaves a policy equal to what was saved without that option."""
    return field.init and not (field.metadata.get("described_if_set") and getattr(policy, field.name) == field.default)


def _name_of(policy: type) -> str:
    return policy.__name__ if policy in BUILT_IN.values() else f"custom:{policy.__qualname__}"


def _is_plain_option(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(type(key) is str and _is_plain_option(item) for key, item in value.items())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return len(value) <= _MOST_ITEMS and all(map(_is_plain_option, value))
    return type(value.item() if isinstance(value, np.generic) else value) in (bool, int, float, str, type(None))
