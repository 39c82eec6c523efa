"""The loss, the predictions and the metrics of a model that classifies rows or words."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef

from lightning_text_buckets.core.labels.labels import LabelKind
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, widened
from lightning_text_buckets.models.entities import entity_metrics
from lightning_text_buckets.models.metrics import Outcome

ClassTask = LabelKind | Literal["token_classification"]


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


def summed_loss(task: ClassTask, logits: Tensor, batch: Batch) -> Tensor:
    logits, labels = widened(logits), batch["labels"]
    if task == "multilabel":
        losses = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
    elif task == "regression":
        losses = (logits[:, 0] - labels).square()
    else:
        losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape)
    return batch.weighted_sum(losses)


def predictions(task: ClassTask, logits: Tensor) -> Tensor:
    """For each row its class number, a truth value for each class, its score, or a class number for each token."""
    if task == "regression":
        return logits[:, 0].float()
    return logits > 0 if task == "multilabel" else logits.argmax(-1)


def probabilities(task: ClassTask, logits: Tensor) -> Tensor:
    return widened(logits).sigmoid() if task == "multilabel" else widened(logits).softmax(-1)


def outcome(task: ClassTask, logits: Tensor, batch: Batch) -> Outcome:
    loss = summed_loss(task, logits, batch).item(), batch.total_weight
    if task == "token_classification":
        return Outcome(*loss, *_tagged_words(predictions(task, logits), batch))
    predicted, labels = (each[batch.row_mask].cpu() for each in (predictions(task, logits), batch["labels"]))
    if task == "multilabel":  # counts by class, since rows times classes could fill the memory
        labels = labels.bool()
        return Outcome(*loss, torch.stack([predicted & labels, predicted, labels]).sum(1), None)
    return Outcome(*loss, predicted, labels.to(predicted.dtype))


def _tagged_words(predicted: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The predicted class of each word; and its true class, its sentence's number and its own, as ``[words, 3]``."""
    assert batch.word_ids is not None
    by_token = predicted, batch["labels"], batch.word_ids, batch["labels"] != IGNORED_LABEL
    predicted, labels, words, is_first = (batch.unpack(each)[: batch.num_rows].cpu() for each in by_token)
    sentences = batch.indices[:, None].expand_as(labels)
    return predicted[is_first], torch.stack([labels, sentences, words], -1)[is_first]


def metrics(task: ClassTask, outcomes: Sequence[Outcome], tags: Sequence[str] | None) -> dict[str, float]:
    if task == "multilabel":
        hits, chosen, true = (each.double() for each in count_classes(task, outcomes)[:3])
        micro = 2 * hits.sum() / (chosen + true).sum().clamp(min=1)
        macro = (2 * hits / (chosen + true)).nanmean()  # a class that is neither true nor predicted has no F1
        return {"micro_f1": micro.item(), "macro_f1": macro.nan_to_num().item()}
    predicted, expected = _joined(outcomes)
    if task == "regression":
        varies = predicted.max() > predicted.min() and expected.max() > expected.min()
        found = {"pearson": pearson_corrcoef, "spearman": spearman_corrcoef}
        return {name: of(predicted.double(), expected.double()).item() if varies else 0.0 for name, of in found.items()}
    if task == "token_classification":
        labels, sentences, words = expected.numpy().T
        right = {"accuracy": (predicted == expected[:, 0]).double().mean().item()}
        return right | entity_metrics(tags or [], predicted.numpy(), labels, sentences, words)
    hits, chosen, true = (each.double() for each in count_classes(task, outcomes)[:3])
    return {"accuracy": (hits.sum() / true.sum()).item(), "macro_f1": (2 * hits / (chosen + true)).nanmean().item()}


def count_classes(task: ClassTask, outcomes: Sequence[Outcome]) -> ClassCounts:
    if task == "multilabel":
        return ClassCounts(*torch.stack([each.predicted for each in outcomes]).sum(0))
    predicted, true = _joined(outcomes)
    true = true[:, 0] if task == "token_classification" else true
    size = len(torch.cat([predicted, true]).bincount())
    pairs, pair_counts = (true * size + predicted).unique(return_counts=True)
    hits, chosen, totals = (each.bincount(minlength=size) for each in (true[predicted == true], predicted, true))
    return ClassCounts(hits, chosen, totals, torch.stack([pairs // size, pairs % size], 1), pair_counts)


def _joined(outcomes: Sequence[Outcome]) -> tuple[Tensor, Tensor]:
    return torch.cat([each.predicted for each in outcomes]), torch.cat([each.expected for each in outcomes])
