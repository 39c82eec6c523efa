"""The rows of the training split that are set aside to validate on."""

from dataclasses import dataclass

import numpy as np

from lightning_text_buckets.arguments import store_checked, whole_number
from lightning_text_buckets.batching.arrays import stable_generator
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array


@dataclass(frozen=True)
class Holdout:
    """A seeded share of the rows, to which each stratum gives its part to within one row."""

    fraction: float
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.fraction, float) or not 0 < self.fraction < 1:
            raise ValueError(f"val_fraction must be between 0 and 1, got {self.fraction!r}")
        store_checked(self, whole_number, "seed", 0)

    def mask(self, strata: Array) -> Array:
        """Take evenly spaced rows in order of stratum. Integer strata are classes, and each keeps a training row."""
        shuffled = stable_generator(self.seed).permutation(len(strata))
        order = shuffled[np.argsort(strata[shuffled], kind="stable")]
        size = round(self.fraction * len(strata))
        taken = np.zeros(len(strata), dtype=bool)
        taken[(2 * np.arange(size) + 1) * len(strata) // max(2 * size, 1)] = True
        if strata.dtype.kind == "i":
            firsts = np.unique(strata[order], return_index=True)[1]
            taken[firsts[np.logical_and.reduceat(taken, firsts)]] = False
        if not taken.any():
            raise CorpusError(f"val_fraction={self.fraction} of {len(strata)} rows leaves none to validate on")
        mask = np.empty_like(taken)
        mask[order] = taken
        return mask
