"""The DataModule for labelled text."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_text_buckets.batching import BatchingPolicy
from lightning_text_buckets.core.field import TextColumn, as_columns
from lightning_text_buckets.core.labels.labels import DEFAULT_KIND, LabelKind, Labels
from lightning_text_buckets.core.labels.weights import GivenWeights
from lightning_text_buckets.core.limits import (
    DEFAULT_MAX_LENGTH,
    GivenLimits,
    MaxLength,
    MinLength,
    Overlong,
    TruncationSide,
)
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.feeds import FeedOptions
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.prepare.extras import ExtraColumns, Extras
from lightning_text_buckets.prepare.subsets import Subsets
from lightning_text_buckets.tasks.classification.task import ClassificationTask


class ClassificationDataModule(TextDataModule):
    """Texts, or pairs of texts, with a class, several classes or a score each.

    Example::

        data = ClassificationDataModule("train.csv", test="test.csv", text="body", label="topic", val_fraction=0.1)

    A batch has ``input_ids``, ``attention_mask``, ``token_type_ids`` where the tokenizer has them and,
    except in ``predict``, ``labels``. The one field is called ``text``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from ``text`` and ``label``
            to line-aligned files; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        text: The column of the text, or two for a pair: names, positions from 0, or ``Template``s.
        label: The column of the label or, for ``multilabel``, a column of 0 and 1 for each class.
        task: ``labels`` are class numbers for ``multiclass``, rows of 0 and 1 for ``multilabel``, and
            floats for ``regression``.
        classes: The classes, in the order of their numbers. By default those of ``train``: as its ``ClassLabel``
            lists them, or else sorted.
        label_separator: What stands between the labels of a ``multilabel`` row.
        multi_hot: Whether a ``multilabel`` row has a 0 or 1 for each class, in place of the classes that apply.
        decimal_comma: Whether a comma in a score is a decimal mark, even where it could separate thousands.
        unlabelled: Labels such as ``-1`` or ``""`` whose rows are dropped and counted.
        class_weights: ``"balanced"`` gives each class the same share of the loss. A mapping gives weights by class.

    The other arguments are those of every DataModule, and ``help()`` describes them under ``__init__``.
    """

    _text_task: ClassificationTask

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        text: TextColumn | Sequence[TextColumn] = "text",
        label: Column | Sequence[Column] = "label",
        task: LabelKind = DEFAULT_KIND,
        classes: Sequence[Any] | None = None,
        label_separator: str = ",",
        multi_hot: bool = False,
        decimal_comma: bool = False,
        unlabelled: Sequence[Any] | None = None,
        class_weights: GivenWeights = None,
        extras: ExtraColumns = None,
        weight: Column | None = None,
        val_fraction: float | None = None,
        fold: Sequence[int] | None = None,
        train_fraction: float | None = None,
        tokenizer: Any = None,
        batching: BatchingPolicy | None = None,
        eval_batching: BatchingPolicy | None = None,
        max_length: MaxLength = DEFAULT_MAX_LENGTH,
        min_length: MinLength = 0,
        overlong: Overlong = "truncate",
        truncation_side: TruncationSide = None,
        header: bool | None = None,
        seed: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        transform: Callable[[Batch], Any] | None = None,
        scale_loss: bool | None = None,
        streaming: bool = False,
        buffer_size: int = 16_384,
        steps_per_epoch: int | None = None,
    ) -> None:
        labels = Labels(
            task,
            as_columns("label", label),
            classes=classes,
            separator=label_separator,
            unlabelled=unlabelled,
            multi_hot=multi_hot,
            decimal_comma=decimal_comma,
        )
        super().__init__(
            ClassificationTask(
                text, labels, GivenLimits(min_length, max_length, overlong, truncation_side), class_weights
            ),
            {"train": train, "val": val, "test": test, "predict": predict},
            FeedOptions(batching, eval_batching, seed, buffer_size, steps_per_epoch, scale_loss=scale_loss),
            tokenizer=tokenizer,
            header=header,
            cache_dir=cache_dir,
            transform=transform,
            streaming=streaming,
            extras=Extras(extras, weight),
            subsets=Subsets(seed, val_fraction=val_fraction, fold=fold, train_fraction=train_fraction),
        )

    @property
    def task(self) -> LabelKind:
        """``"multiclass"``, ``"multilabel"`` or ``"regression"``."""
        return self._text_task.labels.kind

    @property
    def classes(self) -> list[str] | None:
        """The name of each class number, or None for regression."""
        self._pipeline.learn_classes()
        return self._text_task.labels.classes

    @property
    def num_classes(self) -> int:
        """The width of the model's output: 1 for regression."""
        return 1 if self.classes is None else len(self.classes)

    @property
    def class_weights(self) -> torch.Tensor | None:
        """The weight of each class number, or None without ``class_weights=``. It is on the CPU."""
        return None if (weights := self._pipeline.class_weights()) is None else torch.from_numpy(weights)

    @property
    def class_counts(self) -> dict[str, int]:
        """How many training rows each class has, in the order of ``classes``."""
        if self.classes is None:
            raise ValueError("task='regression' has no classes to count")
        self._pipeline.splits.whole_train("Counting the classes", "count them beforehand")
        return self._text_task.count_classes(self._pipeline.prepare("train")[0].selection)
