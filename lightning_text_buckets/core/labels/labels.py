"""From the labels of a block to class numbers and regression targets, and from predictions back."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.common.arguments import flag, store_checked
from lightning_text_buckets.core.field import as_columns
from lightning_text_buckets.core.labels import ambiguous, classes as class_rules
from lightning_text_buckets.core.labels.parsing import (
    RowLabels,
    as_lists,
    chosen_positions,
    read_scores,
    refuse_zeros_and_ones,
)
from lightning_text_buckets.core.labels.scores import checked_probabilities
from lightning_text_buckets.core.labels.weights import checked_weights
from lightning_text_buckets.core.learned import Learned, Rules
from lightning_text_buckets.core.options import NOT_ENCODED
from lightning_text_buckets.corpus import Block, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.inputs import PerRow
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array, Ragged, distinct, row_lengths
from lightning_text_buckets.store.table import ExampleTable

LabelKind = Literal["multiclass", "multilabel", "regression"]


@dataclass(frozen=True)
class Labels:
    """How a task's labels are read. They are read apart from the text, so finding the classes tokenizes nothing.

    Args:
        columns: The column of the labels or, for ``multilabel``, a column of 0 and 1 for each class.
        kind: ``"multiclass"``, ``"multilabel"`` or ``"regression"``.
        is_kind_assumed: Whether nobody chose the kind, so that labels which look like several are an error.
        classes, separator, unlabelled, multi_hot, decimal_comma, weights: As ``ClassificationDataModule`` takes them.
    """

    columns: Any = "label"
    kind: LabelKind | Literal["tags"] = "multiclass"
    _: KW_ONLY
    is_kind_assumed: bool = field(default=False, metadata=NOT_ENCODED)
    classes: Any = field(default=None, metadata=NOT_ENCODED)
    separator: str = ","
    unlabelled: Any = None
    multi_hot: bool = False
    decimal_comma: bool = False
    weights: Any = field(default=None, metadata=NOT_ENCODED)

    list_separator: ClassVar[str] = ","  # between the items of a prediction, in a line of text

    def __post_init__(self) -> None:
        given = self.columns
        object.__setattr__(self, "columns", as_columns("label", given))
        object.__setattr__(self, "unlabelled", class_rules.declared_marks(self.unlabelled))
        object.__setattr__(self, "weights", checked_weights(self.weights))
        store_checked(self, flag, "multi_hot")
        store_checked(self, flag, "decimal_comma")
        if self.kind == "regression" and self.classes is not None:
            raise ValueError(f"task='regression' takes no classes, got {self.classes!r}")
        if not isinstance(self.separator, str) or not self.separator:
            raise ValueError(f"label_separator must be one character or more, got {self.separator!r}")
        if not self.columns or (self._is_zeros_and_ones and self.kind != "multilabel"):
            raise ValueError(
                f"label takes one column, and several or multi_hot=True only with task='multilabel', got {given!r}"
            )
        if self.weights is not None and self.kind in ("multilabel", "regression"):
            raise ValueError(
                "class_weights gives each row the weight of its one class, so it does not go with "
                f"task={self.kind!r}. Weigh the rows with weight=, or the labels with your loss's pos_weight"
            )
        if self.classes is not None:
            object.__setattr__(self, "classes", class_rules.declared_classes(self.classes))

    @property
    def given(self) -> Learned:
        """The classes that the options name: as ``classes``, or as a column for each."""
        by_column = class_rules.declared_classes(self.columns) if len(self.columns) > 1 else None
        return Learned(self.classes or by_column, numbered=self.classes is not None)

    def wanted(self, split: str) -> WantedColumns:
        """For a task's ``columns``."""
        return {"label": Wanted(self.columns, kind="label", required=split != "predict")}

    def encode(self, block: Block, learned: Learned) -> dict[str, Any]:
        """For a table's columns: each row's class number, numbers or score as ``labels``, and the ``unlabelled``."""
        lists, unlabelled, width = self._parse(block, learned.rules)
        if self.kind == "regression":
            return {"labels": self._scores(lists, unlabelled, block), "unlabelled": unlabelled}
        found, classes = RowLabels.of(lists, block.locate), learned.classes or []
        if self.multi_hot:
            if width != len(classes) and not unlabelled.all():
                raise CorpusError(
                    f"{block.locate(0)}: the row has {width} values, and there are {len(classes)} classes"
                )
            found = found.renamed(classes)
        elif listed := [*map(str, self.columns)] if len(self.columns) > 1 else block.class_names:
            own_order = len(self.columns) > 1
            found = found.renamed(class_rules.match_listed(listed, learned, block.locate.name, own_order=own_order))
        numbers = _numbers(found, learned)
        if self.kind != "multiclass":
            return {"labels": Ragged(numbers, found.codes.lengths), "unlabelled": unlabelled}
        labels = np.zeros(len(block), np.int64)
        labels[~unlabelled] = numbers
        return {"labels": labels, "unlabelled": unlabelled}

    def input(self, learned: Learned) -> PerRow:
        """For a task's ``inputs``: class numbers, rows of 0 and 1, or scores."""
        if self.kind == "multilabel":
            return PerRow("labels", convert=partial(_zeros_and_ones, len(learned.classes or [])))
        return PerRow("labels", pad=IGNORED_LABEL if self.kind == "multiclass" else None)

    def target_classes(self, table: ExampleTable) -> Ragged:
        """The classes of each row of an encoded table."""
        labels = table.columns["labels"]
        return labels if isinstance(labels, Ragged) else Ragged(labels, np.ones(len(table), np.int64))

    def read_prediction(self, value: Any, classes: Sequence[str]) -> Any:
        """A class number becomes its name, and a truth value for each class a list of names."""
        if self.kind == "multiclass" and isinstance(value, int):
            return class_rules.class_name(value, classes)
        truth_values = isinstance(value, list) and all(isinstance(item, int) and item in (0, 1) for item in value)
        if self.kind == "multilabel" and truth_values and len(value) == len(classes):
            return [name for name, chosen in zip(classes, value, strict=True) if chosen]
        return value

    def read_scores(self, probabilities: Any, classes: Sequence[str]) -> tuple[Any, dict[str, Any]]:
        """From a row's probability of each class to a value for ``read_prediction``, and the scores by class name."""
        is_one = self.kind == "multiclass"
        found = checked_probabilities(probabilities, (len(classes),), add_up=is_one)
        return (found.argmax() if is_one else found > 0.5).tolist(), dict(zip(classes, probabilities, strict=True))

    # For the pipeline, which reads the labels of a whole split before it knows the classes.

    def read(self, block: Block, rules: Rules) -> ExampleTable:
        """A table with each row's names or its score under ``labels``, and a mask of the ``unlabelled`` rows."""
        lists, unlabelled, width = self._parse(block, rules)
        labels: Any = self._scores(lists, unlabelled, block) if self.kind == "regression" else Strings.from_arrow(lists)
        if block.class_names and self.kind != "regression":
            names, codes, _ = RowLabels.of(lists, block.locate).renamed(block.class_names)
            named = pa.array(names, pa.string()).take(codes.values)
            labels = Strings.from_arrow(pa.LargeListArray.from_arrays(lists.offsets, named))
        may_be_header = np.asarray(block.locate.numbers) == block.possible_header_line
        columns = {"labels": labels, "unlabelled": unlabelled, "may be a header": may_be_header}
        if self.multi_hot:
            columns["width"] = np.full(len(block), width, np.int32)
        return ExampleTable({}, np.ones(len(block), np.int8), columns, block.locate)

    def names_in(self, table: ExampleTable) -> list[str]:
        """The labels in a table of `read`. Rows of 0 and 1 have positions, and no names."""
        return [] if self._is_zeros_and_ones or self.kind == "regression" else _labels_in(table).names

    def find_classes(self, tables: Sequence[ExampleTable], listed: Sequence[str]) -> list[str]:
        """The classes that the files have ``listed``, in their order, and then any others that rows have."""
        if self.multi_hot:
            width = int(tables[0].columns["width"].max())
            ambiguous.refuse_too_many(width, lambda: tables[0].locate(0))
            return [str(number) for number in range(width)]
        found = list(map(_labels_in, tables))

        def where(name: str) -> str:
            return next(each.where(name) for each in found if name in each.names)

        # A corpus of a mix that lists no classes may still number its labels as the others do.
        known = {*listed, *range(len(listed))}
        names = dict.fromkeys(name for each in found for name in each.names)
        new = [name for name in names if name not in known and class_rules.spelled_value(name) not in known]
        if not (listed or new):
            raise CorpusError(f"{tables[0].locate(0)}: neither this row nor any other has a label")
        ambiguous.refuse_too_many(len(new), lambda: where(new[ambiguous.MOST_CLASSES]))
        for table, labels in zip(tables, found, strict=True):
            ambiguous.refuse_header(labels, table.columns["may be a header"])
        self._refuse_ambiguous(new, where, found)
        return [*listed, *self._in_order(new)]

    def check(self, table: ExampleTable, learned: Learned) -> None:
        """Raise for a label of a whole split that is no class, also where each block alone could be read."""
        if not self._is_zeros_and_ones:
            _numbers(_labels_in(table), learned)

    def strata(self, table: ExampleTable) -> Array:
        """What a stratified sample sorts the rows by: the score, or else the rank of the row's rarest label."""
        if self.kind == "regression":
            return table.columns["labels"]
        names, codes, _ = _labels_in(table)
        by_frequency = np.argsort(np.bincount(codes.values, minlength=len(names)), kind="stable")
        rarest = np.full(len(table), len(names))
        np.minimum.at(rarest, np.repeat(np.arange(len(table)), codes.lengths), by_frequency.argsort()[codes.values])
        return rarest

    @property
    def _is_zeros_and_ones(self) -> bool:
        return self.multi_hot or len(self.columns) > 1

    def _refuse_ambiguous(self, names: list[str], where: Callable[[str], str], found: Sequence[RowLabels]) -> None:
        ambiguous.refuse_column_name(names, where, self.columns[0])
        ambiguous.refuse_marks(names, where)
        ambiguous.refuse_scores(names, where)
        if self.kind == "multilabel":
            several = any(each.codes.lengths.max() > 1 for each in found)
            ambiguous.refuse_other_separator(names, where, self.separator, some_row_has_several=several)
        ambiguous.refuse_other_spellings(names, where)
        if self.is_kind_assumed:
            ambiguous.refuse_several(names, where)

    def _in_order(self, names: list[str]) -> list[str]:
        return class_rules.in_order(names)

    def _parse(self, block: Block, rules: Rules) -> tuple[pa.Array, Array, int]:
        """Each row's labels, a mask of the unlabelled rows (which get none), and the length of a 0/1 row."""
        columns, locate = block.fields["label"], block.locate
        if len(columns) != len(self.columns):
            raise CorpusError(f"{locate(0)}: label takes one file for each of its columns, got {len(columns)}")
        if len(columns) > 1:
            cells = pa.concat_arrays([each.cast(pa.string()) for each in columns])
            by_row = cells.take(np.arange(len(cells)).reshape(len(columns), -1).T.ravel())
            lists = pa.LargeListArray.from_arrays(np.arange(0, len(cells) + 1, len(columns)), by_row)
        else:
            separator = self.separator if self.kind == "multilabel" else None
            lists = as_lists(columns[0], separator, locate, saved_lists=rules.saved_lists)
        unlabelled = self._unlabelled(lists, block.class_names or ())
        if unlabelled.any():
            lists = pc.if_else(unlabelled, pa.scalar([], lists.type), lists)
        if self._is_zeros_and_ones:
            chosen, width = chosen_positions(RowLabels.of(lists, locate), unlabelled)
            return chosen, unlabelled, width
        if self.kind == "multilabel":
            if not block.class_names:  # a ClassLabel's values are class numbers
                refuse_zeros_and_ones(RowLabels.of(lists, locate))
        elif (wrong := np.flatnonzero((row_lengths(lists) != 1) & ~unlabelled)).size:
            row = int(wrong[0])
            if count := len(lists[row]):
                raise CorpusError(f"{locate(row)}: the row has {count} labels; pass task='multilabel'")
            raise CorpusError(
                f"{locate(row)}: the label is empty. Pass unlabelled=[''] to drop such rows, or put them in predict"
            )
        return lists, unlabelled, 0

    def _unlabelled(self, lists: pa.Array, listed: Sequence[str]) -> Array:
        if not self.unlabelled:
            return np.zeros(len(lists), dtype=bool)
        names, codes = distinct(lists)
        marks = set(map(class_rules.spelled_value, self.unlabelled))
        marks |= {number for number, name in enumerate(listed) if name in marks}  # a mark may be a listed name
        is_mark = np.array([class_rules.spelled_value(name) in marks for name in names.to_pylist()], dtype=bool)
        return (codes.keep(is_mark[codes.values]).lengths > 0) | ((codes.lengths == 0) & ("" in marks))

    def _scores(self, lists: pa.Array, unlabelled: Array, block: Block) -> Array:
        scores = np.zeros(len(block), np.float32)
        scores[~unlabelled] = read_scores(
            lists.flatten(), block.locate[np.flatnonzero(~unlabelled)], decimal_comma=self.decimal_comma
        )
        return scores


def _labels_in(table: ExampleTable) -> RowLabels:
    return RowLabels.of(table.columns["labels"].lists, table.locate)


def _numbers(found: RowLabels, learned: Learned) -> Array:
    numbers = class_rules.class_numbers(found.names, learned.classes or [], found.where, declared=learned.numbered)
    return numbers[found.codes.values]


def _zeros_and_ones(classes: int, chosen: Ragged) -> Array:
    rows = np.zeros((len(chosen.lengths), classes), dtype=np.float32)
    rows[np.repeat(np.arange(len(rows)), chosen.lengths), chosen.values] = 1
    return rows
