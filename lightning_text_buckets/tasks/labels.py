"""From labels as they are written to class numbers and regression targets."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.arguments import one_of
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array, Ragged, distinct
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.classes import NUMBER, class_numbers, declared_classes, infer_classes, spelled_value

LabelKind = Literal["multiclass", "multilabel", "regression"]

_LIST = r"^\s*\[.*\]\s*$"


class Labels:
    """The labels of a task. They can be read apart from the text, so finding the classes tokenizes nothing.

    Attributes:
        classes: The name of each class number. None for regression, and until they are learned.
        declared: Whether a user gave the classes, in which case a label may also be a class's number.
    """

    def __init__(self, kind: LabelKind, classes: Sequence[Any] | None, separator: str) -> None:
        self.kind = one_of("task", kind, get_args(LabelKind))
        if kind == "regression" and classes is not None:
            raise ValueError(f"task='regression' takes no classes, got {classes!r}")
        if not isinstance(separator, str) or not separator:
            raise ValueError(f"label_separator must be one character or more, got {separator!r}")
        self.separator = separator
        self.classes = None if classes is None else declared_classes(classes)
        self.declared = self._given = classes is not None

    @property
    def key(self) -> list[str]:
        """What, with the text, decides the result of `read`."""
        return [self.kind, self.separator]

    @property
    def lacks_classes(self) -> bool:
        return self.classes is None and self.kind != "regression"

    def read(self, block: Block) -> ExampleTable:
        """A table whose column ``labels`` has each row's names or, for regression, its score."""
        column, *others = block.fields["label"]
        if others:
            raise CorpusError(f"{block.locate(0)}: label takes one file, got {len(others) + 1}")
        names = _read_names(column, self.separator if self.kind == "multilabel" else None, block.locate)
        labels = _read_scores(names, block.locate) if self.kind == "regression" else names
        return ExampleTable({}, np.ones(len(block), np.int8), {"labels": labels}, block.locate)

    def learn_classes(self, tables: Sequence[ExampleTable]) -> None:
        found = [_Distinct.of(table.columns["labels"], table.locate) for table in tables]

        def where(name: str) -> str:
            return next(each.where(name) for each in found if name in each.names)

        self.classes = infer_classes((name for each in found for name in each.names), where)

    def restore(self, kind: LabelKind, classes: list[str] | None, *, declared: bool) -> None:
        """Take a checkpoint's classes, unless the user gave some."""
        self.kind = kind
        if not self._given:
            self.classes, self.declared = classes, declared

    def encode(self, table: ExampleTable) -> Array | Ragged:
        """Each row's class number, its class numbers, or its score."""
        if self.kind == "regression":
            return table.columns["labels"]
        found = _Distinct.of(table.columns["labels"], table.locate)
        numbers = class_numbers(found.names, self.classes or [], found.where, declared=self.declared)[
            found.codes.values
        ]
        return numbers if self.kind == "multiclass" else Ragged(numbers, found.codes.lengths)

    def strata(self, table: ExampleTable) -> Array:
        """What a stratified sample sorts the rows by: the score, or else the rank of the row's rarest label."""
        if self.kind == "regression":
            return table.columns["labels"]
        names, codes, _ = _Distinct.of(table.columns["labels"], table.locate)
        by_frequency = np.argsort(np.bincount(codes.values, minlength=len(names)), kind="stable")
        rarest = np.full(len(table), len(names))
        np.minimum.at(rarest, np.repeat(np.arange(len(table)), codes.lengths), by_frequency.argsort()[codes.values])
        return rarest


class _Distinct(NamedTuple):
    """The distinct labels of some rows, and each row's as positions among them."""

    names: list[str]
    codes: Ragged
    locate: Callable[[int], str]

    @classmethod
    def of(cls, labels: Strings, locate: Callable[[int], str]) -> "_Distinct":
        names, codes = distinct(labels.lists)
        return cls(names.to_pylist(), codes, locate)

    def where(self, name: str) -> str:
        """The place of the first row with this label."""
        return self.locate(self.codes.row_of(int(np.argmax(self.codes.values == self.names.index(name)))))


def _read_names(column: pa.Array, separator: str | None, locate: Callable[[int], str]) -> Strings:
    """Split a column of text, or of lists, into labels. Without a separator, each row must have exactly one."""
    if pa.types.is_string(column.type):
        if separator and (row := pc.index(pc.match_substring_regex(column, _LIST), True).as_py()) >= 0:
            raise CorpusError(
                f"{locate(row)}: the labels {column[row].as_py()!r} are a list saved as text. Join them with "
                f"{separator!r} and no brackets, or save the file as JSON Lines or Parquet"
            )
        one_each = np.arange(len(column) + 1, dtype=np.int32)
        column = pc.split_pattern(column, separator) if separator else pa.ListArray.from_arrays(one_each, column)
    names = pc.utf8_trim_whitespace(pc.list_flatten(column))
    written = pc.not_equal(names, "")
    rows = pc.list_parent_indices(column).filter(written).to_numpy()
    counts = np.bincount(rows, minlength=len(column))
    if not separator and (wrong := np.flatnonzero(counts != 1)).size:
        row = int(wrong[0])
        if counts[row]:
            raise CorpusError(f"{locate(row)}: the row has {counts[row]} labels; pass task='multilabel'")
        raise CorpusError(f"{locate(row)}: the label is empty; rows without labels belong in predict")
    labels = Strings.from_arrow(pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), names.filter(written)))
    if separator and set(map(spelled_value, (found := _Distinct.of(labels, locate)).names)) <= {0, 1, "false", "true"}:
        pairs, times = np.unique(rows * len(found.names) + found.codes.values, return_counts=True)
        if (repeated := pairs[times > 1]).size:
            raise CorpusError(
                f"{locate(int(repeated[0]) // len(found.names))}: the labels look like a 0 or 1 for each class. "
                "Give the names or the numbers of the classes that apply instead"
            )
    return labels


def _read_scores(labels: Strings, locate: Callable[[int], str]) -> Array:
    """Read one finite number a row."""
    names = labels.lists.flatten()
    scores = pc.if_else(pc.match_substring_regex(names, NUMBER), names, "nan").cast(pa.float32()).to_numpy()
    if (wrong := np.flatnonzero(~np.isfinite(scores))).size:
        row = int(wrong[0])
        raise CorpusError(
            f"{locate(row)}: task='regression' needs a finite number such as 2.5, got {names[row].as_py()!r}"
        )
    return scores
