"""The classes of a task: which there are, in which order, and which of them a label means."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array

NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"

_INTEGER = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?")
_MOST_NAMES_SHOWN = 12
_NUMBERS_FOR_UNLABELLED = {-1: "as in GLUE and SNLI", -100: "since torch's losses ignore it"}
_USUAL_MARK = re.compile(r"[-_?.–—]+|None|\\N|#[A-Z/0]+[!?]|(?i:nan|null|nil|#?n/?a|<na>|unlabell?ed|missing)")
_SEPARATORS = ";|#,\t\n、，；"
_SEPARATORS_ALSO_IN_NAMES = "/+&:~ "
_OPEN_BRACKET = re.compile(r"[(\[{]\W*\w[^)\]}]*$")


def declared_classes(classes: Sequence[Any]) -> list[str]:
    """The user's ``classes`` as the text that labels are read as."""
    if isinstance(classes, str | bytes | int | Mapping | Set):
        raise ValueError(f"classes must list the classes, in the order of their numbers, got {classes!r}")
    names = [str(name).lower() if isinstance(name, bool) else str(name).strip() for name in classes]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"classes must name one class or more, each once, got {names}")
    return names


def declared_marks(marks: Sequence[Any] | None) -> list[str]:
    """The user's ``unlabelled`` as the text that labels are read as. A missing value is read as an empty label."""
    if marks is not None and (isinstance(marks, str | bytes) or not isinstance(marks, Iterable)):
        raise ValueError(f"unlabelled must list the labels that mark an unlabelled row, as in [-1], got {marks!r}")
    names: set[str] = set()
    for mark in () if marks is None else marks:
        is_nan = mark != mark
        names |= {"", "nan", "NaN"} if is_nan else {"" if mark is None else str(mark).strip()}
    return sorted(names)


def warn_of_other_separator(
    classes: Sequence[str], separator: str, where: Callable[[str], str], *, some_row_has_several: bool
) -> None:
    """Point out a multi-label class that looks like a part of one, or like several joined by another separator."""
    if name := next(filter(_OPEN_BRACKET.search, classes), None):
        warnings.warn(
            f"{where(name)}: {name!r} is taken as a class, since its label was cut at {separator!r} inside its "
            "brackets. Save the labels as a plain list, or join them with another label_separator=.",
            stacklevel=2,
        )
        return
    known = set(classes)
    for other in _SEPARATORS + ("" if some_row_has_several else _SEPARATORS_ALSO_IN_NAMES):
        for name in classes:
            parts = {part.strip() for part in name.split(other)} - {""}
            if len(parts) > 1 and (parts <= known or not some_row_has_several):
                warnings.warn(
                    f"{where(name)}: {name!r} is taken as one class, since labels are separated by {separator!r}. "
                    f"If it is several, pass label_separator={other!r}; if not, declare all classes with classes=.",
                    stacklevel=2,
                )
                return


def infer_classes(names: Iterable[str], where: Callable[[str], str]) -> list[str]:
    """Order the labels that were seen: integers by value, so that 0 to n-1 keep theirs; others as text."""
    names = sorted(set(names))
    values = [_as_integer(name) for name in names]
    for name, value in zip(names, values, strict=True):
        if value in _NUMBERS_FOR_UNLABELLED:
            raise CorpusError(
                f"{where(name)}: the label {value} often marks an unlabelled row, {_NUMBERS_FOR_UNLABELLED[value]}. "
                f"Pass unlabelled=[{value}] to drop such rows or, if it is a real class, declare all classes, as in "
                f"classes=[{value}, 1]"
            )
        is_sign = name == "-" and "+" in names
        is_only_negative = (value or 0) < 0 and sum((other or 0) < 0 for other in values) == 1
        if is_only_negative or (_USUAL_MARK.fullmatch(name) and not is_sign):
            warnings.warn(
                f"{where(name)}: the label {name!r} is taken as a class. If it marks an unlabelled row, pass "
                f"unlabelled=[{name!r}]; if it is a class, declare all classes with classes=.",
                stacklevel=2,
            )
    if None in values and all(re.match(NUMBER, name) for name in names) and any("." in name for name in names):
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


def match_listed(listed: Sequence[str], classes: list[str], file: str, *, declared: bool, by_name: bool) -> list[str]:
    """The class of each name that a file lists. It is empty where the file's numbers are to be used as they are."""
    spellings = {name.casefold(): name for name in classes} | {name: name for name in classes}
    matched = [spellings.get(name) or spellings.get(name.casefold(), name) for name in listed]
    known = {name: number for number, name in enumerate(matched) if name in classes}
    numbered = all(isinstance(spelled_value(name), int) for name in classes)
    if by_name and len(known) == min(len(matched), len(classes)):
        return matched
    if numbered:
        return []
    agrees = all(classes.index(name) == number for name, number in known.items())
    if not declared or (by_name and not agrees):
        return matched
    if matched != classes:
        warnings.warn(
            f"{file} calls its classes {list(listed)!r:.200}, and they are taken in that order as {classes!r:.200}"
            + (". To reorder them, give classes= the same names." if by_name else ", as in the checkpoint."),
            stacklevel=2,
        )
    return []


def class_numbers(
    names: Sequence[str], classes: Sequence[str], where: Callable[[str], str], *, declared: bool
) -> Array:
    """Number each label by its class. Where the user has declared names in order, labels may be their numbers."""
    numbers = {name: number for number, name in enumerate(classes)}
    by_value = {spelled_value(name): number for name, number in numbers.items()}
    classes_are_words = all(_as_integer(name) is None for name in classes)
    if declared and classes_are_words and all(_as_integer(name) is not None for name in names):
        by_value = {number: number for number in range(len(classes))}
    found = []
    for name in names:
        number = numbers.get(name, by_value.get(spelled_value(name)))
        if number is None:
            shown = ", ".join(classes[:_MOST_NAMES_SHOWN]) + ", ..." * (len(classes) > _MOST_NAMES_SHOWN)
            raise CorpusError(
                f"{where(name)}: the label {name!r} is not among the {len(classes)} classes ({shown}). "
                f"Declare all classes with classes= or, if it marks an unlabelled row, pass unlabelled=[{name!r}] "
                "or give that file as predict"
            )
        found.append(number)
    return np.array(found, dtype=np.int64)


def spelled_value(name: str) -> int | str:
    """What is the same however a program wrote it: ``1`` and ``1.0``, ``true`` and ``True``."""
    if name.lower() in ("true", "false"):
        return name.lower()
    number = _as_integer(name)
    return name if number is None else number


def _as_integer(name: str) -> int | None:
    match = _INTEGER.fullmatch(name)
    return int(match[1]) if match else None
