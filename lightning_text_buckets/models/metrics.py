"""The losses, predictions and metrics of the reference models."""

import warnings
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import sacrebleu
import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional import accuracy, pearson_corrcoef

from lightning_text_buckets.arguments import one_of
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.tasks.labels import LabelKind
from lightning_text_buckets.tokens.splitters import UNSPACED

_NOTABLE_SHARE = 0.25  # of the references' characters, in scripts without spaces
_LONGEST_MEAN_WORD = 3  # characters; Chinese or Japanese that has been cut into words stays below it


class Outcome(NamedTuple):
    """What a model made of the real rows of one batch. ``loss`` is the sum over its ``targets``."""

    loss: float
    targets: int
    predicted: Any
    expected: Any


def class_loss(kind: LabelKind, logits: Tensor, batch: Batch) -> Tensor:
    """The loss, added up over the real rows."""
    logits, labels = _widened(logits), batch["labels"]
    if kind == "multiclass":
        losses = F.cross_entropy(logits, labels, reduction="none")
    elif kind == "multilabel":
        losses = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none").mean(1)
    else:
        losses = (logits[:, 0] - labels).square()
    return (losses * batch.row_mask).sum()


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss, added up over the labels that are not -100."""
    return _widened(F.cross_entropy(logits, labels, reduction="none")).sum()


def _widened(values: Tensor) -> Tensor:
    """In float32 at least. A batch's summed loss passes 65,504, the largest float16, at some thousand tokens."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def class_predictions(kind: LabelKind, logits: Tensor) -> Tensor:
    """For each row its class number, a truth value for each class, or its score."""
    if kind == "multiclass":
        return logits.argmax(1)
    return logits > 0 if kind == "multilabel" else logits[:, 0].float()


def class_outcome(kind: LabelKind, logits: Tensor, batch: Batch) -> Outcome:
    predicted, labels = (each[batch.row_mask].cpu() for each in (class_predictions(kind, logits), batch["labels"]))
    loss = class_loss(kind, logits, batch).item()
    if kind == "multilabel":  # counts by class, since rows times classes could fill the memory
        labels = labels.bool()
        return Outcome(loss, batch.num_targets, torch.stack([predicted & labels, predicted, labels]).sum(1), None)
    return Outcome(loss, batch.num_targets, predicted, labels.to(predicted.dtype))


def mean_loss(outcomes: Sequence[Outcome]) -> float:
    return sum(each.loss for each in outcomes) / max(sum(each.targets for each in outcomes), 1)


def class_metrics(kind: LabelKind, outcomes: Sequence[Outcome]) -> dict[str, float]:
    if kind == "multilabel":
        hits, chosen, true = torch.stack([each.predicted for each in outcomes]).sum(0).double()
        micro, by_class = 2 * hits.sum() / (chosen + true).sum().clamp(min=1), 2 * hits / (chosen + true).clamp(min=1)
        return {"micro_f1": micro.item(), "macro_f1": by_class.mean().item()}
    predicted, labels = (torch.cat(parts) for parts in zip(*(each[2:] for each in outcomes), strict=True))
    if kind == "multiclass":
        classes = int(max(predicted.max(), labels.max())) + 1
        return {"accuracy": accuracy(predicted, labels, kind, num_classes=classes, validate_args=False).item()}
    varies = predicted.max() > predicted.min() and labels.max() > labels.min()
    return {"pearson": pearson_corrcoef(predicted.double(), labels.double()).item() if varies else 0.0}


def text_metrics(outcomes: Sequence[Outcome], bleu_tokenizer: str | None) -> dict[str, float]:
    if not (texts := [text for each in outcomes for text in each.predicted]):
        return {}
    # None stands in where a row has fewer references than others.
    references: Any = list(zip_longest(*(row for each in outcomes for row in each.expected)))
    if bleu_tokenizer is None and _lack_spaces(references[0]):
        warnings.warn(
            "BLEU finds words by their spaces, and the references are in a script that has none, so the score is "
            "far too low. Give the model bleu_tokenizer='zh' for Chinese, 'ja-mecab' for Japanese, or 'char' for "
            "any script. '13a' keeps this score.",
            stacklevel=2,
        )
    return {"bleu": sacrebleu.corpus_bleu(texts, references, force=True, tokenize=bleu_tokenizer).score}


def check_bleu_tokenizer(name: str | None) -> None:
    one_of("bleu_tokenizer", name, (None, *sacrebleu.BLEU.TOKENIZERS))


def _lack_spaces(texts: Sequence[str]) -> bool:
    column = pa.array(texts, pa.string())
    characters, unspaced, runs = (
        pc.sum(pc.count_substring_regex(column, pattern)).as_py()
        for pattern in (r"\S", f"[{UNSPACED}]", f"[{UNSPACED}]\\S*")
    )
    return unspaced > _NOTABLE_SHARE * characters and unspaced > _LONGEST_MEAN_WORD * runs
