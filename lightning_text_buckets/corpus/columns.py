"""Matching the wanted fields to the columns that a corpus has."""

import re
import reprlib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_text_buckets.corpus.spec import Column, CorpusError, Wanted, WantedColumns

ColumnPositions = dict[str, list[int]]
KeyPath = tuple[Any, ...]

_MAX_KEY_DEPTH = 4
_MAX_LISTED = 30


def fold(name: str) -> str:
    """A column's name without the differences that do not count: case, spacing and quotes."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().strip('"').casefold())


def named_columns(wanted: WantedColumns, *, required_only: bool = False) -> set[str]:
    """The folded names among the wanted columns."""
    fields = [field for field in wanted.values() if field.required or not required_only]
    return {fold(column) for field in fields for column in field.columns if isinstance(column, str)}


def required_columns(wanted: WantedColumns) -> list[Column]:
    """The columns that a corpus cannot do without."""
    return [column for field in wanted.values() if field.required for column in field.columns]


def key_paths(row: Mapping[Any, Any], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """The way to each value of a nested record."""
    for key, value in row.items():
        if isinstance(value, Mapping) and value and len(prefix) < _MAX_KEY_DEPTH:
            yield from key_paths(value, (*prefix, key))
        else:
            yield (*prefix, key)


def dotted(path: KeyPath) -> str:
    """The name of a nested column, such as `translation.en`."""
    return ".".join(map(str, path))


def with_inner_paths(paths: Sequence[KeyPath], wanted: WantedColumns) -> list[KeyPath]:
    """These paths, and then those of the wanted names that go on into a list, such as `instances.0.output`.

    A value may also be a whole object, whose path ends before any of these.
    """
    by_name = {fold(dotted(path)): path for path in paths}
    inner = []
    for name in sorted(named_columns(wanted) - by_name.keys()):
        keys = name.split(".")
        for at, key in enumerate(keys):
            if key.isdecimal() and (path := by_name.get(".".join(keys[:at]))):
                inner.append((*path, *(int(key) if key.isdecimal() else key for key in keys[at:])))
                break
    values = named_columns({field: want for field, want in wanted.items() if want.kind == "value"}) - by_name.keys()
    objects = dict.fromkeys(path[:end] for path in paths for end in range(1, len(path)))
    return [*paths, *inner, *(path for path in objects if fold(dotted(path)) in values)]


def listing(names: Sequence[str]) -> str:
    """Names or values for a message, cut short where they are long or many."""
    shown = ", ".join(map(reprlib.repr, names[:_MAX_LISTED])) or "none"
    return shown if len(names) <= _MAX_LISTED else f"{shown} and {len(names) - _MAX_LISTED} more"


def select_named(wanted: WantedColumns, names: Sequence[str], where: str, advice: str = "") -> ColumnPositions:
    """Find each field among columns that have names."""
    positions = {}
    for field, want in wanted.items():
        found = [_find(column, names, where) for column in want.columns]
        present = [index for index in found if index is not None]
        if present and len(present) == len(found):
            positions[field] = present
        elif present or want.required:
            _check_has_columns(field, want, where)
            raise CorpusError(
                f"{where}: there is no column {want.columns[found.index(None)]!r} for `{field}`. "
                f"The columns found are {listing(names)}. Name one of them with {field}=.{advice}"
            )
    return positions


def select_unnamed(wanted: WantedColumns, width: int, where: str, advice: str = "") -> ColumnPositions:
    """Find each field among `width` columns that have no names."""
    defaults = default_positions(wanted, width)
    positions = {}
    for field, want in wanted.items():
        present = [column for column in want.columns if isinstance(column, int) and column < width]
        if field in defaults:
            positions[field] = [defaults[field]]
        elif present and len(present) == len(want.columns):
            positions[field] = present
        elif present or want.required:
            _check_has_columns(field, want, where)
            missing = next(column for column in want.columns if column not in present)
            raise CorpusError(
                f"{where}: there is no column {missing!r} for `{field}`. The columns have no names, "
                f"and there are {width}: pass {field}= a position from 0 to {width - 1}.{advice}"
            )
    return positions


def default_positions(wanted: WantedColumns, width: int) -> dict[str, int]:
    """Where the fields are in `width` unnamed columns, if none was named and the count leaves no doubt."""
    if any(want.required and want.position is None for want in wanted.values()):
        return {}
    placed = {field: want.position for field, want in wanted.items() if want.position is not None}
    required = {field: position for field, position in placed.items() if wanted[field].required}
    return next((fields for fields in (placed, required) if sorted(fields.values()) == [*range(width)]), {})


def _find(column: Column, names: Sequence[str], where: str) -> int | None:
    if isinstance(column, int):
        return column if column < len(names) else None
    matches = [index for index, name in enumerate(names) if name == column]
    matches = matches or [index for index, name in enumerate(names) if fold(name) == fold(column)]
    if len(matches) > 1:
        raise CorpusError(
            f"{where}: the columns at positions {matches} are all named {column!r}. "
            "Choose one by its position, with header=True."
        )
    return matches[0] if matches else None


def _check_has_columns(field: str, want: Wanted, where: str) -> None:
    if not want.columns:
        raise CorpusError(f"{where}: no column is named for `{field}`. Name one, or map each field to a file.")
