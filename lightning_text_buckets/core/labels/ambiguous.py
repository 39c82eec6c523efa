"""Labels that may be no classes at all. Each rule is an error, unless the user has listed the classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from lightning_text_buckets.core.labels.classes import NUMBER, spelled_value
from lightning_text_buckets.core.labels.parsing import SAVED_LIST, RowLabels
from lightning_text_buckets.corpus import Column, CorpusError
from lightning_text_buckets.store.ragged import Array

Where = Callable[[str], str]

MOST_CLASSES = 10_000

_MARK = re.compile(r"[-_?.–—]+|None|\\N|#[A-Z/0]+[!?]|(?i:nan|null|nil|#?n[/.]?a\.?|<na>|unlabell?ed|missing)")
_NEGATIVE_MARKS = (-1, -100)  # as GLUE marks an unlabelled row, and as torch's losses do
_SEPARATORS = ";|#,\t\n、，；"
_SEPARATORS_ALSO_IN_NAMES = "/+&:~ "
_OPEN_BRACKET = re.compile(r"[(\[{][^\w(\[{]*\w")
_MOST_PAIRS_SHOWN = 5
_IF_MEANT = "If it is meant, list all classes with classes="


def refuse_too_many(count: int, place: Callable[[], str]) -> None:
    if count > MOST_CLASSES:
        raise CorpusError(
            f"{place()}: there are {count:,} different labels, and at most {MOST_CLASSES:,} classes are taken from a "
            "file. Check that the right column is named, or list all classes with classes="
        )


def refuse_header(labels: RowLabels, may_be_header: Array) -> None:
    """A file's first row whose label is in no other row, while most other rows have a label that repeats."""
    names, codes, locate = labels
    is_first = np.repeat(may_be_header, codes.lengths)
    counts = np.bincount(codes.values[~is_first], minlength=len(names))
    is_lone = (codes.lengths > 0) & (codes.keep(counts[codes.values] > 0).lengths == 0)
    if is_lone.any() and 2 * counts[counts > 1].sum() > counts.sum():
        row = int(is_lone.argmax())
        raise CorpusError(
            f"{locate(row)}: this looks like a header, since no other row has the label "
            f"{names[codes.values[codes.starts[row]]]!r}. Pass header=True if it is one, or header=False if it is "
            "data; for line-aligned files, in their CorpusFile"
        )


def refuse_column_name(names: Sequence[str], where: Where, column: Column) -> None:
    """One of two classes may well be named as its column is, as in `spam` and `ham`."""
    for name in names:
        if len(names) > 2 and isinstance(column, str) and _spelling(name) == _spelling(column):
            raise CorpusError(
                f"{where(name)}: this looks like a header, since its label is the column's name, {name!r}. If files "
                f"were joined, pass them as a list instead. {_IF_MEANT}"
            )


def refuse_marks(names: Sequence[str], where: Where) -> None:
    """Labels that usually stand for a missing one, and a negative number that is the only one."""
    negative = {value for value in map(spelled_value, names) if isinstance(value, int) and value < 0}
    for name in names:
        value, is_sign = spelled_value(name), name == "-" and "+" in names
        if value in _NEGATIVE_MARKS or negative == {value} or (_MARK.fullmatch(name) and not is_sign):
            raise CorpusError(
                f"{where(name)}: the label {value!r} often marks an unlabelled row. Pass unlabelled=[{value!r}] to "
                f"drop such rows. {_IF_MEANT}"
            )


def refuse_scores(names: Sequence[str], where: Where) -> None:
    """Labels that are all numbers, and not all whole."""
    if all(re.match(NUMBER, name.replace(",", ".")) for name in names):
        for name in names:
            if not float(name.replace(",", ".")).is_integer():
                raise CorpusError(
                    f"{where(name)}: the labels are numbers such as {name}, which would make {len(names):,} classes. "
                    f"Pass task='regression' if they are scores. {_IF_MEANT}"
                )


def refuse_other_spellings(names: Sequence[str], where: Where) -> None:
    first: dict[int | str, str] = {}
    pairs = [(twin, name) for name in names if (twin := first.setdefault(_spelling(name), name)) != name]
    if pairs:
        shown = ", and ".join(f"{twin!r} is also {name!r}" for twin, name in pairs[:_MOST_PAIRS_SHOWN])
        raise CorpusError(
            f"{where(pairs[0][1])}: a label is spelled in two ways, which would be two classes: {shown}. Mend the "
            f"file. {_IF_MEANT}"
        )


def refuse_other_separator(names: Sequence[str], where: Where, separator: str, *, some_row_has_several: bool) -> None:
    """A multi-label class that is a piece of one, or is several joined by another separator."""
    known = set(names)
    for name in names:
        if _OPEN_BRACKET.search(re.split(r"[)\]}]", name)[-1]):
            raise CorpusError(
                f"{where(name)}: {name!r} was cut at {separator!r} inside its brackets. Save the labels as a plain "
                f"list, or join them with another label_separator=. {_IF_MEANT}"
            )
        if name.strip(",;") not in (name, ""):
            raise CorpusError(f"{where(name)}: the label {name!r} has a separator in it. Remove that. {_IF_MEANT}")
    for other in _SEPARATORS + ("" if some_row_has_several else _SEPARATORS_ALSO_IN_NAMES):
        for name in names:
            parts = {part.strip() for part in name.split(other)} - {""}
            if len(parts) > 1 and (parts <= known or not some_row_has_several):
                raise CorpusError(
                    f"{where(name)}: {name!r} would be one class, since labels are separated by {separator!r}. "
                    f"If it is several, pass label_separator={other!r}. {_IF_MEANT}"
                )


def refuse_several(names: Sequence[str], where: Where) -> None:
    """Where one label a row was only assumed: a list saved as text, or a label whose parts all occur in others.

    A sign that names have too, such as a space, counts only between whole labels.
    """
    for name in names:
        if len(names) > 1 and re.match(SAVED_LIST, name) and not re.fullmatch(r"\[[^],'\"]*\]", name):
            raise _several(name, where, "")
    for separator in _SEPARATORS + _SEPARATORS_ALSO_IN_NAMES:
        parts = {name: {part.strip() for part in name.split(separator)} - {""} for name in names}
        counts, alone = Counter(part for each in parts.values() for part in each), set(names)
        for name in (name for name in names if len(parts[name]) > 1):
            recur = parts[name] & alone or all(counts[part] > 1 for part in parts[name])
            if parts[name] <= alone or (separator in _SEPARATORS and recur):
                raise _several(name, where, "" if separator == "," else f", label_separator={separator!r}")


def _several(name: str, where: Where, option: str) -> CorpusError:
    return CorpusError(
        f"{where(name)}: the label {name!r:.80} looks like several. Pass task='multilabel'{option} if it is, or "
        "task='multiclass' if it is one class"
    )


def _spelling(name: str) -> int | str:
    """A label without its case, invisible characters, quotes, final punctuation, and the way its words are joined.

    Other signs count, so `C`, `C++` and `C#` are three classes, and so are `A`, `A-` and `A+`.
    """
    visible = "".join(each for each in unicodedata.normalize("NFKC", name) if unicodedata.category(each) != "Cf")
    bare = visible.casefold().lstrip("\"'“”‘’ ").rstrip("\"'“”‘’ .,;:!?。、")
    return spelled_value(re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", bare) or name)
