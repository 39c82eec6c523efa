"""What a tagger learns: the class of each word, at its first token."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_text_buckets.core.objective import Network, Results, SmoothedObjective
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, widened
from lightning_text_buckets.tasks.classification.metrics import ClassCounts
from lightning_text_buckets.tasks.token_classification.metrics import Entity, entities, entity_metrics, entity_scores
from lightning_text_buckets.tasks.token_classification.tag_schemes import tag_scheme

log = logging.getLogger(__name__)

Unit = Literal["token", "word"]


class _References(NamedTuple):
    """What is true of one batch.

    Attributes:
        words: A line for each word: its class, its row, its number and, in raw text, its start and its end.
        spans: For raw text, the entities as the file has them.
    """

    words: Tensor
    spans: list[Entity]


@dataclass(frozen=True)
class Tagging(SmoothedObjective):
    """Logs ``accuracy`` by the word and, for tags that mark entities, their precision, recall and F1.

    Args:
        unit: What the model was trained to tag, and so how raw text is cut for it. None while that is unknown.
    """

    unit: Unit | None = "word"

    name = "token_classification"
    auto_class = "AutoModelForTokenClassification"
    head = "class"
    learned = ("unit",)

    def probabilities(self, net: Network, batch: Batch) -> Tensor:
        return widened(net.logits_for(batch)).softmax(-1)

    def compare(self, net: Network, batch: Batch) -> tuple[Tensor, list[_References]]:
        """Each word's predicted class, and what the batch knows of its words and its spans."""
        places = [batch.side[key] for key in ("word_ids", "char_starts", "char_ends") if key in batch.side]
        by_token = batch["labels"] != IGNORED_LABEL, net.logits_for(batch).argmax(-1), batch["labels"], *places
        has_tag, predicted, labels, *places = (batch.unpack(each)[: batch.num_rows].cpu() for each in by_token)
        words = torch.stack([labels, batch.indices[:, None].expand_as(labels), *places], -1)[has_tag]
        rows = zip(batch.indices.tolist(), batch.side.get("spans", ()), strict=False)
        spans = [(row, *span) for row, cells in rows for cell in cells for span in json.loads(cell)]
        return predicted[has_tag], [_References(words, spans)]

    def metrics(self, results: Results) -> dict[str, Any]:
        words, classes = torch.cat([each.words for each in results.references]), results.classes or []
        counts = ClassCounts.of(results.predictions, words[:, 0])
        predicted, (true, rows, numbers, *offsets) = results.predictions.numpy(), words.numpy().T
        if offsets and (scheme := tag_scheme(classes)):
            spans = {span for each in results.references for span in each.spans}
            scores = entity_scores(entities(scheme, predicted, rows, *offsets), spans)
        else:
            scores = entity_metrics(classes, predicted, true, rows, numbers)
        return {"accuracy": counts.accuracy(), **scores, "class_counts": counts}

    def check(self, classes: Sequence[str] | None) -> None:
        if tag_scheme(classes or []) is None and not (dist.is_initialized() and dist.get_rank()):
            log.warning(
                "No entity F1 is logged, since the tags %.200s mark no entities, as B-PER or PER beside an O would. "
                "If they are the numbers of such tags, give the DataModule their names as classes=.",
                classes,
            )

    def export(self, net: Any, tokenizer: Any, folder: Path) -> None:
        super().export(net, tokenizer, folder)
        if self.unit == "word" and hasattr(tokenizer, "add_prefix_space"):
            # Each word of training followed a space. The option takes effect only as a tokenizer is loaded.
            spaced = type(tokenizer).from_pretrained(folder, add_prefix_space=True, trust_remote_code=False)
            spaced.save_pretrained(folder)
