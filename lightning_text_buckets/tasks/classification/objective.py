"""What a model learns of a row: one class, any number of classes, or a score."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.core.objective import Network, Objective, Results, SmoothedObjective
from lightning_text_buckets.core.parts import parts_of
from lightning_text_buckets.loading.batch import Batch, widened
from lightning_text_buckets.tasks.classification.metrics import ClassCounts, correlations

# What tells a pipeline of transformers how to read the logits.
_SOFTMAX, _SIGMOID, _NUMBER = "single_label_classification", "multi_label_classification", "regression"


@dataclass(frozen=True)
class RowObjective(Objective):
    """For windows, ``predict`` gives what they are merged by, and the metrics are those of whole documents."""

    auto_class = "AutoModelForSequenceClassification"
    logits_per = "row"
    problem_type: ClassVar[str]

    def predict(self, net: Network, batch: Batch) -> Tensor:
        if "windows" in batch.side and self.has_classes:
            return self.probabilities(net, batch)
        return self._choose(net.logits_for(batch), 0)

    def compare(self, net: Network, batch: Batch) -> tuple[Any, Any]:
        predicted, true = self.predict(net, batch)[batch.row_mask], batch["labels"][batch.row_mask]
        return (parts_of(batch, predicted), true.tolist()) if "windows" in batch.side else self._kept(predicted, true)

    def _choose(self, outputs: Tensor, threshold: float) -> Tensor:
        """The prediction of each row, from logits or probabilities. A label is chosen above ``threshold``."""
        raise NotImplementedError

    def _kept(self, predicted: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
        """What the metrics need of some rows."""
        return predicted, true

    def _compared(self, results: Results) -> tuple[Tensor, Tensor]:
        """`_kept` for the whole split. Documents that were merged from windows come as lists."""
        if not isinstance(results.predictions, list):
            return results.predictions, results.references
        merged = torch.tensor(results.predictions)
        return self._kept(self._choose(merged, 0.5) if self.has_classes else merged, torch.tensor(results.references))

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
        counts = ClassCounts.of(*self._compared(results))
        return {"accuracy": counts.accuracy(), "macro_f1": counts.macro_f1(), "class_counts": counts}

    def _choose(self, outputs: Tensor, threshold: float) -> Tensor:
        return outputs.argmax(-1)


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

    def probabilities(self, net: Network, batch: Batch) -> Tensor:
        return widened(net.logits_for(batch)).sigmoid()

    def metrics(self, results: Results) -> dict[str, Any]:
        (hits, predicted), true = (each.sum(0) for each in self._compared(results))
        counts = ClassCounts(hits, predicted, true)
        return {"micro_f1": counts.micro_f1(), "macro_f1": counts.macro_f1(), "class_counts": counts}

    def _choose(self, outputs: Tensor, threshold: float) -> Tensor:
        return outputs > threshold

    def _kept(self, predicted: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
        """Counts by class, since rows times classes could fill the memory: hits and predictions, and true labels."""
        return torch.stack([predicted & true.bool(), predicted]).sum(1)[None], true.bool().sum(0)[None]


@dataclass(frozen=True)
class Regression(RowObjective):
    """The loss is the squared error. Logs ``pearson`` and ``spearman``."""

    name = "regression"
    head = "score"
    problem_type = _NUMBER

    def loss(self, net: Network, batch: Batch) -> Tensor:
        return (widened(net.logits_for(batch))[:, 0] - batch["labels"]).square()

    def metrics(self, results: Results) -> dict[str, Any]:
        return correlations(*(each.float() for each in self._compared(results)))

    def _choose(self, outputs: Tensor, threshold: float) -> Tensor:
        return outputs[:, 0].float()
