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
_LIST = r"^\s*\[.*\]\s*$"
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
        if task == "multilabel" and (row := pc.index(pc.match_substring_regex(column, _LIST), True).as_py()) >= 0:
            raise CorpusError(
                f"{locate(row)}: the labels {column[row].as_py()!r} are a list saved as text. Join them with "
                f"{separator!r} and no brackets, or save the file as JSON Lines or Parquet"
            )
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
    names, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if set(map(_value, names)) <= {0, 1, "false", "true"}:
        pairs, times = np.unique(rows * len(names) + codes, return_counts=True)
        if (repeated := pairs[times > 1]).size:
            raise CorpusError(
                f"{locate(int(repeated[0]) // len(names))}: the labels look like a 0 or 1 for each class. "
                "Give the names or the numbers of the classes that apply instead"
            )
    return RowLabels(names, codes, counts)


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
    if None in values and all(re.match(_NUMBER, name) for name in names) and any("." in name for name in names):
        warnings.warn(
            f"The labels are numbers such as {names[values.index(None)]}, and are taken as {len(names)} classes. "
            "Pass task='regression' if they are scores, or classes= if they are not.",
            stacklevel=2,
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


def class_numbers(
    names: Sequence[str], classes: Sequence[str], where: Callable[[str], str], *, declared: bool
) -> NDArray[Any]:
    """Number each label by its class. Where the user has declared names in order, labels may be their numbers."""
    numbers = {name: number for number, name in enumerate(classes)}
    by_value = {_value(name): number for name, number in numbers.items()}
    classes_are_words = all(_as_integer(name) is None for name in classes)
    if declared and classes_are_words and all(_as_integer(name) is not None for name in names):
        by_value = {number: number for number in range(len(classes))}
    found = []
    for name in names:
        number = numbers.get(name, by_value.get(_value(name)))
        if number is None:
            shown = ", ".join(classes[:_MOST_NAMES_SHOWN]) + ", ..." * (len(classes) > _MOST_NAMES_SHOWN)
            advice = "If it marks an unlabelled row, pass that file as predict" if name == "-1" else "Mend it"
            raise CorpusError(
                f"{where(name)}: the label {name!r} is not among the {len(classes)} classes ({shown}). "
                f"{advice}, or declare all classes with classes="
            )
        found.append(number)
    return np.array(found, dtype=np.int64)


def _value(name: str) -> int | str:
    """What is the same however a program wrote it: ``1`` and ``1.0``, ``true`` and ``True``."""
    if name.lower() in ("true", "false"):
        return name.lower()
    number = _as_integer(name)
    return name if number is None else number


def _as_integer(name: str) -> int | None:
    match = _INTEGER.fullmatch(name)
    return int(match[1]) if match else None
