"""What a model that writes text learns, and how its texts are scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sacrebleu
from torch import Tensor

from lightning_text_buckets.core.chunked_loss import Targets
from lightning_text_buckets.core.objective import Network, Results, SmoothedObjective, token_losses
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.tasks.seq2seq.metrics import TEXT_METRICS, check_text_metrics, text_metrics


class Generated(NamedTuple):
    """What a model wrote for the real rows of one batch."""

    rows: list[int]
    ids: list[list[int]]
    rows_at_limit: int


@dataclass(frozen=True)
class Generation(SmoothedObjective):
    """Predicts by generating. Where rows have references, it logs the ``text_metrics`` and ``rows_at_limit``.

    Args:
        text_metrics: Which of ``"bleu"``, ``"chrf"`` and ``"rouge"`` to log. With none, evaluation generates nothing.
        bleu_tokenizer: How sacreBLEU finds words, such as ``"ja-mecab"``. By default it fits each row's script.
    """

    text_metrics: Sequence[str] = TEXT_METRICS
    bleu_tokenizer: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text_metrics(self.text_metrics, self.bleu_tokenizer)
        object.__setattr__(self, "text_metrics", tuple(self.text_metrics))

    def loss(self, net: Network, batch: Batch) -> Tensor:
        return token_losses(net, batch, self.label_smoothing * net.training)

    def summed_loss(self, net: Network, batch: Batch) -> Tensor:
        """Given the weights, the network need not compute its logits again in the backward pass."""
        if type(self).loss is not Generation.loss:  # a subclass has a loss of its own
            return super().summed_loss(net, batch)
        places = batch.label_places()
        targets = Targets(places.ids, self.label_smoothing * net.training, batch.label_weights()[places.of_labels])
        return net.cross_entropy_at(batch, places.of_logits, targets)

    def predict(self, net: Network, batch: Batch) -> Tensor:
        return net.generate_for(batch)

    def compare(self, net: Network, batch: Batch) -> tuple[list[Generated], list[list[str]]]:
        if batch.references is None or not self.text_metrics:
            return [], []
        ids = self.predict(net, batch)[: batch.num_rows]
        return [Generated(batch.indices.tolist(), ids.tolist(), net.count_at_limit(batch, ids))], batch.references

    def metrics(self, results: Results) -> dict[str, Any]:
        if not results.predictions:
            return {}
        if results.data is None:
            raise ValueError(
                "Generated ids cannot be scored without the DataModule that decodes them. Pass it to the Trainer as "
                "datamodule=, or give the model text_metrics=[]."
            )
        rows = [row for batch in results.predictions for row in batch.rows]
        texts = [results.data.decode(ids) for batch in results.predictions for ids in batch.ids]
        in_order = sorted(zip(rows, texts, results.references, strict=True))
        return text_metrics(texts, results.references, self.text_metrics, self.bleu_tokenizer) | {
            "rows_at_limit": sum(batch.rows_at_limit for batch in results.predictions),
            "texts": [{"row": row, "prediction": text, "references": true} for row, text, true in in_order],
        }

    def check(self, classes: Sequence[str] | None) -> None:
        if self.bleu_tokenizer:
            sacrebleu.BLEU(tokenize=self.bleu_tokenizer)  # some need a further package


@dataclass(frozen=True)
class Seq2Seq(Generation):
    """Each token of the target, from the source and the tokens before it."""

    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    logits_per = "target token"
