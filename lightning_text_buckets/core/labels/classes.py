"""The classes of a task: which there are, in which order, and which of them a label means."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from lightning_text_buckets.core.learned import Learned
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array

NUMBER = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?$"

_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,99})(\.0+)?")
_PLACEHOLDER = re.compile(r"(LABEL_)?[0-9]+")
_MOST_NAMES_SHOWN = 12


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


def in_order(names: Iterable[str]) -> list[str]:
    """Integers by value, so that 0 to n-1 keep theirs; other labels as text."""
    names = sorted(names)
    return names if None in map(_as_integer, names) else sorted(names, key=float)


def match_listed(listed: Sequence[str], learned: Learned, file: str, *, own_order: bool) -> list[str]:
    """The class of each name that a file lists. It is empty where the file's numbers are to be used as they are.

    ``own_order`` says that the user wrote both lists, so that other names stand for each other in order.
    """
    classes, by_name = learned.classes or [], learned.rules.class_names
    spellings = {name.casefold(): name for name in classes} | {name: name for name in classes}
    matched = [spellings.get(name) or spellings.get(name.casefold(), name) for name in listed]
    numbers = {name: number for number, name in enumerate(classes)}
    known = {name: number for number, name in enumerate(matched) if name in numbers}
    if by_name and len(known) == min(len(matched), len(classes)):
        return matched
    if all(isinstance(spelled_value(name), int) for name in classes):
        return []
    if not learned.numbered or (by_name and any(numbers[name] != number for name, number in known.items())):
        return matched
    if own_order or matched == classes or all(map(_PLACEHOLDER.fullmatch, listed)):
        return []
    if learned.rules.refuse_ambiguous:
        raise CorpusError(
            f"{file} calls its classes {list(listed)!r:.200}, and the classes in use are {classes!r:.200}, so which is "
            "which is unknown. Give classes= the file's names, in any order, or rename them in its ClassLabel"
        )
    warnings.warn(
        f"{file} calls its classes {list(listed)!r:.200}, and they are taken in that order as {classes!r:.200}, "
        "as in the checkpoint.",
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
                "or give that file as predict. If the row is a header, pass header=True"
            )
        found.append(number)
    return np.array(found, dtype=np.int64)


def class_name(number: int, classes: Sequence[str]) -> str:
    if not 0 <= number < len(classes):
        raise ValueError(f"predict_step returned class {number}, but there are {len(classes)} classes")
    return classes[number]


def spelled_value(name: str) -> int | str:
    """What is the same however a program wrote it: ``1`` and ``1.0``, ``true`` and ``True``."""
    if name.lower() in ("true", "false"):
        return name.lower()
    number = _as_integer(name)
    return name if number is None else number


def _as_integer(name: str) -> int | None:
    match = _INTEGER.fullmatch(name)
    return int(match[1]) if match else None
