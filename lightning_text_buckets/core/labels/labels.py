"""From the labels of a block to class numbers and regression targets."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.common.arguments import Default, flag, one_of
from lightning_text_buckets.core.labels import ambiguous as ambiguous_labels, classes as class_rules
from lightning_text_buckets.core.labels.parsing import (
    Written,
    as_lists,
    chosen_positions,
    read_scores,
    refuse_zeros_and_ones,
)
from lightning_text_buckets.corpus import Block, Column, CorpusError
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array, Ragged, distinct, row_lengths
from lightning_text_buckets.store.table import ExampleTable

LabelKind = Literal["multiclass", "multilabel", "regression"]

_PIECE_OF_SAVED_LIST = re.compile(r"""\{|\(['"]|\([^)]*$|\(?\)$""")


class _DefaultKind(Default, str):
    pass


DEFAULT_KIND: Any = _DefaultKind("multiclass")


class Labels:
    """The labels of a task. They can be read apart from the text, so finding the classes tokenizes nothing.

    Attributes:
        classes: The name of each class number. None for regression, and until they are learned.
        declared: Whether a user or a file listed the classes, in which case a label may also be a class's number.
        is_fixed: Whether the user or a checkpoint gave the classes, so that a model's do not replace them.
        by_name: Whether a file's own names for its class numbers are used.
        strict: Whether other names for a file's classes are refused, and not taken in order.
        marks: The labels of unlabelled rows.
    """

    def __init__(
        self,
        kind: LabelKind,
        columns: Sequence[Column],
        *,
        classes: Sequence[Any] | None,
        separator: str,
        unlabelled: Sequence[Any] | None,
        multi_hot: bool,
        decimal_comma: bool,
    ) -> None:
        self._kind_was_given = not isinstance(kind, Default)
        self.kind: LabelKind = one_of("task", kind if self._kind_was_given else "multiclass", get_args(LabelKind))
        self.columns, self._multi_hot = tuple(columns), flag("multi_hot", multi_hot)
        self._decimal_comma = flag("decimal_comma", decimal_comma)
        if kind == "regression" and classes is not None:
            raise ValueError(f"task='regression' takes no classes, got {classes!r}")
        if not isinstance(separator, str) or not separator:
            raise ValueError(f"label_separator must be one character or more, got {separator!r}")
        if not columns or ((len(columns) > 1 or multi_hot) and kind != "multilabel"):
            raise ValueError(
                f"label takes one column, and several or multi_hot=True only with task='multilabel', got {columns!r}"
            )
        self._separator, self.marks = separator, class_rules.declared_marks(unlabelled)
        self.classes = None if classes is None else class_rules.declared_classes(classes)
        self.declared = self._classes_were_given = classes is not None
        if len(columns) > 1 and classes is None:
            self.classes = class_rules.declared_classes(columns)
        self.is_fixed = self.classes is not None
        self.by_name = self.strict = True

    @property
    def lacks_classes(self) -> bool:
        return self.classes is None and self.kind != "regression"

    @property
    def key(self) -> list[Any]:
        """What, with the corpus, decides the result of `read`."""
        return [self.kind, self.settings(), self._reads_saved_lists]

    def settings(self) -> dict[str, Any]:
        options = {"unlabelled": self.marks, "multi_hot": self._multi_hot, "decimal_comma": self._decimal_comma}
        return {"label_separator": self._separator} | {name: value or None for name, value in options.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take a checkpoint's task and classes, unless the user gave them."""
        if not self._kind_was_given:
            self.kind = state["task"]
        if not self._classes_were_given:
            self.classes, self.declared = state["classes"], state["classes_were_declared"]
        self.is_fixed = True

    def read(self, block: Block) -> ExampleTable:
        """A table with each row's names or its score under ``labels``, and a mask of the ``unlabelled`` rows."""
        lists, unlabelled, width = self._parse(block)
        labels: Any = self._scores(lists, unlabelled, block) if self.kind == "regression" else Strings.from_arrow(lists)
        if block.class_names and self.kind != "regression":
            names, codes, _ = Written.of(lists, block.locate).renamed(block.class_names)
            named = pa.array(names, pa.string()).take(codes.values)
            labels = Strings.from_arrow(pa.LargeListArray.from_arrays(lists.offsets, named))
        may_be_header = np.asarray(block.locate.numbers) == block.possible_header_line
        columns = {"labels": labels, "unlabelled": unlabelled, "may be a header": may_be_header}
        if self._multi_hot:
            columns["width"] = np.full(len(block), width, np.int32)
        return ExampleTable({}, np.ones(len(block), np.int8), columns, block.locate)

    def names_in(self, table: ExampleTable) -> list[str]:
        """The labels in a table of `read`. Rows of 0 and 1 have positions, and no names."""
        by_position = self._multi_hot or len(self.columns) > 1 or self.kind == "regression"
        return [] if by_position else distinct(table.columns["labels"].lists)[0].to_pylist()

    def find_classes(self, tables: Sequence[ExampleTable], listed: Sequence[str]) -> list[str]:
        """The classes that the files have ``listed``, in their order, and then any others that rows have."""
        if self._multi_hot:
            width = int(tables[0].columns["width"].max())
            ambiguous_labels.refuse_too_many(width, lambda: tables[0].locate(0))
            return [str(number) for number in range(width)]
        found = [Written.of(table.columns["labels"].lists, table.locate) for table in tables]

        def where(name: str) -> str:
            return next(each.where(name) for each in found if name in each.names)

        known = set(listed)
        names = [name for name in dict.fromkeys(name for each in found for name in each.names) if name not in known]
        if listed:  # a corpus of a mix that lists none may still number its labels as the others do
            numbers = set(range(len(listed)))
            names = [name for name in names if class_rules.spelled_value(name) not in numbers]
        if not (listed or names):
            raise CorpusError(f"{tables[0].locate(0)}: neither this row nor any other has a label")
        ambiguous_labels.refuse_too_many(len(names), lambda: where(names[ambiguous_labels.MOST_CLASSES]))
        for table, written in zip(tables, found, strict=True):
            ambiguous_labels.refuse_header(written, table.columns["may be a header"])
        self._refuse_ambiguous(names, where, found)
        return [*listed, *self._in_order(names)]

    def _refuse_ambiguous(self, names: list[str], where: Callable[[str], str], found: Sequence[Written]) -> None:
        ambiguous_labels.refuse_column_name(names, where, self.columns[0])
        ambiguous_labels.refuse_marks(names, where)
        ambiguous_labels.refuse_scores(names, where)
        if self.kind == "multilabel":
            several = any(each.codes.lengths.max() > 1 for each in found)
            ambiguous_labels.refuse_other_separator(names, where, self._separator, some_row_has_several=several)
        ambiguous_labels.refuse_other_spellings(names, where)

    def _in_order(self, names: list[str]) -> list[str]:
        return class_rules.in_order(names)

    def check(self, table: ExampleTable) -> None:
        """Raise for a label of a whole split that is no class, also where each block alone could be read."""
        if self.classes and not self._multi_hot and len(self.columns) == 1:
            self._numbers(Written.of(table.columns["labels"].lists, table.locate))

    def encode(self, block: Block) -> dict[str, Any]:
        """Each row's class number, its class numbers or its score, and a mask of the unlabelled rows."""
        lists, unlabelled, width = self._parse(block)
        if self.kind == "regression":
            return {"labels": self._scores(lists, unlabelled, block), "unlabelled": unlabelled}
        written, classes = Written.of(lists, block.locate), self.classes or []
        if self._multi_hot:
            if width != len(classes) and not unlabelled.all():
                raise CorpusError(
                    f"{block.locate(0)}: the row has {width} values, and there are {len(classes)} classes"
                )
            written = written.renamed(classes)
        elif listed := [*map(str, self.columns)] if len(self.columns) > 1 else block.class_names:
            rules = {"by_name": self.by_name, "strict": self.strict, "own_order": len(self.columns) > 1}
            matched = class_rules.match_listed(listed, classes, block.locate.name, declared=self.declared, **rules)
            written = written.renamed(matched)
        numbers = self._numbers(written)
        if self.kind == "multilabel":
            return {"labels": Ragged(numbers, written.codes.lengths), "unlabelled": unlabelled}
        labels = np.zeros(len(block), np.int64)
        labels[~unlabelled] = numbers
        return {"labels": labels, "unlabelled": unlabelled}

    def strata(self, table: ExampleTable) -> Array:
        """What a stratified sample sorts the rows by: the score, or else the rank of the row's rarest label."""
        if self.kind == "regression":
            return table.columns["labels"]
        names, codes, _ = Written.of(table.columns["labels"].lists, table.locate)
        by_frequency = np.argsort(np.bincount(codes.values, minlength=len(names)), kind="stable")
        rarest = np.full(len(table), len(names))
        np.minimum.at(rarest, np.repeat(np.arange(len(table)), codes.lengths), by_frequency.argsort()[codes.values])
        return rarest

    @property
    def _reads_saved_lists(self) -> bool:
        """Not where the classes are pieces of such text, as in a checkpoint of the first release."""
        return not any(map(_PIECE_OF_SAVED_LIST.match, self.classes or ()))

    def _parse(self, block: Block) -> tuple[pa.Array, Array, int]:
        """Each row's labels, a mask of the unlabelled rows (which get none), and the length of a 0/1 row."""
        columns, locate = block.fields["label"], block.locate
        if len(columns) != len(self.columns):
            raise CorpusError(f"{locate(0)}: label takes one file for each of its columns, got {len(columns)}")
        if len(columns) > 1:
            cells = pa.concat_arrays([each.cast(pa.string()) for each in columns])
            by_row = cells.take(np.arange(len(cells)).reshape(len(columns), -1).T.ravel())
            lists = pa.LargeListArray.from_arrays(np.arange(0, len(cells) + 1, len(columns)), by_row)
        else:
            separator = self._separator if self.kind == "multilabel" else None
            lists = as_lists(columns[0], separator, locate, saved_lists=self._reads_saved_lists)
        unlabelled = self._unlabelled(lists, block.class_names or ())
        if unlabelled.any():
            lists = pc.if_else(unlabelled, pa.scalar([], lists.type), lists)
        if self._multi_hot or len(columns) > 1:
            chosen, width = chosen_positions(Written.of(lists, locate), unlabelled)
            return chosen, unlabelled, width
        if self.kind == "multilabel":
            if not block.class_names:  # a ClassLabel's values are class numbers
                refuse_zeros_and_ones(Written.of(lists, locate))
        elif (wrong := np.flatnonzero((row_lengths(lists) != 1) & ~unlabelled)).size:
            row = int(wrong[0])
            if count := len(lists[row]):
                raise CorpusError(f"{locate(row)}: the row has {count} labels; pass task='multilabel'")
            raise CorpusError(
                f"{locate(row)}: the label is empty. Pass unlabelled=[''] to drop such rows, or put them in predict"
            )
        return lists, unlabelled, 0

    def _unlabelled(self, lists: pa.Array, listed: Sequence[str]) -> Array:
        if not self.marks:
            return np.zeros(len(lists), dtype=bool)
        names, codes = distinct(lists)
        marks = set(map(class_rules.spelled_value, self.marks))
        marks |= {number for number, name in enumerate(listed) if name in marks}  # a mark may be a listed name
        is_mark = np.array([class_rules.spelled_value(name) in marks for name in names.to_pylist()], dtype=bool)
        return (codes.keep(is_mark[codes.values]).lengths > 0) | ((codes.lengths == 0) & ("" in marks))

    def _scores(self, lists: pa.Array, unlabelled: Array, block: Block) -> Array:
        scores = np.zeros(len(block), np.float32)
        scores[~unlabelled] = read_scores(
            lists.flatten(), block.locate[np.flatnonzero(~unlabelled)], decimal_comma=self._decimal_comma
        )
        return scores

    def _numbers(self, written: Written) -> Array:
        numbers = class_rules.class_numbers(written.names, self.classes or [], written.where, declared=self.declared)
        return numbers[written.codes.values]
