"""The probabilities that a model gives its classes."""

from typing import Any

import numpy as np

from lightning_text_buckets.store.ragged import Array

_ROUNDING = 0.02  # enough for half precision


def checked_probabilities(values: Any, shape: tuple[int, ...], *, add_up: bool) -> Array:
    """Refuse logits, and anything else that would be written as a probability and is none."""
    found = np.asarray(values)
    is_valid = found.shape == shape and found.dtype.kind == "f" and ((found >= 0) & (found <= 1)).all()
    if not is_valid or (add_up and (abs(found.sum(-1) - 1) > _ROUNDING).any()):
        raise ValueError(
            f"With scores, predict_step must return a probability for each of the {shape[-1]} classes, as "
            f"{'softmax' if add_up else 'sigmoid'} gives them, but it returned {values!r:.80} for a row"
        )
    return found
