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


def declared_classes(classes: Sequence[Any]) -> list[str]:
    """The user's ``classes`` as the text that labels are read as."""
    if isinstance(classes, str | bytes | int | Mapping | Set):
        raise ValueError(f"classes must list the classes, in the order of their numbers, got {classes!r}")
    names = [str(name).lower() if isinstance(name, bool) else str(name).strip() for name in classes]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"classes must name one class or more, each once, got {names}")
    return names


def infer_classes(names: Iterable[str], where: Callable[[str], str]) -> list[str]:
    """Order the labels that were seen: integers by value, so that 0 to n-1 keep theirs; others as text."""
    names = sorted(set(names))
    values = [_as_integer(name) for name in names]
    if -1 in values:
        raise CorpusError(
            f"{where(names[values.index(-1)])}: the label -1 often marks an unlabelled row, as in GLUE and SNLI. "
            "Remove such rows or, if -1 is a real class, declare all classes, as in classes=[-1, 1]"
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
            advice = "If it marks an unlabelled row, pass that file as predict" if name == "-1" else "Mend it"
            raise CorpusError(
                f"{where(name)}: the label {name!r} is not among the {len(classes)} classes ({shown}). "
                f"{advice}, or declare all classes with classes="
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
