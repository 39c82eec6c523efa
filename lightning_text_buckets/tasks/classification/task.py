"""Texts, or pairs of texts, with a class, several classes or a score each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np

from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import Field, as_text_columns, assemble, columns_in
from lightning_text_buckets.core.labels.labels import LabelKind, Labels
from lightning_text_buckets.core.labels.weights import GivenWeights
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.options import LEARNED, NOT_ENCODED
from lightning_text_buckets.core.parts import Part
from lightning_text_buckets.core.task import Task
from lightning_text_buckets.core.tokenized import is_blank, value_per_token, without_padding
from lightning_text_buckets.corpus import Block, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.inputs import Inputs, PerRow
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.classification.merging import merge_windows
from lightning_text_buckets.tasks.classification.totals import refuse_totals
from lightning_text_buckets.tokens import Text


@dataclass(frozen=True)
class ClassificationTask(Task):
    """Its one field is ``text``, and each row adds one term to the loss, which its windows share.

    Its DataModule describes the options.
    """

    text: Any = "text"
    label: Any = "label"
    task: LabelKind | None = field(default=None, metadata=LEARNED)
    classes: Sequence[Any] | None = field(default=None, metadata=LEARNED)
    label_separator: str = ","
    multi_hot: bool = False
    decimal_comma: bool = False
    unlabelled: Sequence[Any] | None = None
    class_weights: GivenWeights = field(default=None, metadata=NOT_ENCODED)

    evaluates_as_trained = True
    windows = "on request"

    def __post_init__(self) -> None:
        if len(texts := as_text_columns("text", self.text)) not in (1, 2):
            raise ValueError(f"text takes one column or two, got {self.text!r}")
        labels = self.labelling
        self._set(text=texts, label=labels.columns, classes=labels.classes)
        self._set(unlabelled=labels.unlabelled, class_weights=labels.weights)

    @cached_property
    def labelling(self) -> Labels:
        return Labels(
            self.label,
            one_of("task", "multiclass" if self.task is None else self.task, get_args(LabelKind)),
            is_kind_assumed=self.task is None,
            classes=self.classes,
            separator=self.label_separator,
            unlabelled=self.unlabelled,
            multi_hot=self.multi_hot,
            decimal_comma=self.decimal_comma,
            weights=self.class_weights,
        )

    def columns(self, split: SplitName) -> WantedColumns:
        siblings = {key: Wanted((column,), required=False) for key, column in self._siblings.items()}
        return {"text": Wanted(columns_in(self.text)), **self.labelling.wanted(split), **siblings}

    def check_file(self, blocks: Iterator[Block], split: SplitName) -> Iterator[Block]:
        if split == "predict" or self.task == "multilabel" or self.classes is not None:
            return blocks
        return refuse_totals(blocks, self.labelling.unlabelled)

    def texts(self, block: Block, name: str) -> list[Text]:
        texts = assemble(self.text, list(map(Field().texts, block.fields[name])), block.locate.name)
        if len(texts) > 2:
            raise CorpusError(f"{block.locate(0)}: {name} is given {len(texts)} files, and takes at most 2")
        return [without_padding(column, block, "text") for column in texts]

    def encode(self, block: Block, context: Context) -> ExampleTable:
        columns = {} if context.split == "predict" else self.labelling.encode(block, context.learned)
        texts, splits = self.texts(block, "text"), context.limits.splits
        tokens = context.tokenize_whole(block) if splits else context.tokenize(block)["text"]
        half_empty = is_blank(texts[0]) != is_blank(texts[1]) if texts[1:] else np.zeros_like(tokens.empty)
        if self._siblings:
            type_ids = np.zeros(len(tokens.ids), np.uint8)
            if (given := value_per_token(block, "token_type_ids", "text", default=0)) is not None:
                given = without_padding(given, block, "text")
                type_ids[:] = given.flatten() if splits else context.encoders["text"].truncate_like(texts[0], given)
            tokens = tokens.with_values(type_ids=type_ids)
        noted = {"an empty text on one side of the pair": half_empty}
        if not splits:
            return ExampleTable({"text": tokens}, np.ones(len(block), np.int8), columns, block.locate, noted=noted)
        windows = context.windows(tokens, block)
        columns, noted = ({name: windows.take(each) for name, each in part.items()} for part in (columns, noted))
        targets, columns["windows"] = np.ones(len(windows.rows), np.int8), windows.counts
        return windows.table("text", block, targets, columns, share_weight=context.split != "predict", noted=noted)

    def inputs(self, context: Context) -> Inputs:
        labels = {} if context.split == "predict" else {"labels": self.labelling.input(context.learned)}
        windows = {"windows": PerRow("windows", to_model=False)} if context.limits.splits else {}
        return {**context.text_inputs(), **labels, **windows}

    def objective(self, context: Context) -> Objective:
        return Objective.of(self.labelling.kind)

    def merge(self, parts: Sequence[Part]) -> Any:
        values = [part.value for part in parts]
        return merge_windows(values, self.labelling.kind) if values[1:] else values[0]

    def read_prediction(self, value: Any, data: Any) -> Any:
        """Windows are merged as probabilities, so there those stand for the classes that they favor."""
        are_scores = isinstance(value, list) and len(value) == len(data.classes or ()) and float in map(type, value)
        if are_scores and data.context("predict").limits.splits:
            value = (np.argmax(value) if self.labelling.kind == "multiclass" else np.greater(value, 0.5)).tolist()
        return super().read_prediction(value, data)

    def inherit(self, saved: Mapping[str, Any]) -> Task:
        return replace(self, task=self.task or saved.get("task"))

    @property
    def _siblings(self) -> dict[str, str]:
        """The columns that a Hugging Face tokenizer puts beside ``input_ids``, where that is the text."""
        (name, *others) = self.text
        if others or not isinstance(name, str) or not name.endswith("input_ids"):
            return {}
        return {key: name.removesuffix("input_ids") + key for key in ("token_type_ids", "attention_mask")}
