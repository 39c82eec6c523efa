"""What is said about a saved state that cannot be used as it is."""

import os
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


def refuse_other_batches(of_what: str, what_repeats: str, *, text_may_differ: bool = False) -> None:
    """Raise, since the rows that were seen are unknown, unless the user has chosen to see them again."""
    edited = "its text was edited, or " if text_may_differ else ""
    fault = (
        f"The batches of {of_what} are not those that the state was saved with ({edited}the policy, or the release of "
        "lightning-text-buckets or NumPy, plans differently)"
    )
    if os.environ.get("LTB_REPEAT_ROWS") != "1":
        raise ValueError(
            f"{fault}, so it is unknown which rows are left. Restore what has changed, or resume from the end of an "
            f"epoch. Or set LTB_REPEAT_ROWS=1 in the environment, and {what_repeats} starts again."
        )
    warnings.warn(f"{fault}, so {what_repeats} starts again.", stacklevel=3)
