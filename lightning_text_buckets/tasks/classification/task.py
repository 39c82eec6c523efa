"""Texts, or pairs of texts, with a class, several classes or a score each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_text_buckets.core.field import Field, TextColumn, as_text_columns, columns_in
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.core.labels.scores import checked_probabilities
from lightning_text_buckets.core.labels.weights import ClassWeights, GivenWeights
from lightning_text_buckets.core.limits import GivenLimits, Limits
from lightning_text_buckets.core.showing import printable
from lightning_text_buckets.core.task import SplitName, Task, Tokenizers
from lightning_text_buckets.core.tokenized import is_blank, value_per_token, without_padding
from lightning_text_buckets.corpus import Block, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.collator import Collator, Padding
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable, Selection
from lightning_text_buckets.tasks.classification.totals import refuse_totals
from lightning_text_buckets.tokens import Text


class ClassificationTask(Task):
    """Its one field is ``text``, and each row adds one term to the loss."""

    output_field = "text"
    labels: Labels

    def __init__(
        self, text: TextColumn | Sequence[TextColumn], labels: Labels, limits: GivenLimits, class_weights: GivenWeights
    ) -> None:
        if class_weights is not None and labels.kind != "multiclass":
            raise ValueError(
                "class_weights gives each row the weight of its one class, so it does not go with "
                f"task={labels.kind!r}. Weigh the rows with weight=, or the labels with your loss's pos_weight"
            )
        self.class_weights = None if class_weights is None else ClassWeights(class_weights)
        self._text = as_text_columns("text", text)
        if len(self._text) not in (1, 2):
            raise ValueError(f"text takes one column or two, got {text!r}")
        self.fields, self.text_columns = {"text": Field()}, {"text": self._text}
        self.labels = labels
        self.limits = Limits(self.fields, limits)

    @property
    def _siblings(self) -> dict[str, str]:
        """The columns that a Hugging Face tokenizer puts beside ``input_ids``, where that is the text."""
        (name, *others) = self._text
        if others or not isinstance(name, str) or not name.endswith("input_ids") or self.reading < 2:
            return {}
        return {key: name.removesuffix("input_ids") + key for key in ("token_type_ids", "attention_mask")}

    def wanted(self, split_name: SplitName, *, aligned: bool) -> WantedColumns:
        label = Wanted(self.labels.columns, kind="label", required=split_name != "predict")
        siblings = {key: Wanted((column,), required=False) for key, column in self._siblings.items()}
        return {"text": Wanted(columns_in(self._text)), "label": label, **siblings}

    def texts(self, block: Block, name: str) -> list[Text]:
        if len(texts := super().texts(block, name)) > 2:
            raise CorpusError(f"{block.locate(0)}: {name} is given {len(texts)} files, and takes at most 2")
        return [without_padding(column, block, "text") for column in texts]

    def check_file(self, blocks: Iterator[Block], split_name: SplitName) -> Iterator[Block]:
        if split_name == "predict" or self.labels.kind == "multilabel" or self.labels.declared:
            return blocks
        return refuse_totals(blocks, self.labels.marks)

    def encode(self, block: Block, split_name: SplitName, tokenizers: Tokenizers) -> ExampleTable:
        columns = {} if split_name == "predict" else self.labels.encode(block)
        tokens, texts = self.tokenize(block, split_name, tokenizers)["text"], self.texts(block, "text")
        columns["half empty"] = is_blank(texts[0]) != is_blank(texts[1]) if texts[1:] else np.zeros_like(tokens.empty)
        if self._siblings:
            type_ids = np.zeros(len(tokens.ids), np.uint8)
            if (given := value_per_token(block, "token_type_ids", "text", default=0)) is not None:
                encoder = self.encoders(split_name, tokenizers)["text"]
                type_ids[:] = encoder.truncate_like(texts[0], without_padding(given, block, "text"))
            tokens = replace(tokens, type_ids=type_ids)
        return ExampleTable({"text": tokens}, np.ones(len(block), np.int8), columns, block.locate)

    def encoding_key(self, split_name: SplitName, tokenizers: Tokenizers) -> dict[str, Any]:
        labels = self.labels
        key = None if split_name == "predict" else [labels.key, labels.classes, labels.declared, labels.by_name]
        return super().encoding_key(split_name, tokenizers) | {"labels": key}

    def reasons_to_drop(self, table: ExampleTable, split_name: SplitName) -> Iterator[tuple[str, Array]]:
        if split_name != "predict":
            yield "being unlabelled", table.columns["unlabelled"]
        yield from super().reasons_to_drop(table, split_name)

    def oddities(self, table: ExampleTable) -> Iterator[tuple[str, Array]]:
        yield from super().oddities(table)
        yield "an empty text on one side of the pair", table.columns["half empty"]

    def collator(self, split_name: SplitName, tokenizers: Tokenizers) -> Collator:
        paddings = {"text": Padding.of_input(self.encoders(split_name, tokenizers)["text"])}
        return Collator(paddings, None if split_name == "predict" else self._gather_labels)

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

    def read_prediction(self, value: Any, data: Any) -> Any:
        """A class number becomes its name, and a truth value for each class a list of names."""
        classes = data.classes or []
        if self.labels.kind == "multiclass" and isinstance(value, int):
            if not 0 <= value < len(classes):
                raise ValueError(f"predict_step returned class {value}, but there are {len(classes)} classes")
            return classes[value]
        truth_values = isinstance(value, list) and all(isinstance(item, int) and item in (0, 1) for item in value)
        if self.labels.kind == "multilabel" and truth_values and len(value) == len(classes):
            return [name for name, chosen in zip(classes, value, strict=True) if chosen]
        return value

    def read_scores(self, probabilities: Any, data: Any) -> tuple[Any, dict[str, Any]]:
        is_one = self.labels.kind == "multiclass"
        found = checked_probabilities(probabilities, (len(data.classes),), add_up=is_one)
        return (found.argmax() if is_one else found > 0.5).tolist(), dict(zip(data.classes, probabilities, strict=True))

    def show(self, inputs: Mapping[str, Array], paddings: Mapping[str, Padding], data: Any) -> dict[str, str]:
        shown = super().show(inputs, paddings, data)
        if "labels" in inputs:
            label = inputs["labels"].astype(bool) if self.labels.kind == "multilabel" else inputs["labels"]
            shown["labels"] = printable(str(self.read_prediction(label.tolist(), data)))
        return shown

    def settings(self) -> dict[str, Any]:
        weights = self.class_weights and self.class_weights.given
        return super().settings() | self.labels.settings() | {"class_weights": weights}

    def outputs(self) -> dict[str, Any]:
        return {"task": self.labels.kind, "classes": self.labels.classes}
