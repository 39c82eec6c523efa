"""How much each class weighs in the loss."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from lightning_text_buckets.common.arguments import number_above
from lightning_text_buckets.core.labels.classes import declared_classes, spelled_value
from lightning_text_buckets.store.ragged import Array

GivenWeights = Literal["balanced"] | Mapping[Any, float] | None


def checked_weights(given: GivenWeights) -> GivenWeights:
    """The user's ``class_weights``, with any classes as the text that labels are read as."""
    if isinstance(given, Mapping) and given:
        weights = [number_above(f"class_weights[{name!r}]", weight, 0) for name, weight in given.items()]
        return dict(zip(declared_classes(list(given)), weights, strict=True))
    if given is not None and (not isinstance(given, str) or given != "balanced"):
        raise ValueError(f"class_weights must be 'balanced' or a mapping from class to weight, got {given!r}")
    return given


def balancing_weights(classes: Sequence[str], totals: Array) -> dict[str, float]:
    """Give each class that has rows the same total, and keep the mean weight of a row."""
    weights = np.divide(totals.sum(), totals * np.count_nonzero(totals), np.ones(len(totals)), where=totals > 0)
    return dict(zip(classes, weights.tolist(), strict=True))


def weights_by_number(named: Mapping[str, float], classes: Sequence[str]) -> Array:
    """The weight of each class number. A class that is not named weighs 1."""
    numbers = {spelled_value(name): number for number, name in enumerate(classes)}
    numbers |= {name: number for number, name in enumerate(classes)}
    weights = np.ones(len(classes), np.float32)
    for name, weight in named.items():
        if (number := numbers.get(name, numbers.get(spelled_value(name)))) is None:
            raise ValueError(f"class_weights names {name!r}, which is none of the classes {list(classes)!r:.200}")
        weights[number] = weight
    return weights
