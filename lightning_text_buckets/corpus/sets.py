"""Several corpora as one split."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any


@dataclass(frozen=True)
class Mix:
    """Several named corpora to train on together.

    A corpus's share of the rows is proportional to its weight, or without weights to its size, raised
    to the power ``1 / temperature``.

    Args:
        corpora: A split for each name.
        weights: A positive number for each name, or a sequence in the order of the names.
        temperature: 1 keeps the proportions; higher values move them towards equal shares.
    """

    corpora: Mapping[str, Any]
    _: KW_ONLY
    weights: Mapping[str, float] | Sequence[float] | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "corpora", _named_splits("Mix", self.corpora))
        if not _is_positive(self.temperature):
            raise ValueError(f"temperature must be a positive number, got {self.temperature!r}")
        if self.weights is None:
            return
        names = list(self.corpora)
        by_name = isinstance(self.weights, Mapping)
        if len(self.weights) != len(names) or (by_name and set(self.weights) != set(names)):
            raise ValueError(f"weights must have one number for each of {names}, got {self.weights!r}")
        weights = [self.weights[name] for name in names] if isinstance(self.weights, Mapping) else self.weights
        if not all(map(_is_positive, weights)):
            raise ValueError(f"weights must be positive numbers, got {self.weights!r}")
        object.__setattr__(self, "weights", tuple(map(float, weights)))

    def shares(self, sizes: Sequence[int] | None) -> list[float]:
        """Each corpus's share of the rows. ``sizes`` may be None where there are weights."""
        weights = self.weights or sizes
        if not isinstance(weights, Sequence):
            raise ValueError(
                "a streamed Mix needs weights, since counting its corpora takes a pass over the data; "
                "to use a temperature, give their sizes as the weights"
            )
        scaled = [(weight / max(weights)) ** (1 / self.temperature) for weight in weights]
        return [weight / sum(scaled) for weight in scaled]


@dataclass(frozen=True)
class NamedSets:
    """Several named corpora to evaluate on apart: one loader for each, in the order given.

    Args:
        corpora: A split for each name, as in ``{"news": "news.csv", "chat": "chat.csv"}``.
    """

    corpora: Mapping[str, Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "corpora", _named_splits("NamedSets", self.corpora))


def _named_splits(owner: str, corpora: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(corpora, Mapping) or not corpora:
        raise ValueError(f"{owner} takes a mapping from name to split with at least one entry, got {corpora!r}")
    return {str(name): split for name, split in corpora.items()}


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf
