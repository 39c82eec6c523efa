"""The reference models that classify texts, and the words in them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from typing_extensions import Self

from lightning_text_buckets.core.labels.classes import declared_classes
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.models.base import TextModel
from lightning_text_buckets.models.layers import Encoder
from lightning_text_buckets.models.optimization import Factory


class TransformerClassifier(TextModel):
    """A Transformer encoder, averaged over the text, with a linear head.

    Validation and test log ``loss``. They add ``accuracy`` and ``macro_f1`` for ``multiclass``, ``micro_f1`` and
    ``macro_f1`` for ``multilabel``, and ``pearson`` and ``spearman`` for ``regression``.

    Args:
        vocab_size: One more than the largest token id.
        num_classes: The number of outputs: the classes, or 1 for regression.
        task: ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``from_data`` takes it from the DataModule.
        width: The size of a token's vector.
        layers: The number of Transformer layers.
        heads: The attention heads of a layer.
        dropout: The share of values that are dropped in training.
    """

    def __init__(
        self,
        vocab_size: int,
        num_classes: int,
        *,
        task: str = "multiclass",
        width: int = 128,
        layers: int = 1,
        heads: int = 4,
        dropout: float = 0.2,
        label_smoothing: float = 0.0,
        optimizer: Factory = None,
        scheduler: Factory = None,
        lr: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        objective = Objective.of(task)
        if objective.logits_per != "row":
            raise ValueError(f"task must be one that gives a row a class or a score, got {task!r}")
        super().__init__(None, objective, label_smoothing, optimizer, scheduler, lr, weight_decay)
        self.save_hyperparameters()
        self.encoder = Encoder(vocab_size, width, layers, heads, dropout)
        self.head = nn.Linear(width, num_classes)

    @classmethod
    def from_data(cls, data: TextDataModule, **options: Any) -> Self:
        """A model with the vocabulary size, the classes and the task of ``data``."""
        objective, classes = cls._objective_of(data, "row", "a ClassificationDataModule"), data.classes
        model = cls(data.vocab_size, len(classes) if classes else 1, task=objective.name, **options)
        if classes:
            model._head.name_outputs(classes)
        return model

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


class TransformerTagger(TextModel):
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
        label_smoothing: float = 0.0,
        optimizer: Factory = None,
        scheduler: Factory = None,
        lr: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(None, "token_classification", label_smoothing, optimizer, scheduler, lr, weight_decay)
        self.save_hyperparameters()
        self.encoder = Encoder(vocab_size, width, layers, heads, dropout)
        self.head = nn.Linear(width, len(classes))
        self._head.classes = declared_classes(classes)

    @classmethod
    def from_data(cls, data: TextDataModule, **options: Any) -> Self:
        """A model with the vocabulary size and the tags of ``data``."""
        cls._objective_of(data, "token", "a TokenClassificationDataModule")
        return cls(data.vocab_size, data.classes or [], **options)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None, **_: Any
    ) -> Tensor:
        """The logits of each token, in the shape of ``input_ids``."""
        return self.head(self.encoder(input_ids, attention_mask, position_ids))
