"""What the reference models share: the weighted loss, exact metrics and the optimizer."""

import logging
import math
from collections import defaultdict
from typing import Any

import sacrebleu
import torch
from torch import Tensor

from lightning_text_buckets.datamodules.lightning_state import TrainerRun
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.models import classifying
from lightning_text_buckets.models.classifying import ClassCounts
from lightning_text_buckets.models.layers import Embedding
from lightning_text_buckets.models.matching import MatchingModule
from lightning_text_buckets.models.metrics import Outcome, mean_loss
from lightning_text_buckets.models.sharding import is_sharded
from lightning_text_buckets.models.text_metrics import TEXT_METRICS, text_metrics

log = logging.getLogger(__name__)

WARM_UP_SHARE = 0.1
ENDLESS_WARM_UP_STEPS = 100

_VOCABULARY_SIZES = ("vocab_size", "source_vocab_size")


class ReferenceModel(MatchingModule):
    """A subclass saves ``lr`` and ``weight_decay`` as hyperparameters.

    One that classifies rows or words has a ``class_task`` and ``logits_for``. One that generates has
    ``summed_loss``, ``generate_for`` and ``count_at_limit``.

    Args:
        vocab_size: One more than the largest token id.
        num_classes: The number of outputs: the classes, or 1 for regression.
        task: What the model learns. ``from_data`` takes it from the DataModule.
        width: The size of a token's vector.
        layers: The number of Transformer layers, on each side of an encoder-decoder.
        heads: The attention heads of a layer.
        dropout: The share of values that are dropped in training.
        lr: AdamW's learning rate at the end of the warm-up.
        weight_decay: AdamW's weight decay.

    Attributes:
        predicts_scores: Whether ``predict_step`` gives each class's probability. ``OrderedPredictions`` sets it.
        counts_by_split: What per-class scores follow from, for each split last evaluated, such as ``"test"``.
    """

    predicts_scores = False

    def __init__(self) -> None:
        super().__init__()
        self._outcomes: defaultdict[int, list[Outcome]] = defaultdict(list)
        self.counts_by_split: dict[str, ClassCounts] = {}
        self._predicted_at_limit = 0

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A DataModule that takes the checkpoint's vocabulary may have counted another, when this model was sized."""
        super().on_load_checkpoint(checkpoint)
        if (data := self._data()) is None or type(data).__qualname__ not in checkpoint:
            return
        for name, part in self.named_modules():
            saved = checkpoint.get("state_dict", {}).get(f"{name}.weight")
            if isinstance(part, Embedding) and saved is not None and len(saved) != len(part.weight):
                part.weight = torch.nn.Parameter(part.weight.new_zeros(len(saved), part.weight.shape[1]))
        sizes = checkpoint.get("hyper_parameters", {})
        self.hparams.update({name: sizes[name] for name in _VOCABULARY_SIZES if name in sizes and name in self.hparams})

    def logits_for(self, batch: Batch) -> Tensor:
        """The model's output for a batch, whether that is padded or packed."""
        return self(**batch)

    def generate_for(self, batch: Batch) -> Tensor:
        """The ids that the model writes for each row of a batch, filler included."""
        raise NotImplementedError

    def count_at_limit(self, batch: Batch, ids: Tensor) -> int:
        """How many rows of ``predict_step``'s ids were cut off before the model had ended them."""
        return 0

    def summed_loss(self, batch: Batch) -> Tensor:
        """The loss of each real target times its weight, added up."""
        if self.class_task is None:
            raise NotImplementedError
        return classifying.summed_loss(self.class_task, self.logits_for(batch), batch)

    def outcome(self, batch: Batch) -> Outcome:
        """What the metrics are computed from: the loss, and the classes or the generated texts."""
        if self.class_task is not None:
            return classifying.outcome(self.class_task, self.logits_for(batch), batch)
        data, texts, at_limit = getattr(self.trainer, "datamodule", None), [], 0
        if batch.references is not None and data and self.hparams.get("text_metrics", True):
            ids = self.predict_step(batch, 0)[: batch.num_rows]
            texts, at_limit = [data.decode(row) for row in ids.tolist()], self.count_at_limit(batch, ids)
        return Outcome(self.summed_loss(batch).item(), batch.total_weight, texts, batch.references, at_limit)

    def metrics_of(self, outcomes: list[Outcome]) -> dict[str, float]:
        """The scores of a whole split. They are computed once, so neither batches nor ranks can change them."""
        if self.class_task is not None:
            return classifying.metrics(self.class_task, outcomes, self._classes)
        if not (texts := [text for each in outcomes for text in each.predicted]):
            return {}
        references = [row for each in outcomes for row in each.expected]
        names, tokenizer = self.hparams.get("text_metrics", TEXT_METRICS), self.hparams.get("bleu_tokenizer")
        at_limit = float(sum(each.rows_at_limit for each in outcomes))
        return text_metrics(texts, references, names, tokenizer) | {"rows_at_limit": at_limit}

    def setup(self, stage: str) -> None:
        if stage != "predict" and (name := self.hparams.get("bleu_tokenizer")):
            sacrebleu.BLEU(tokenize=name)  # some need a further package, which is better missed before training

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.summed_loss(batch) / (batch.total_weight or 1)
        self.log("train/loss", loss, prog_bar=True, batch_size=batch.num_rows)
        return loss * batch.loss_scale

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch.num_rows:
            self._outcomes[dataloader_idx].append(self.outcome(batch))
        elif is_sharded(self):  # the other ranks need this one's parameters for each of their forward passes
            self.outcome(batch)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        if self.class_task is None:
            ids = self.generate_for(batch)[: batch.num_rows]
            if self._trainer is not None and self.trainer.predicting:
                self._predicted_at_limit += self.count_at_limit(batch, ids)
            return ids
        read = classifying.probabilities if self.predicts_scores else classifying.predictions
        return read(self.class_task, self.logits_for(batch))[: batch.num_rows]

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test", self.trainer.test_dataloaders)

    def on_predict_end(self) -> None:
        if self.class_task is None:
            count, self._predicted_at_limit = sum(TrainerRun(self.trainer).gather(self._predicted_at_limit)), 0
            if count and not self.global_rank:
                log.warning(
                    "%s predictions were cut off, at %s new tokens or where the model's positions end. For longer "
                    "texts, give the model a higher max_new_tokens.",
                    f"{count:,}",
                    self.generation_limit,
                )

    def _log_metrics(self, stage: str, loaders: Any) -> None:
        # Batches and ranks differ in size, so a mean of their metrics would be off.
        ranks = TrainerRun(self.trainer).gather(self._outcomes)
        self._outcomes, self.counts_by_split = defaultdict(list), {}
        loaders = loaders if isinstance(loaders, list) else [loaders]
        for index, loader in enumerate(loaders):
            name = loader.name or (index if len(loaders) > 1 else None)
            prefix = stage if name is None else f"{stage}/{name}"
            if outcomes := [outcome for rank in ranks for outcome in rank[index]]:
                found = {"loss": mean_loss(outcomes), **self.metrics_of(outcomes)}
                metrics = {f"{prefix}/{metric}": value for metric, value in found.items()}
                self.log_dict(metrics, prog_bar=True, sync_dist=True, reduce_fx="max")  # all ranks agree already
                if self.class_task not in (None, "regression"):
                    self.counts_by_split[prefix] = classifying.count_classes(self.class_task, outcomes)

    def configure_optimizers(self) -> Any:
        # A fused step is several times as fast, but Lightning refuses to clip its gradients in mixed precision.
        is_plain = self.trainer.precision.endswith("-true") and not is_sharded(self) and self.device_mesh is None
        optimizer = torch.optim.AdamW(
            self.parameters(),
            self.hparams.lr,
            weight_decay=self.hparams.weight_decay,
            fused=(is_plain and self.device.type in ("cpu", "cuda")) or None,
        )
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def rate_factor(step: int, steps: float) -> float:
    """Rise in a line, then fall in a line to 0 or, where no end is known, as the inverse square root."""
    if not 0 < steps < math.inf:
        progress = (step + 1) / ENDLESS_WARM_UP_STEPS
        return min(progress, progress**-0.5)
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    return max(0.0, min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1)))
