"""How much each class weighs in the loss."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from lightning_text_buckets.common.arguments import number_above
from lightning_text_buckets.core.labels.classes import declared_classes, spelled_value
from lightning_text_buckets.store.ragged import Array

GivenWeights = Literal["balanced"] | Mapping[Any, float] | None


class ClassWeights:
    """Weights that the user gave by name, or that balance the classes of the training rows.

    Attributes:
        given: ``"balanced"``, or the weights by name.
        balanced: The balancing weight of each class, once it is learned or restored.
    """

    def __init__(self, given: Literal["balanced"] | Mapping[Any, float]) -> None:
        self.given: str | dict[str, float] = "balanced"
        self.balanced: dict[str, float] | None = None
        if isinstance(given, Mapping) and given:
            weights = [number_above(f"class_weights[{name!r}]", weight, 0) for name, weight in given.items()]
            self.given = dict(zip(declared_classes(list(given)), weights, strict=True))
        elif not isinstance(given, str) or given != "balanced":
            raise ValueError(f"class_weights must be 'balanced' or a mapping from class to weight, got {given!r}")

    @property
    def needs_counts(self) -> bool:
        return self.given == "balanced" and self.balanced is None

    def balance(self, classes: Sequence[str], totals: Array) -> None:
        """Give each class that has rows the same total, and keep the mean weight of a row."""
        weights = np.divide(totals.sum(), totals * np.count_nonzero(totals), np.ones(len(totals)), where=totals > 0)
        self.balanced = dict(zip(classes, weights.tolist(), strict=True))

    def of(self, classes: Sequence[str]) -> Array:
        """The weight of each class number. A class that is not named weighs 1."""
        named = self.given if isinstance(self.given, dict) else self.balanced or {}
        numbers = {spelled_value(name): number for number, name in enumerate(classes)}
        numbers |= {name: number for number, name in enumerate(classes)}
        weights = np.ones(len(classes), np.float32)
        for name, weight in named.items():
            if (number := numbers.get(name, numbers.get(spelled_value(name)))) is None:
                raise ValueError(f"class_weights names {name!r}, which is none of the classes {list(classes)!r:.200}")
            weights[number] = weight
        return weights
