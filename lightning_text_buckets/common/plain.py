"""Plain values: those of JSON, which are all that ``torch.load(weights_only=True)`` is sure to accept."""

import json
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import xxhash


def plain(value: Any) -> Any:
    """A copy with lists and dicts in place of arrays, tensors and other containers. Other objects stay as they are."""
    if isinstance(value, Enum) and isinstance(value, str | int):
        return value.value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def digest(value: Any) -> str:
    """A hash of plain values that does not depend on the order of keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
