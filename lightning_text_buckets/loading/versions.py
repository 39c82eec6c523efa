"""The version check that every saved state goes through."""

from collections.abc import Mapping
from typing import Any


def check_version(state: Mapping[str, Any], newest: int, what: str) -> None:
    """Refuse a state that this release cannot have understood."""
    version = state.get("version")
    if not isinstance(version, int):
        raise ValueError(f"this is not a {what} of lightning-text-buckets: it has no version")
    if version > newest:
        raise ValueError(
            f"this {what} has version {version}, and this release reads up to {newest}: upgrade lightning-text-buckets"
        )
