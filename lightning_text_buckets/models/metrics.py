"""A classifier's loss and predictions, and the metrics of all the reference models."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import sacrebleu
import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional import accuracy, f1_score, pearson_corrcoef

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


def class_loss(task: LabelKind, logits: Tensor, batch: Batch) -> Tensor:
    """The loss, added up over the real rows."""
    labels = batch["labels"]
    if task == "multiclass":
        losses = F.cross_entropy(logits, labels, reduction="none")
    elif task == "multilabel":
        losses = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none").mean(1)
    else:
        losses = (logits[:, 0] - labels).square()
    return (losses * batch.row_mask).sum()


def class_predictions(task: LabelKind, logits: Tensor) -> Tensor:
    """For each row its class number, a truth value for each class, or its score."""
    if task == "multiclass":
        return logits.argmax(1)
    return logits > 0 if task == "multilabel" else logits[:, 0].float()


def class_outcome(task: LabelKind, logits: Tensor, batch: Batch) -> Outcome:
    predicted, labels = (each[batch.row_mask].cpu() for each in (class_predictions(task, logits), batch["labels"]))
    return Outcome(class_loss(task, logits, batch).item(), batch.num_targets, predicted, labels.to(predicted.dtype))


def score(
    task: LabelKind | Literal["seq2seq"], outcomes: Sequence[Outcome], bleu_tokenizer: str | None = None
) -> dict[str, float]:
    """The metrics of a whole split. They are computed once, so neither batches nor ranks can change them."""
    losses, targets, predicted, expected = zip(*outcomes, strict=True)
    metrics: dict[str, Any] = {"loss": sum(losses) / max(sum(targets), 1)}
    if task != "seq2seq":
        metrics |= _class_metrics(task, torch.cat(predicted), torch.cat(expected))
    elif texts := [text for batch in predicted for text in batch]:
        references: Any = list(zip_longest(*(row for batch in expected for row in batch)))  # None where a row has fewer
        if bleu_tokenizer is None and _lack_spaces(references[0]):
            warnings.warn(
                "BLEU finds words by their spaces, and the references are in a script that has none, so the score is "
                "far too low. Give the model bleu_tokenizer='zh' for Chinese, 'ja-mecab' for Japanese, or 'char' for "
                "any script. '13a' keeps this score.",
                stacklevel=2,
            )
        metrics["bleu"] = sacrebleu.corpus_bleu(texts, references, force=True, tokenize=bleu_tokenizer).score
    return {name: float(value) for name, value in metrics.items()}


def check_bleu_tokenizer(name: str | None) -> None:
    one_of("bleu_tokenizer", name, (None, *sacrebleu.BLEU.TOKENIZERS))


def _lack_spaces(texts: Sequence[str]) -> bool:
    column = pa.array(texts, pa.string())
    characters, unspaced, runs = (
        pc.sum(pc.count_substring_regex(column, pattern)).as_py()
        for pattern in (r"\S", f"[{UNSPACED}]", f"[{UNSPACED}]\\S*")
    )
    return unspaced > _NOTABLE_SHARE * characters and unspaced > _LONGEST_MEAN_WORD * runs


def _class_metrics(task: LabelKind, predicted: Tensor, labels: Tensor) -> dict[str, Any]:
    if task == "multiclass":
        classes = int(max(predicted.max(), labels.max())) + 1
        return {"accuracy": accuracy(predicted, labels, task, num_classes=classes, validate_args=False)}
    if task == "multilabel":
        f1 = partial(f1_score, predicted, labels, task, num_labels=labels.shape[1], validate_args=False)
        return {"micro_f1": f1(average="micro"), "macro_f1": f1(average="macro")}
    varies = predicted.max() > predicted.min() and labels.max() > labels.min()
    return {"pearson": pearson_corrcoef(predicted.double(), labels.double()) if varies else 0.0}
