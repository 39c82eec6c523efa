"""The reference models that classify texts, and the words in them."""

from collections.abc import Sequence
from typing import Any, get_args

from torch import Tensor, nn
from typing_extensions import Self

from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.core.labels.classes import declared_classes
from lightning_text_buckets.core.labels.labels import LabelKind
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.models.base import ReferenceModel
from lightning_text_buckets.models.classifying import ClassTask
from lightning_text_buckets.models.layers import Encoder
from lightning_text_buckets.tasks.classification.datamodule import ClassificationDataModule
from lightning_text_buckets.tasks.token_classification.datamodule import TokenClassificationDataModule


class TransformerClassifier(ReferenceModel):
    """A Transformer encoder, averaged over the text, with a linear head.

    Validation and test log ``loss``. They add ``accuracy`` and ``macro_f1`` for ``multiclass``, ``micro_f1`` and
    ``macro_f1`` for ``multilabel``, and ``pearson`` and ``spearman`` for ``regression``.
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
        model = cls(data.vocab_size, data.num_classes, task=data.task, **options)
        if data.classes:
            model._name_outputs(data.classes)
        return model

    @property
    def class_task(self) -> ClassTask:
        return self.hparams.task

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        row_mask: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """The logits, as ``[rows, num_classes]``. A packed batch needs the last two, which ``logits_for`` passes."""
        states = self.encoder(input_ids, attention_mask, position_ids)
        if attention_mask is not None:
            real = attention_mask[..., None]
            return self.head((states * real).sum(1) / real.sum(1).clamp(min=1))
        if segment_ids is None or row_mask is None:
            raise ValueError("A packed batch's inputs do not tell rows from padding, so call model.logits_for(batch)")
        rows, states = segment_ids.flatten(), states.flatten(0, 1)
        sums = states.new_zeros(len(row_mask) + 1, states.shape[1]).index_add(0, rows, states)
        counts = rows.new_zeros(len(sums)).index_add(0, rows, rows.clamp(max=1))
        return self.head((sums / counts[:, None].clamp(min=1))[1:])

    def logits_for(self, batch: Batch) -> Tensor:
        return self(**batch, segment_ids=batch.segment_ids, row_mask=batch.row_mask) if batch.packed else self(**batch)

    def _name_outputs(self, classes: Sequence[str]) -> None:
        super()._name_outputs(classes)
        self.hparams.num_classes = len(classes)


class TransformerTagger(ReferenceModel):
    """A Transformer encoder with a linear head on each token.

    Validation and test log ``loss`` and ``accuracy`` by the word. For tags that mark entities they add
    ``entity_precision``, ``entity_recall`` and ``entity_f1``.

    Args:
        classes: The tag of each class number.
    """

    def __init__(
        self,
        vocab_size: int,
        classes: Sequence[str],
        *,
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.2,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.encoder = Encoder(vocab_size, width, layers, heads, dropout)
        self.head = nn.Linear(width, len(classes))
        self._classes = declared_classes(classes)

    @classmethod
    def from_data(cls, data: TokenClassificationDataModule, **options: Any) -> Self:
        """A model with the vocabulary size and the tags of ``data``."""
        if not isinstance(data, TokenClassificationDataModule):
            raise ValueError(f"{cls.__name__} takes a TokenClassificationDataModule, got a {type(data).__name__}")
        return cls(data.vocab_size, data.classes, **options)

    @property
    def class_task(self) -> ClassTask:
        return "token_classification"

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None, **_: Any
    ) -> Tensor:
        """The logits of each token, in the shape of ``input_ids``."""
        return self.head(self.encoder(input_ids, attention_mask, position_ids))

    def _name_outputs(self, classes: Sequence[str]) -> None:
        super()._name_outputs(classes)
        self.hparams.classes = list(classes)
