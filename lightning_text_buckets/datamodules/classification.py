"""The DataModule for labelled text."""

from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

from typing_extensions import Unpack

from lightning_text_buckets.corpus import Column
from lightning_text_buckets.corpus.labels import Task
from lightning_text_buckets.datamodules.base import Options, TextDataModule
from lightning_text_buckets.datamodules.fields import Field, as_columns
from lightning_text_buckets.datamodules.labelling import ClassificationPreparation, LabelOptions, class_names


class ClassificationDataModule(TextDataModule):
    """Texts, or pairs of texts, with a class, several classes or a score each.

    A batch has ``input_ids``, ``attention_mask``, ``token_type_ids`` where the tokenizer has them and,
    except in ``predict``, ``labels``. The one field is called ``text``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from ``text`` and ``label``
            to line-aligned files; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        text: The column of the text, or two for a pair: names, or positions from 0.
        label: The column of the label.
        task: ``labels`` are class numbers for ``multiclass``, rows of 0 and 1 for ``multilabel``, and
            floats for ``regression``.
        classes: The classes, in the order of their numbers. By default those of ``train``, sorted.
        label_separator: What stands between the labels of a ``multilabel`` row.
        val_fraction: The share of ``train`` to validate on instead, drawn by ``seed`` from each class.
        **options: See :class:`~lightning_text_buckets.datamodules.base.TextDataModule`.
    """

    preparation: ClassificationPreparation
    _output_field = "text"

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        text: Column | Sequence[Column] = "text",
        label: Column = "label",
        task: Task = "multiclass",
        classes: Sequence[Any] | None = None,
        label_separator: str = ",",
        val_fraction: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        texts, labels = as_columns("text", text), as_columns("label", label)
        if len(texts) not in (1, 2) or len(labels) != 1:
            raise ValueError(f"text takes one column or two, and label one, got text={text!r}, label={label!r}")
        if task not in get_args(Task):
            raise ValueError(f"task must be one of {get_args(Task)}, got {task!r}")
        if task == "regression" and classes is not None:
            raise ValueError(f"task='regression' takes no classes, got {classes!r}")
        if not isinstance(label_separator, str) or not label_separator:
            raise ValueError(f"label_separator must be one character or more, got {label_separator!r}")
        if val_fraction is not None:
            if not isinstance(val_fraction, float) or not 0 < val_fraction < 1:
                raise ValueError(f"val_fraction must be between 0 and 1, got {val_fraction!r}")
            if val is not None or train is None or options.get("streaming"):
                raise ValueError("val_fraction takes a pass over train, and goes with neither val= nor streaming")
        labelling = LabelOptions(
            texts,
            labels[0],
            task,
            class_names(classes),
            label_separator,
            val_fraction,
            options.get("seed", 0),
        )
        super().__init__(
            {"train": train, "val": val, "test": test, "predict": predict},
            {"text": Field()},
            partial(ClassificationPreparation, labelling),
            {},
            **options,
        )

    @property
    def task(self) -> Task:
        return self.preparation.options.task

    @property
    def classes(self) -> list[str] | None:
        """The name of each class number, or None for regression."""
        return self.preparation.classes

    @property
    def num_classes(self) -> int:
        """The width of the model's output: 1 for regression."""
        return 1 if self.classes is None else len(self.classes)

    @property
    def class_counts(self) -> dict[str, int]:
        """How many training rows each class has, in the order of ``classes``."""
        return self.preparation.class_counts()
