"""What a reader learns: the tokens at which an answer starts and ends."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_text_buckets.core.objective import Network, Objective, Results, cross_entropy
from lightning_text_buckets.core.parts import Part, parts_of
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.tasks.question_answering.decoding import best_spans, window_logits
from lightning_text_buckets.tasks.question_answering.metrics import answer_metrics


@dataclass(frozen=True)
class SpanExtraction(Objective):
    """Logs ``exact_match`` and ``f1``. The network gives two logits for each token, of the start and of the end.

    Args:
        no_answer: Whether the model may find that a question has no answer. While that is unknown, it may only where
            it is scored on a split that has such questions.
    """

    name = "question_answering"
    auto_class = "AutoModelForQuestionAnswering"
    label_keys = ("start_positions", "end_positions")
    learned = ("no_answer",)

    no_answer: bool | None = None

    def logits(self, output: Any) -> Tensor:
        return torch.stack([output.start_logits, output.end_logits], -1)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        """Each softmax is over one window's tokens, so that neither padding nor other rows change it."""
        logits, is_real = window_logits(net.logits_for(batch), batch)
        logits = logits.masked_fill(~is_real[..., None], torch.finfo(logits.dtype).min)
        positions = torch.stack([batch[key] for key in self.label_keys], 1)
        return cross_entropy(logits.transpose(1, 2), positions).mean(1)

    def predict(self, net: Network, batch: Batch) -> Tensor:
        return best_spans(net.logits_for(batch), batch, may_abstain=bool(self.no_answer))

    def compare(self, net: Network, batch: Batch) -> tuple[list[Part], list[Any]]:
        spans = best_spans(net.logits_for(batch), batch, may_abstain=self.no_answer is not False)
        # A whole split is held until its end, so the offsets of each token are left behind.
        parts = [
            part._replace(side={key: part.side[key] for key in ("passage", "passage_start")})
            for part in parts_of(batch, spans)
        ]
        is_latin = batch.side["is_latin"][: batch.num_rows].tolist()
        return parts, list(zip(batch.indices.tolist(), batch.side["references"], is_latin, strict=True))

    def metrics(self, results: Results) -> dict[str, Any]:
        rows, references, is_latin = zip(*results.references, strict=True)
        may_abstain = self.no_answer or not all(references)
        texts = [each.as_prediction()["text"] if may_abstain else each.text for each in results.predictions]
        records = zip(rows, texts, references, strict=True)
        details = [{"row": row, "prediction": text, "references": answers} for row, text, answers in records]
        return answer_metrics(texts, references, is_latin) | {"texts": details}
