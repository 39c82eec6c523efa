"""The DataModule for labelled text."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from lightning_text_buckets.core.field import TextColumn
from lightning_text_buckets.core.labels.labels import LabelKind
from lightning_text_buckets.core.labels.weights import GivenWeights
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.options import SharedOptions, shows_shared_options
from lightning_text_buckets.tasks.classification.task import ClassificationTask


class ClassificationDataModule(TextDataModule):
    """Texts, or pairs of texts, with a class, several classes or a score each.

    Example::

        data = ClassificationDataModule("train.csv", test="test.csv", text="body", label="topic", val_fraction=0.1)

    A batch has ``input_ids``, ``attention_mask``, ``token_type_ids`` where the tokenizer has them and,
    except in ``predict``, ``labels``. The one field is called ``text``.

    With ``overlong="split"``, a long document becomes windows that share its label and its weight, and its number in
    ``batch.indices``. Metrics and predictions are still per document.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from ``text`` and ``label``
            to line-aligned files; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        text: The column of the text, or two for a pair: names, positions from 0, or ``Template``s.
        label: The column of the label or, for ``multilabel``, a column of 0 and 1 for each class.
        task: ``labels`` are class numbers for ``multiclass``, rows of 0 and 1 for ``multilabel``, and
            floats for ``regression``. By default a checkpoint's, or else ``multiclass``.
        classes: The classes, in the order of their numbers. By default those of ``train``: as its ``ClassLabel``
            lists them, or else sorted.
        label_separator: What stands between the labels of a ``multilabel`` row.
        multi_hot: Whether a ``multilabel`` row has a 0 or 1 for each class, in place of the classes that apply.
        decimal_comma: Whether a comma in a score is a decimal mark, even where it could separate thousands.
        unlabelled: Labels such as ``-1`` or ``""`` whose rows are dropped and counted.
        class_weights: ``"balanced"`` gives each class the same share of the loss. A mapping gives weights by class.

    The other arguments are those of every DataModule, and ``help()`` describes them under ``__init__``.
    """

    @shows_shared_options
    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        text: TextColumn | Sequence[TextColumn] = "text",
        label: Column | Sequence[Column] = "label",
        task: LabelKind | None = None,
        classes: Sequence[Any] | None = None,
        label_separator: str = ",",
        multi_hot: bool = False,
        decimal_comma: bool = False,
        unlabelled: Sequence[Any] | None = None,
        class_weights: GivenWeights = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        text_task = ClassificationTask(
            text, label, task, classes, label_separator, multi_hot, decimal_comma, unlabelled, class_weights
        )
        super().__init__(text_task, train, val, test, predict, **shared)

    @property
    def task(self) -> LabelKind:
        """``"multiclass"``, ``"multilabel"`` or ``"regression"``."""
        return self.text_task.task or "multiclass"
