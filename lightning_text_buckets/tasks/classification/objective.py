"""What a model learns of a row: one class, any number of classes, or a score."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.core.objective import Network, Objective, Results, SmoothedObjective
from lightning_text_buckets.loading.batch import Batch, widened
from lightning_text_buckets.tasks.classification.metrics import ClassCounts, correlations

# What tells a pipeline of transformers how to read the logits.
_SOFTMAX, _SIGMOID, _NUMBER = "single_label_classification", "multi_label_classification", "regression"


@dataclass(frozen=True)
class RowObjective(Objective):
    auto_class = "AutoModelForSequenceClassification"
    logits_per = "row"
    problem_type: ClassVar[str]

    def export(self, net: Any, tokenizer: Any, folder: Path) -> None:
        is_one_logit = self.has_classes and net.config.num_labels == 1
        net.config.problem_type = _SIGMOID if is_one_logit else self.problem_type
        super().export(net, tokenizer, folder)

    @classmethod
    def fits_config(cls, config: Any) -> bool:
        if hasattr(config, "negative_label"):  # one logit, for two classes
            return cls.problem_type == _SOFTMAX
        return cls.problem_type == (config.problem_type or (_SOFTMAX if config.num_labels > 1 else _NUMBER))


@dataclass(frozen=True)
class Multiclass(RowObjective, SmoothedObjective):
    """Logs ``accuracy`` and ``macro_f1``."""

    name = "multiclass"
    head = "class"
    problem_type = _SOFTMAX

    def probabilities(self, net: Network, batch: Batch) -> Tensor:
        return widened(net.logits_for(batch)).softmax(-1)

    def metrics(self, results: Results) -> dict[str, Any]:
        counts = ClassCounts.of(results.predictions, results.references)
        return {"accuracy": counts.accuracy(), "macro_f1": counts.macro_f1(), "class_counts": counts}


@dataclass(frozen=True)
class Multilabel(RowObjective, SmoothedObjective):
    """Logs ``micro_f1`` and ``macro_f1``."""

    name = "multilabel"
    head = "classes"
    problem_type = _SIGMOID

    def loss(self, net: Network, batch: Batch) -> Tensor:
        logits, smoothing = widened(net.logits_for(batch)), self.label_smoothing * net.training
        labels = batch["labels"].to(logits) * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    def predict(self, net: Network, batch: Batch) -> Tensor:
        return net.logits_for(batch) > 0

    def probabilities(self, net: Network, batch: Batch) -> Tensor:
        return widened(net.logits_for(batch)).sigmoid()

    def compare(self, net: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        """Counts by class, since rows times classes could fill the memory: hits and predictions, and true labels."""
        predicted, true = self.predict(net, batch)[batch.row_mask], batch["labels"][batch.row_mask].bool()
        return torch.stack([predicted & true, predicted]).sum(1)[None], true.sum(0)[None]

    def metrics(self, results: Results) -> dict[str, Any]:
        hits, predicted = results.predictions.sum(0)
        counts = ClassCounts(hits, predicted, results.references.sum(0))
        return {"micro_f1": counts.micro_f1(), "macro_f1": counts.macro_f1(), "class_counts": counts}


@dataclass(frozen=True)
class Regression(RowObjective):
    """The loss is the squared error. Logs ``pearson`` and ``spearman``."""

    name = "regression"
    head = "score"
    problem_type = _NUMBER

    def loss(self, net: Network, batch: Batch) -> Tensor:
        return (widened(net.logits_for(batch))[:, 0] - batch["labels"]).square()

    def predict(self, net: Network, batch: Batch) -> Tensor:
        return net.logits_for(batch)[:, 0].float()

    def compare(self, net: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.predict(net, batch)[batch.row_mask], batch["labels"][batch.row_mask].float()

    def metrics(self, results: Results) -> dict[str, Any]:
        return correlations(results.predictions, results.references)
