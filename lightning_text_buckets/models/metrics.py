"""The loss over tokens, and what a batch adds to the metrics."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, widened

_LARGEST_EXPONENT = 88  # whose power still fits the float32 in which Lightning logs


class Outcome(NamedTuple):
    """What a model made of the real rows of one batch. ``loss`` is the weighted sum over targets of this ``weight``."""

    loss: float
    weight: float
    predicted: Any
    expected: Any
    rows_at_limit: int = 0


def scored_labels(batch: Batch, *, causal: bool = False) -> Tensor:
    """Which labels add a term to the loss. In a causal model nothing comes before the first to predict it."""
    scored = batch["labels"] != IGNORED_LABEL
    if causal:
        scored[:, 0] = False
    return scored


def token_loss(logits: Tensor, scored: Tensor, batch: Batch) -> Tensor:
    """The weighted sum of the losses, from ``[labels, vocabulary]`` logits for the ``scored`` labels alone."""
    losses = widened(F.cross_entropy(logits, batch["labels"][scored], reduction="none"))
    return batch.weighted_sum(losses.new_zeros(scored.shape).masked_scatter(scored, losses))


def mean_loss(outcomes: Sequence[Outcome]) -> float:
    return sum(each.loss for each in outcomes) / (sum(each.weight for each in outcomes) or 1)


def perplexity(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {"perplexity": math.exp(min(mean_loss(outcomes), _LARGEST_EXPONENT))}
