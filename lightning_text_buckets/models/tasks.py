"""Each task's loss, predictions and metrics. A metric is kept as sums, which add up over batches and ranks."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np
from sacrebleu.metrics.bleu import BLEU
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.corpus.labels import Task
from lightning_text_buckets.loading.batch import Batch

Totals = dict[str, Any]


def class_loss(task: Task, logits: Tensor, batch: Batch) -> Tensor:
    """The loss, added up over the real rows."""
    labels = batch["labels"]
    if task == "multiclass":
        losses = F.cross_entropy(logits, labels, reduction="none")
    elif task == "multilabel":
        losses = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none").mean(1)
    else:
        losses = (logits[:, 0] - labels).square()
    return (losses * batch.row_mask).sum()


def class_predictions(task: Task, logits: Tensor) -> Tensor:
    """For each row its class number, a truth value for each class, or its score."""
    if task == "multiclass":
        return logits.argmax(1)
    return logits > 0 if task == "multilabel" else logits[:, 0].float()


def class_totals(task: Task, logits: Tensor, batch: Batch) -> Totals:
    totals: Totals = {"loss": class_loss(task, logits, batch).item(), "targets": batch.num_targets}
    said = class_predictions(task, logits)[batch.row_mask].cpu().double().numpy()
    true = batch["labels"][batch.row_mask].cpu().double().numpy()
    if task == "multiclass":
        return totals | {"correct": np.sum(said == true)}
    if task == "multilabel":
        return totals | {"hits": (said * true).sum(0), "said_or_true": (said + true).sum(0)}
    columns = np.stack([said, true])
    return totals | {"sums": columns.sum(1), "products": columns @ columns.T}


def bleu_totals(ids: Tensor, batch: Batch, decode: Callable[[list[int]], str]) -> Totals:
    """sacreBLEU's counts for generated ids, against all the references of each real row."""
    texts = [decode(row) for row in ids[: batch.num_rows].tolist()]
    references: Any = list(zip_longest(*batch.references or []))  # None where a row has fewer
    score = BLEU(force=True).corpus_score(texts, references)
    return {"ngrams": np.array([score.counts, score.totals]), "lengths": np.array([score.sys_len, score.ref_len])}


def add_up(*parts: Totals) -> Totals:
    names = {name for part in parts for name in part}
    return {name: sum(part[name] for part in parts if part) for name in names}


def metrics_from(totals: Totals) -> dict[str, float]:
    count = totals["targets"]
    metrics = {"loss": totals["loss"] / max(count, 1)}
    if "correct" in totals:
        metrics["accuracy"] = totals["correct"] / count
    if "hits" in totals:
        hits, either = totals["hits"], totals["said_or_true"]
        metrics["micro_f1"] = 2 * hits.sum() / max(either.sum(), 1)
        metrics["macro_f1"] = np.mean(2 * hits / np.maximum(either, 1))
    if "products" in totals:
        scatter = totals["products"] - np.outer(totals["sums"], totals["sums"]) / count
        spread = scatter[0, 0] * scatter[1, 1]
        metrics["pearson"] = scatter[0, 1] / spread**0.5 if spread > 0 else 0.0
    if "ngrams" in totals:
        (matched, possible), (said, true) = totals["ngrams"].tolist(), totals["lengths"].tolist()
        metrics["bleu"] = BLEU.compute_bleu(matched, possible, said, true, smooth_method="exp").score
    return {name: float(value) for name, value in metrics.items()}
