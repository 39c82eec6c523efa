"""The reference model for ``ClassificationDataModule``."""

from typing import Any, get_args

from torch import Tensor, nn
from typing_extensions import Self

from lightning_text_buckets.arguments import one_of
from lightning_text_buckets.datamodules.classification import ClassificationDataModule
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.models.base import ReferenceModel
from lightning_text_buckets.models.layers import Encoder
from lightning_text_buckets.models.metrics import Outcome, class_loss, class_metrics, class_outcome, class_predictions
from lightning_text_buckets.tasks.labels import LabelKind


class TransformerClassifier(ReferenceModel):
    """A Transformer encoder, averaged over the text, with a linear head.

    Validation and test log ``loss`` and, by task, ``accuracy``, ``micro_f1`` and ``macro_f1``, or ``pearson``.
    """

    def __init__(
        self,
        vocab_size: int,
        num_classes: int,
        *,
        task: LabelKind = "multiclass",
        width: int = 128,
        layers: int = 1,
        heads: int = 4,
        dropout: float = 0.2,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        one_of("task", task, get_args(LabelKind))
        self.save_hyperparameters()
        self.encoder = Encoder(vocab_size, width, layers, heads, dropout)
        self.head = nn.Linear(width, num_classes)

    @classmethod
    def from_data(cls, data: ClassificationDataModule, **options: Any) -> Self:
        """A model with the vocabulary size, the classes and the task of ``data``."""
        if not isinstance(data, ClassificationDataModule):
            raise ValueError(f"{cls.__name__} takes a ClassificationDataModule, got a {type(data).__name__}")
        return cls(data.vocab_size, data.num_classes, task=data.task, **options)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> Tensor:
        """The logits, as ``[rows, num_classes]``."""
        real = attention_mask[..., None]
        states = self.encoder(input_ids, attention_mask)
        return self.head((states * real).sum(1) / real.sum(1).clamp(min=1))

    def summed_loss(self, batch: Batch) -> Tensor:
        return class_loss(self.hparams.task, self(**batch), batch)

    def outcome(self, batch: Batch) -> Outcome:
        return class_outcome(self.hparams.task, self(**batch), batch)

    def metrics(self, outcomes: list[Outcome]) -> dict[str, float]:
        return class_metrics(self.hparams.task, outcomes)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return class_predictions(self.hparams.task, self(**batch))[: batch.num_rows]
