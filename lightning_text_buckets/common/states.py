"""What is said about a saved state that cannot be used as it is."""

import warnings
from collections.abc import Mapping
from typing import Any


def check_version(state: Mapping[str, Any], newest: int, what: str) -> None:
    """Refuse a state that this release cannot have understood."""
    version = state.get("version")
    if not isinstance(version, int):
        raise ValueError(f"this is not a {what} of lightning-text-buckets: it has no version")
    if version > newest:
        raise ValueError(
            f"Upgrade lightning-text-buckets: this {what} has version {version}, and without an upgrade only "
            f"versions up to {newest} can be read."
        )


def warn_of_other_batches(of_what: str, what_repeats: str, *, text_may_differ: bool = False) -> None:
    edited = "its text was edited, or " if text_may_differ else ""
    warnings.warn(
        f"The batches of {of_what} are not those that the state was saved with ({edited}another release of "
        f"lightning-text-buckets or NumPy plans differently), so {what_repeats} starts again.",
        stacklevel=3,
    )
