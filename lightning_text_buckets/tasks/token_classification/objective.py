"""What a tagger learns: the class of each word, at its first token."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_text_buckets.core.objective import Network, Results, SmoothedObjective
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, widened
from lightning_text_buckets.tasks.classification.metrics import ClassCounts
from lightning_text_buckets.tasks.token_classification.metrics import entity_metrics
from lightning_text_buckets.tasks.token_classification.tag_schemes import tag_scheme

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tagging(SmoothedObjective):
    """Logs ``accuracy`` by the word and, for tags that mark entities, their precision, recall and F1."""

    name = "token_classification"
    auto_class = "AutoModelForTokenClassification"
    head = "class"

    def probabilities(self, net: Network, batch: Batch) -> Tensor:
        return widened(net.logits_for(batch)).softmax(-1)

    def compare(self, net: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each word's predicted class; and its true class, its sentence's number and its own, as ``[words, 3]``."""
        assert batch.word_ids is not None
        by_token = net.logits_for(batch).argmax(-1), batch["labels"], batch.word_ids, batch["labels"] != IGNORED_LABEL
        predicted, labels, words, is_first = (batch.unpack(each)[: batch.num_rows].cpu() for each in by_token)
        sentences = batch.indices[:, None].expand_as(labels)
        return predicted[is_first], torch.stack([labels, sentences, words], -1)[is_first]

    def metrics(self, results: Results) -> dict[str, Any]:
        counts = ClassCounts.of(results.predictions, results.references[:, 0])
        entities = entity_metrics(results.classes or [], results.predictions.numpy(), *results.references.numpy().T)
        return {"accuracy": counts.accuracy(), **entities, "class_counts": counts}

    def check(self, classes: Sequence[str] | None) -> None:
        if tag_scheme(classes or []) is None and not (dist.is_initialized() and dist.get_rank()):
            log.warning(
                "No entity F1 is logged, since the tags %.200s mark no entities, as B-PER or PER beside an O would. "
                "If they are the numbers of such tags, give the DataModule their names as classes=.",
                classes,
            )

    def export(self, net: Any, tokenizer: Any, folder: Path) -> None:
        super().export(net, tokenizer, folder)
        if hasattr(tokenizer, "add_prefix_space"):
            # Each word of training followed a space. The option takes effect only as a tokenizer is loaded.
            spaced = type(tokenizer).from_pretrained(folder, add_prefix_space=True, trust_remote_code=False)
            spaced.save_pretrained(folder)
