"""From labels as written to class numbers and regression targets."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_text_buckets.corpus import CorpusError

Task = Literal["multiclass", "multilabel", "regression"]

_INTEGER = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?")
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_MOST_NAMES_SHOWN = 12


class RowLabels(NamedTuple):
    """The labels of some rows: ``codes`` point into ``names``, and each row has ``counts`` of them."""

    names: list[str]
    codes: NDArray[np.int32]
    counts: NDArray[np.int32]

    def first_row_with(self, name: str) -> int:
        first_code = np.argmax(self.codes == self.names.index(name))
        return int(np.searchsorted(np.cumsum(self.counts), first_code, side="right"))


def read_labels(column: pa.Array, task: Task, separator: str, locate: Callable[[int], str]) -> RowLabels:
    """Split a column of text, or of lists, into labels. Only ``multilabel`` rows may have other than one."""
    if pa.types.is_string(column.type):
        one_each = pa.array(np.arange(len(column) + 1, dtype=np.int32))
        lists = pa.ListArray.from_arrays(one_each, column)
        column = pc.split_pattern(column, separator) if task == "multilabel" else lists
    labels = pc.utf8_trim_whitespace(pc.list_flatten(column))
    written = pc.not_equal(labels, "")
    rows = pc.list_parent_indices(column).filter(written).to_numpy()
    counts = np.bincount(rows, minlength=len(column)).astype(np.int32)
    if task != "multilabel" and (wrong := np.flatnonzero(counts != 1)).size:
        row = int(wrong[0])
        if counts[row]:
            raise CorpusError(f"{locate(row)}: the row has {counts[row]} labels; pass task='multilabel'")
        raise CorpusError(f"{locate(row)}: the label is empty; rows without labels belong in predict")
    encoded = labels.filter(written).dictionary_encode()
    return RowLabels(encoded.dictionary.to_pylist(), encoded.indices.to_numpy(), counts)


def read_scores(column: pa.Array, locate: Callable[[int], str]) -> NDArray[np.float32]:
    """Read one finite number a row."""
    labels = read_labels(column, "regression", "", locate)
    names = pa.array(labels.names, pa.string())
    numbers = pc.if_else(pc.match_substring_regex(names, _NUMBER), names, "nan")
    scores = numbers.cast(pa.float32()).to_numpy()
    if (wrong := np.flatnonzero(~np.isfinite(scores))).size:
        name = labels.names[wrong[0]]
        raise CorpusError(
            f"{locate(labels.first_row_with(name))}: task='regression' needs a finite number such as 2.5, got {name!r}"
        )
    return scores[labels.codes]


def infer_classes(names: Iterable[str], where: Callable[[str], str]) -> list[str]:
    """Order the labels that were seen: integers by value, so that 0 to n-1 keep theirs; others as text."""
    names = sorted(set(names))
    values = [_as_integer(name) for name in names]
    if -1 in values:
        raise CorpusError(
            f"{where(names[values.index(-1)])}: the label -1 often marks an unlabelled row, as in GLUE and SNLI. "
            "Remove such rows or, if -1 is a real class, declare all classes, as in classes=[-1, 1]"
        )
    spellings: dict[str | int, str] = {}
    for name, value in zip(names, values, strict=True):
        twin = spellings.setdefault(name.casefold() if value is None else value, name)
        if twin != name:
            warnings.warn(
                f"{where(name)}: the labels {twin!r} and {name!r} are taken as two classes. Mend the file, or "
                "declare classes= if they do differ.",
                stacklevel=2,
            )
    return names if None in values else sorted(names, key=float)


def class_numbers(names: Sequence[str], classes: Sequence[str], where: Callable[[str], str]) -> NDArray[Any]:
    """Number each label by its class. Where no class is named by an integer, labels may be the numbers."""
    numbers = {name: number for number, name in enumerate(classes)}
    by_value = {_as_integer(name): number for name, number in numbers.items()}
    by_value.pop(None, None)
    if not by_value and all(_as_integer(name) is not None for name in names):
        by_value = {number: number for number in range(len(classes))}
    found = []
    for name in names:
        number = numbers.get(name, by_value.get(_as_integer(name)))
        if number is None:
            shown = ", ".join(classes[:_MOST_NAMES_SHOWN]) + ", ..." * (len(classes) > _MOST_NAMES_SHOWN)
            advice = "If it marks an unlabelled row, pass that file as predict" if name == "-1" else "Mend it"
            raise CorpusError(
                f"{where(name)}: the label {name!r} is not among the {len(classes)} classes ({shown}). "
                f"{advice}, or declare all classes with classes="
            )
        found.append(number)
    return np.array(found, dtype=np.int64)


def _as_integer(name: str) -> int | None:
    match = _INTEGER.fullmatch(name)
    return int(match[1]) if match else None
