"""Scores for classes and for numbers, as scikit-learn and SciPy compute them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef


class ClassCounts(NamedTuple):
    """For each class number, how often it was rightly predicted, predicted, and true.

    Attributes:
        pairs: Where a row or word has one class, each true and predicted class that met, as ``[pairs, 2]``.
        pair_counts: How often each pair did.
    """

    hits: Tensor
    predicted: Tensor
    true: Tensor
    pairs: Tensor | None = None
    pair_counts: Tensor | None = None

    @classmethod
    def of(cls, predicted: Tensor, true: Tensor) -> "ClassCounts":
        """From one class number for each row or word."""
        size = len(torch.cat([predicted, true]).bincount())
        pairs, pair_counts = (true * size + predicted).unique(return_counts=True)
        hits, chosen, totals = (each.bincount(minlength=size) for each in (true[predicted == true], predicted, true))
        return cls(hits, chosen, totals, torch.stack([pairs // size, pairs % size], 1), pair_counts)

    def accuracy(self) -> float:
        return int(self.hits.sum()) / max(int(self.true.sum()), 1)

    def micro_f1(self) -> float:
        return 2 * int(self.hits.sum()) / max(int((self.predicted + self.true).sum()), 1)

    def macro_f1(self) -> float:
        """A class that is neither true nor predicted has no F1, and is left out."""
        return (2 * self.hits.double() / (self.predicted + self.true)).nanmean().nan_to_num().item()


def correlations(predicted: Tensor, true: Tensor) -> dict[str, float]:
    """Both are 0 where either side is constant."""
    is_constant = predicted.max() == predicted.min() or true.max() == true.min()
    found = {"pearson": pearson_corrcoef, "spearman": spearman_corrcoef}
    if predicted.isnan().any():  # ranks would give a model that has diverged a score
        return dict.fromkeys(found, torch.nan)
    return {name: 0.0 if is_constant else of(predicted.double(), true.double()).item() for name, of in found.items()}
