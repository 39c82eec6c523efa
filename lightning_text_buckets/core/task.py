"""What the pipeline asks of a task, and the answers that most tasks share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from lightning_text_buckets.core.field import (
    Field,
    TextColumn,
    assemble,
    describe_field,
    fixed_texts,
    has_default_options,
    per_field,
)
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.core.labels.weights import ClassWeights
from lightning_text_buckets.core.limits import Limits
from lightning_text_buckets.core.showing import show_ids
from lightning_text_buckets.corpus import Block, CorpusError, WantedColumns
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.collator import Collator, Padding
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable, Selection
from lightning_text_buckets.tokens import BadRow, FieldEncoder, Text, Tokenizer, whole

SplitName = Literal["train", "val", "test", "predict"]
Tokenizers = Mapping[str, Tokenizer]

# The rules by which a corpus is read. A run keeps those that it began with.
# 2 adds a ClassLabel's names, and a classifier's columns beside input_ids.
# 3 refuses what is ambiguous, and adds a language model's masks.
READING = 3


class Task(ABC):
    """One kind of corpus: the columns that it wants, and how they become a model's inputs.

    A task sees blocks and tables only, so it works unchanged whether its rows are cached, streamed, mixed or sharded.

    Attributes:
        fields: The token sequences of an example, by name.
        text_columns: For each field, the columns or templates of its text: one, or two for a pair.
        output_field: The field that a DataModule's ``vocab_size``, ``pad_id`` and ``decode`` refer to.
        list_separator: What stands between the items of a prediction that is a list, in a line of text.
        labels: For a task with a class or a score in each row, how those are read.
        class_weights: For a task in which each target has one class, how much each class weighs.
        merges_equal_inputs: Whether evaluation makes one example of the rows with equal inputs.
        reading: The rules in force: `READING`, or those of a checkpoint.
    """

    fields: dict[str, Field]
    text_columns: Mapping[str, Sequence[TextColumn]] = {}
    output_field: str
    list_separator = ","
    limits: Limits
    labels: Labels | None = None
    class_weights: ClassWeights | None = None
    merges_equal_inputs = False
    reading = READING

    @property
    def strict(self) -> bool:
        return self.reading >= 3

    def read_as(self, reading: int) -> None:
        self.reading = reading
        if self.labels:
            self.labels.by_name, self.labels.strict = reading >= 2, self.strict

    @abstractmethod
    def wanted(self, split_name: SplitName, *, aligned: bool) -> WantedColumns:
        """The columns to read. ``aligned`` says that the user gave a file for each field, in place of columns."""

    @abstractmethod
    def encode(self, block: Block, split_name: SplitName, tokenizers: Tokenizers) -> ExampleTable:
        """Turn a block of text into token ids, and whatever else belongs to its rows."""

    @abstractmethod
    def collator(self, split_name: SplitName, tokenizers: Tokenizers) -> Collator:
        """What makes batches from the tables of ``encode``."""

    @abstractmethod
    def read_prediction(self, value: Any, data: Any) -> Any:
        """What ``predict_step`` returned for one row, in the user's terms.

        It goes through the DataModule's ``decode`` or ``classes``, which a user's subclass may override.
        """

    def prediction_parts(self, batch: Batch, values: list[Any]) -> list[Any]:
        """From each real row's value of ``predict_step``, the part that it adds to its input row's prediction."""
        return values

    def join_prediction(self, parts: list[Any]) -> Any:
        """One value for ``read_prediction``, from the parts of an input row. Most tasks make one row of each."""
        return parts[0]

    def read_scores(self, probabilities: Any, data: Any) -> tuple[Any, dict[str, Any]]:
        """From a row's probability of each class to a value for ``read_prediction``, and the same by class name."""
        raise NotImplementedError

    def encoding_key(self, split_name: SplitName, tokenizers: Tokenizers) -> dict[str, Any]:
        """Plain values that, with the text, decide what ``encode`` returns. The cache relies on none being left out."""
        encoders = self.encoders(split_name, tokenizers)
        fields = [[name, each.key, self.fields[name].joins] for name, each in encoders.items()]  # their order counts
        return {"task": type(self).__qualname__, "fields": fields, "templates": self.templates()}

    def templates(self) -> dict[str, Any] | None:
        """The fixed text of each field that has any."""
        return {name: fixed for name, texts in self.text_columns.items() if (fixed := fixed_texts(texts))} or None

    def is_input(self, name: str) -> bool:
        """Whether prediction reads this one of ``text_columns``."""
        return not self.fields[name].target

    def texts(self, block: Block, name: str) -> list[Text]:
        """What a field tokenizes: one text, or two for a pair."""
        arrays = [self.fields[name].texts(column) for column in block.fields[name]]
        return assemble(self.text_columns.get(name, ()), arrays, block.locate.name)

    def vocabulary_texts(self, block: Block, name: str) -> list[pa.Array]:
        """What a field's vocabulary is counted from: texts, or lists of words that are encoded one by one."""
        return list(map(whole, self.texts(block, name)))

    def tokenizer_of_each_field(self, given: Any) -> dict[str, Any]:
        """Spread the user's ``tokenizer`` argument over the fields."""
        return per_field("tokenizer", given, self.fields, default=None)

    def encoders(self, split_name: SplitName, tokenizers: Tokenizers) -> dict[str, FieldEncoder]:
        """An encoder for each field that the split has. Prediction has no targets."""
        return {
            name: FieldEncoder(
                tokenizers[name],
                max_length=self.limits.max_length[name],
                target=field.target,
                start=field.start,
                end=field.end,
                truncation_side=self.limits.sides.get(name),
                reverse=bool(field.reverse),
            )
            for name, field in self.fields.items()
            if split_name != "predict" or not field.target
        }

    def tokenize(self, block: Block, split_name: SplitName, tokenizers: Tokenizers) -> dict[str, TokenColumn]:
        columns = {}
        for name, encoder in self.encoders(split_name, tokenizers).items():
            try:
                columns[name] = encoder.encode(self.texts(block, name))
            except BadRow as error:
                raise CorpusError(f"{block.locate(error.row)}: in the {name}, {error}") from None
        return columns

    def reasons_to_drop(self, table: ExampleTable, split_name: SplitName) -> Iterator[tuple[str, Array]]:
        """Each reason not to use a row, with a mask of the rows that it applies to."""
        return self.limits.reasons_to_drop(table) if split_name == "train" else iter(())

    def oddities(self, table: ExampleTable) -> Iterator[tuple[str, Array]]:
        """The same for rows that are used, but that the user should hear of."""
        return ((f"an empty {name}", column.empty) for name, column in table.fields.items())

    def select(self, table: ExampleTable, split_name: SplitName, kept: Array) -> Selection:
        """Choose among the rows of the mask ``kept``. A row that is dropped counts once, under its first reason."""
        dropped = Counter[str]()
        for reason, unfit in self.reasons_to_drop(table, split_name):
            dropped[f"dropped for {reason}"] = int(np.count_nonzero(kept & unfit))
            kept = kept & ~unfit
        if split_name == "train":
            self.limits.refuse_overlong(table, kept)
        odd = Counter({f"with {what}": int(np.count_nonzero(kept & rows)) for what, rows in self.oddities(table)})
        return Selection(table, np.flatnonzero(kept), +dropped, self.limits.count_truncated(table, kept), +odd)

    def target_classes(self, table: ExampleTable) -> Ragged:
        """For a task with ``class_weights``, the class of each of a row's targets."""
        return Ragged(table.columns["labels"], np.ones(len(table), np.int64))

    def inputs(self, block: Block) -> Iterator[str]:
        """What the model is given of each row. Rows with equal inputs stay on one side of a validation split."""
        names = [name for name, field in self.fields.items() if not field.target]
        return rows_as_text([whole(text) for name in names for text in self.texts(block, name)])

    @property
    def inputs_key(self) -> Any:
        """Plain values that, with the text, decide what ``inputs`` returns."""
        fields = [[name, field.target, field.joins] for name, field in self.fields.items()]
        return [type(self).__qualname__, fields, self.templates(), self.merges_equal_inputs]

    def check_file(self, blocks: Iterator[Block], split_name: SplitName) -> Iterator[Block]:
        """Pass on the blocks of one file, and raise for a fault that no row shows by itself."""
        return blocks

    def show(self, inputs: Mapping[str, Array], paddings: Mapping[str, Padding], data: Any) -> dict[str, str]:
        """One row of a batch in words, by input. What the model or the loss ignores is in brackets."""
        return {
            padding.ids_key: show_ids(inputs[padding.ids_key], padding.real(inputs), data.tokenizers[name])
            for name, padding in paddings.items()
            if padding.ids_key in inputs
        }

    def settings(self) -> dict[str, Any]:
        """The options that training must keep on resuming. One that is None is as good as absent."""
        return {
            "fields": {name: describe_field(field) for name, field in self.fields.items()},
            "templates": self.templates(),
            **self.limits.settings(),
        }

    def outputs(self) -> dict[str, Any]:
        """Values, such as the classes, that give a model's outputs their meaning. They must match a checkpoint's."""
        return {}

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that rows can be encoded later as they were for training."""
        settings, balanced = self.settings(), self.class_weights and self.class_weights.balanced
        return {
            "fields": settings["fields"],
            "templates": settings["templates"],
            "reading": self.reading,
            **self.limits.state(),
            **self.outputs(),
            **({"classes_were_declared": self.labels.declared, "balanced_weights": balanced} if self.labels else {}),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take from a checkpoint what would be learned from the training split, or was left at its default."""
        self.limits.load_state(state)
        self.resume(state)
        self._restore_classes(state)
        for name in self.fields.keys() & state["fields"].keys():
            if has_default_options(self.fields[name]):
                self.fields[name] = Field(**state["fields"][name] | {"column": self.fields[name].column})

    def resume(self, state: Mapping[str, Any]) -> bool:
        """Read the corpus by the rules of the run that saved a checkpoint. Returns whether they are other rules."""
        before = self.reading
        self.read_as(state.get("reading", 1))
        if not self.strict:  # today's rules might find other classes in the same file, or refuse it
            self._restore_classes(state)
        return self.reading != before

    def _restore_classes(self, state: Mapping[str, Any]) -> None:
        if self.labels:
            self.labels.restore(state)
        if self.class_weights:
            self.class_weights.balanced = state.get("balanced_weights")


def rows_as_text(columns: Sequence[pa.Array]) -> Iterator[str]:
    """A text for each row, which two rows share only if they are equal in every column."""
    return map(repr, zip(*(column.to_pylist() for column in columns), strict=True))
