"""One prediction for a document, from those for its windows."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_text_buckets.store.ragged import Array

_ROUNDING = 0.02  # of a sum of probabilities in half precision


def merge_windows(values: Sequence[Any], kind: str) -> Any:
    """Scores and logits are averaged, and each of several labels takes the window that is surest of it.

    A class's number or name, which says nothing of how sure a window is, goes by the majority.
    """
    if isinstance(values[0], dict):
        return {key: merge_windows([each[key] for each in values], kind) for key in values[0]}
    found = np.asarray(values)
    if kind == "multilabel" and found.dtype.kind in "bif":
        return found.max(0).tolist()
    if found.dtype.kind != "f":
        votes = Counter(map(repr, values))
        return min(values, key=lambda value: (-votes[repr(value)], repr(value)))
    return (_mean_of_logits(found) if kind == "multiclass" and _are_probabilities(found) else _mean(found)).tolist()


def _mean(values: Array) -> Array:
    """Sorted first, so that its rounding does not depend on the batches and ranks that the windows were in."""
    return np.sort(values, axis=0).mean(0)


def _are_probabilities(values: Array) -> bool:
    return values.ndim == 2 and bool((values >= 0).all() and (abs(values.sum(1) - 1) <= _ROUNDING).all())


def _mean_of_logits(probabilities: Array) -> Array:
    """As probabilities. One window that is sure outweighs many that are not, as it would not in their plain mean."""
    logits = _mean(np.log(probabilities.clip(np.finfo(np.float32).tiny)))
    return (odds := np.exp(logits - logits.max())) / odds.sum()
