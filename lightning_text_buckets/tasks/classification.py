"""Texts, or pairs of texts, with a class, several classes or a score each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.collator import Collator, Padding
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable, Selection
from lightning_text_buckets.tasks.base import SplitName, Task, Tokenizers
from lightning_text_buckets.tasks.field import Field, as_columns
from lightning_text_buckets.tasks.labels import Labels
from lightning_text_buckets.tasks.limits import Limits, MaxLength, MinLength, Overlong


class ClassificationTask(Task):
    """Its one field is ``text``, and each row is one target."""

    output_field = "text"
    labels: Labels

    def __init__(
        self,
        text: Column | Sequence[Column],
        label: Column,
        labels: Labels,
        lengths: tuple[MinLength, MaxLength, Overlong],
    ) -> None:
        self._text, self._label = as_columns("text", text), as_columns("label", label)
        if len(self._text) not in (1, 2) or len(self._label) != 1:
            raise ValueError(f"text takes one column or two, and label one, got text={text!r}, label={label!r}")
        self.fields = {"text": Field()}
        self.labels = labels
        self.limits = Limits(self.fields, *lengths)

    def wanted(self, split: SplitName, *, aligned: bool) -> WantedColumns:
        return {"text": Wanted(self._text), "label": Wanted(self._label, kind="label", required=split != "predict")}

    def texts(self, block: Block, name: str) -> list[pa.Array]:
        if (files := len(block.fields[name])) > 2:
            raise CorpusError(f"{block.locate(0)}: {name} is given {files} files, and takes at most 2")
        return super().texts(block, name)

    def encode(self, block: Block, split: SplitName, tokenizers: Tokenizers) -> ExampleTable:
        columns = {} if split == "predict" else {"labels": self.labels.encode(self.labels.read(block))}
        return ExampleTable(
            self.tokenize(block, split, tokenizers), np.ones(len(block), np.int8), columns, block.locate
        )

    def encoding_key(self, split: SplitName, tokenizers: Tokenizers) -> dict[str, Any]:
        labels = None if split == "predict" else [self.labels.key, self.labels.classes, self.labels.declared]
        return super().encoding_key(split, tokenizers) | {"labels": labels}

    def collator(self, split: SplitName, tokenizers: Tokenizers) -> Collator:
        paddings = {"text": Padding.of_input(self.encoders(split, tokenizers)["text"])}
        return Collator(paddings, None if split == "predict" else self._gather_labels)

    def _gather_labels(self, table: ExampleTable, rows: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
        chosen = table.columns["labels"].take(rows)
        if self.labels.kind != "multilabel":
            return {"labels": chosen}
        hot = np.zeros((len(rows), len(self.labels.classes or [])), dtype=np.float32)
        hot[np.repeat(np.arange(len(rows)), chosen.lengths), chosen.values] = 1
        return {"labels": hot}

    def count_classes(self, selection: Selection) -> dict[str, int]:
        chosen, classes = selection.table.columns["labels"].take(selection.rows), self.labels.classes or []
        counts = np.bincount(chosen.values if self.labels.kind == "multilabel" else chosen, minlength=len(classes))
        return dict(zip(classes, counts.tolist(), strict=True))

    def read_prediction(self, value: Any, tokenizers: Tokenizers) -> Any:
        """A class number becomes its name, and a truth value for each class a list of names."""
        classes = self.labels.classes or []
        if self.labels.kind == "multiclass" and isinstance(value, int):
            if not 0 <= value < len(classes):
                raise ValueError(f"predict_step returned class {value}, but there are {len(classes)} classes")
            return classes[value]
        truth_values = isinstance(value, list) and all(isinstance(item, int) and item in (0, 1) for item in value)
        if self.labels.kind == "multilabel" and truth_values and len(value) == len(classes):
            return [name for name, chosen in zip(classes, value, strict=True) if chosen]
        return value

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"label_separator": self.labels.separator}

    def outputs(self) -> dict[str, Any]:
        return {"task": self.labels.kind, "classes": self.labels.classes}

    def state(self) -> dict[str, Any]:
        return super().state() | {"classes_were_declared": self.labels.declared}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self.labels.restore(state["task"], state["classes"], declared=state["classes_were_declared"])
