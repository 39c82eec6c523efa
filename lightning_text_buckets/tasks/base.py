"""What the pipeline asks of a task, and the answers that most tasks share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from lightning_text_buckets.corpus import Block, CorpusError, WantedColumns
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable, Selection
from lightning_text_buckets.tasks.field import Field, describe_field, has_default_options, per_field
from lightning_text_buckets.tasks.labels import Labels
from lightning_text_buckets.tasks.limits import Limits
from lightning_text_buckets.tokens import BadRow, FieldEncoder, Tokenizer

SplitName = Literal["train", "val", "test", "predict"]
Tokenizers = Mapping[str, Tokenizer]


class Task(ABC):
    """One kind of corpus: the columns that it wants, and how they become a model's inputs.

    A task sees blocks and tables only, so it works unchanged whether its rows are cached, streamed, mixed or sharded.

    Attributes:
        fields: The token sequences of an example, by name.
        output_field: The field that a DataModule's ``vocab_size``, ``pad_id`` and ``decode`` refer to.
        labels: For a task with a class or a score in each row, how those are read.
    """

    fields: dict[str, Field]
    output_field: str
    limits: Limits
    labels: Labels | None = None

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

    def encoding_key(self, split_name: SplitName, tokenizers: Tokenizers) -> dict[str, Any]:
        """Plain values that, with the text, decide what ``encode`` returns. The cache relies on none being left out."""
        encoders = self.encoders(split_name, tokenizers)
        fields = [[name, each.key, self.fields[name].joins] for name, each in encoders.items()]  # their order counts
        return {"task": type(self).__qualname__, "fields": fields}

    def texts(self, block: Block, name: str) -> list[pa.Array]:
        """What a field tokenizes: one column, or two for a pair."""
        return [self.fields[name].texts(column) for column in block.fields[name]]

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

    def settings(self) -> dict[str, Any]:
        """The options that training must keep on resuming. One that is None is as good as absent."""
        return {
            "fields": {name: describe_field(field) for name, field in self.fields.items()},
            **self.limits.settings(),
        }

    def outputs(self) -> dict[str, Any]:
        """Values, such as the classes, that give a model's outputs their meaning. They must match a checkpoint's."""
        return {}

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that rows can be encoded later as they were for training."""
        return {"fields": self.settings()["fields"], "max_length": self.limits.max_length, **self.outputs()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take from a checkpoint what would be learned from the training split, or was left at its default."""
        self.limits.restore(state["max_length"])
        for name in self.fields.keys() & state["fields"].keys():
            if has_default_options(self.fields[name]):
                self.fields[name] = Field(**state["fields"][name] | {"column": self.fields[name].column})

    def resume(self, state: Mapping[str, Any]) -> bool:
        """Read the corpus by the rules of the release that saved a checkpoint. Returns whether they are other rules."""
        return False
