"""Scores a whole split at once, so that neither batches nor ranks can change its metrics."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_text_buckets.core.objective import Network, Objective, Results
from lightning_text_buckets.core.parts import Part, by_input_row
from lightning_text_buckets.loading.batch import Batch, Places


class Outcome(NamedTuple):
    """What a model made of the real rows of one batch. ``loss`` is the weighted sum over targets of this ``weight``."""

    loss: float
    weight: float
    predictions: Any
    references: Any

    @classmethod
    def of(cls, objective: Objective, net: Network, batch: Batch) -> "Outcome":
        losses, *sides = objective.evaluate(cast(Network, _KeptLogits(net, batch)), batch)
        compared = (each.cpu() if isinstance(each, Tensor) else each for each in sides)
        return cls(batch.weighted_sum(losses).item(), batch.total_weight, *compared)


def joined(outcomes: Sequence[Outcome], classes: Sequence[str] | None, data: Any) -> Results:
    """The outcomes end to end. Predictions that are parts of input rows are merged as the task merges them."""
    losses, weights, *sides = zip(*outcomes, strict=True)
    predictions, references = (
        torch.cat(parts) if isinstance(parts[0], Tensor) else list(itertools.chain(*parts)) for parts in sides
    )
    if isinstance(predictions, list) and predictions and isinstance(predictions[0], Part):
        reference_of = {part.row: each for part, each in zip(predictions, references, strict=True)}
        parts = by_input_row(predictions)
        predictions, references = list(map(data.join_prediction, parts.values())), [reference_of[row] for row in parts]
    return Results(predictions, references, sum(losses) / (sum(weights) or 1), classes, data)


class _KeptLogits:
    """A network that runs once on a batch, though both the loss and the predictions ask for its logits."""

    def __init__(self, net: Network, batch: Batch) -> None:
        self._net, self._batch = net, batch
        self._logits: Tensor | None = None

    def logits_for(self, batch: Batch) -> Tensor:
        if batch is not self._batch:
            return self._net.logits_for(batch)
        if self._logits is None:
            self._logits = self._net.logits_for(batch)
        return self._logits

    def logits_at(self, batch: Batch, places: Places) -> Tensor:
        is_kept = batch is self._batch and self._logits is not None
        return self.logits_for(batch)[places] if is_kept else self._net.logits_at(batch, places)

    def __call__(self, **inputs: Any) -> Any:
        return self._net(**inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._net, name)
