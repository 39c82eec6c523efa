"""What the pipeline asks of a task, and the answers that most tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa
from torch.serialization import add_safe_globals

from lightning_text_buckets.core.context import Context, SplitName as SplitName, Tokenizers
from lightning_text_buckets.core.field import Field, assemble, columns_in
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.core.limits import WindowUse
from lightning_text_buckets.core.options import options_of
from lightning_text_buckets.core.parts import Part as Part
from lightning_text_buckets.corpus import Block, Wanted, WantedColumns
from lightning_text_buckets.loading.augmentation import Row
from lightning_text_buckets.loading.inputs import Inputs
from lightning_text_buckets.store.ragged import Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tokens import Text, whole

if TYPE_CHECKING:
    from lightning_text_buckets.core.objective import Objective


class Peek(Protocol):
    """Gives the first block of each corpus of the first split, or none if one of them cannot be read."""

    def __call__(self, wanted: WantedColumns, *, several_only: bool = False) -> list[Block]: ...


@dataclass(frozen=True)
class Task(ABC):
    """One kind of corpus: the columns that it reads, how they become a batch, and what a model learns from that.

    Example::

        @dataclass(frozen=True)
        class Documents(Task):
            column: str = "text"

            @property
            def token_fields(self):
                return {"text": Field(self.column)}

            def encode(self, block, context):
                fields = context.tokenize(block)
                return ExampleTable(fields, fields["text"].lengths, {}, block.locate)

    A subclass is a frozen dataclass of plain values, and only ``encode`` is required. Its fields and the code of its
    methods are the key of the cache, and a resumed run must have the same fields. A task sees blocks and rows only,
    so it works unchanged whether they are cached, streamed, mixed, packed or sharded.

    Attributes:
        augmented_splits: The splits whose rows go through ``augment``.
        evaluates_as_trained: Whether ``encode`` may be told ``"train"`` for validation and test too, so that rows
            which are held out of the training split are tokenized once.
        learns_from_sample: Whether ``learn`` makes do with the first block of each corpus of a stream, and with no
            block where there is no training split. Otherwise those need a checkpoint.
        caches_facts: Whether ``learn`` uses no tokenizer, so that its result is cached and a warm start reads no row.
        windows: When a long row is split, by an ``encode`` that calls ``context.windows``: ``"never"``, ``"on
            request"`` by ``overlong="split"``, ``"by default"``, or ``"always"``, even in place of a truncation.
        default_overlap: The share of ``max_length`` that windows have in common, unless the user gave ``overlap``.
    """

    augmented_splits: ClassVar[Sequence[SplitName]] = ("train",)
    evaluates_as_trained: ClassVar[bool] = False
    learns_from_sample: ClassVar[bool] = False
    caches_facts: ClassVar[bool] = False
    windows: ClassVar[WindowUse] = "never"
    default_overlap: ClassVar[float] = 0.0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        add_safe_globals([cls])  # loading a task from hyperparameters sets its fields, and runs none of its code

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}  # and no cached property

    def _set(self, **checked: Any) -> None:
        """For ``__post_init__``: put options in their checked form, so that equal options are equal values."""
        vars(self).update(checked)

    # From a file to a table.

    @property
    def token_fields(self) -> Mapping[str, Field]:
        """The token sequences of a row, by name. Rows are batched by their lengths."""
        return {"text": Field()}

    @property
    def labelling(self) -> Labels | None:
        """For a task with classes or scores, how they are read. The pipeline then finds the classes."""
        return None

    @property
    def merges_equal_inputs(self) -> bool:
        """Whether validation and test make one row of those with equal inputs, which gets the strings of them all."""
        return False

    def for_corpus(self, peek: Peek) -> "Task":
        """The task that reads the user's corpus, where only its first rows tell which. It has the same fields."""
        return self

    def columns(self, split: SplitName) -> WantedColumns:
        """The columns to read, under the names that ``block.fields`` will have. By default, those of the fields."""
        wanted = {}
        for name, field in self.token_fields.items():
            columns = columns_in([name if field.column is None else field.column])
            wanted[name] = Wanted(columns, required=split != "predict" or not field.target)
        return {**wanted, **self.labelling.wanted(split)} if self.labelling else wanted

    def check_file(self, blocks: Iterator[Block], split: SplitName) -> Iterator[Block]:
        """Pass on the blocks of one file, and raise for a fault that no row shows by itself."""
        return blocks

    def texts(self, block: Block, name: str) -> list[Text]:
        """What a field tokenizes, and its vocabulary is counted from: one column, or two for a pair."""
        field = self.token_fields[name]
        arrays = [field.texts(column) for column in block.fields[name]]
        return assemble([] if field.column is None else [field.column], arrays, block.locate.name)

    def identities(self, block: Block) -> Iterator[str]:
        """What the model is given of each row. Rows that share it stay on one side of a validation split."""
        names = [name for name, field in self.token_fields.items() if not field.target]
        return rows_as_text([whole(text) for name in names for text in self.texts(block, name)])

    def links(self, block: Block) -> Ragged | None:
        """Any further numbers for each row. Rows that share one stay on one side too, with all of their identity."""
        return None

    def learn(self, blocks: Iterator[Block], tokenizers: Tokenizers) -> Mapping[str, Any]:
        """Plain values that are found once, from the rows to train on. Checkpoints keep them as ``learned.facts``."""
        return {}

    @abstractmethod
    def encode(self, block: Block, context: Context) -> ExampleTable:
        """Turn a block of text into token ids, and whatever else belongs to its rows. One row may become several."""

    # From a table to a batch.

    def inputs(self, context: Context) -> Inputs:
        """Each key of a batch: where its values come from, what pads them, and whether the model gets them."""
        return context.text_inputs()

    def augment(self, row: Row, rng: np.random.Generator, context: Context) -> Row:
        """New values for some keys of one row, which has an array for each key of its tokens, without padding.

        ``rng`` is seeded by the seed, the epoch and the row. Labels that are returned decide the row's targets.
        """
        return {}

    # From a batch to a result.

    def objective(self, context: Context) -> "Objective":
        """The loss, the predictions and the metrics that a model has for this task."""
        raise NotImplementedError(f"{type(self).__name__} has no objective(), so it needs a LightningModule of its own")

    def merge(self, parts: Sequence[Part]) -> Any:
        """One prediction for an input row, from the rows that ``encode`` made of it, which come in any order."""
        return parts[0].value

    def read_prediction(self, value: Any, data: Any) -> Any:
        """A prediction in the user's terms: class numbers become names, and token ids text.

        It goes through the DataModule's ``classes`` or ``decode``, which a user's subclass may override.
        """
        if self.labelling:
            return self.labelling.read_prediction(value, data.classes or [])
        return data.decode(value) if isinstance(value, list) and all(isinstance(each, int) for each in value) else value

    def inherit(self, saved: Mapping[str, Any]) -> "Task":
        """The task with which to evaluate a checkpoint, whose options were ``saved``."""
        return self

    def for_objective(self, objective: "Objective") -> "Task":
        """With no training split, the task for a model whose objective has ``learned`` how it was trained."""
        return self


def checked_task(task: Any) -> Task:
    """Refuse a task with an option that is no field, since the cache would not know when it changes."""
    if not isinstance(task, Task):
        raise ValueError(f"task must be an instance of a subclass of Task, got {task!r:.80}")
    names = {each.name for each in fields(task)}
    names |= {name for name in vars(task) if isinstance(getattr(type(task), name, None), cached_property)}
    if stray := [name for name in vars(task) if name not in names]:
        raise ValueError(
            f"{type(task).__name__} has {stray}, which are no fields, so the cache would not notice when they change. "
            "Make each a field, under @dataclass(frozen=True), or else a cached_property"
        )
    options_of(task)
    return task


def rows_as_text(columns: Sequence[pa.Array]) -> Iterator[str]:
    """A text for each row, which two rows share only if they are equal in every column."""
    return map(repr, zip(*(column.to_pylist() for column in columns), strict=True))
