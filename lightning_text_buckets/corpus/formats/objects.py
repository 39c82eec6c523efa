"""Reading rows that are Python objects, whether they were parsed from JSON or given in memory."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter, length_hint
from typing import Any

from lightning_text_buckets.corpus.block import Block, Places
from lightning_text_buckets.corpus.columns import (
    KeyPath,
    dotted,
    fold,
    key_paths,
    listing,
    named_columns,
    required_columns,
    select_named,
    select_unnamed,
    with_inner_paths,
)
from lightning_text_buckets.corpus.spec import CorpusError, Request, WantedColumns
from lightning_text_buckets.corpus.values import Values, typed_blocks

_MISSING = object()


class ObjectReader:
    """Takes the wanted columns from mappings, tuples or lone strings. The first row settles which.

    Attributes:
        paths: The way to each column of each field.
        absent: The folded names of the optional columns that the first row lacks, and that no other may have.
    """

    def __init__(self, first: Any, request: Request, where: str, errors: str = "strict") -> None:
        wanted = self._wanted = request.wanted
        self._errors = errors
        self._rows_are_sentences = _is_a_sentence(first, wanted)
        first = _as_row((first,) if self._rows_are_sentences else first, where)
        self._width = None if isinstance(first, Mapping) else len(first)
        if self._width is None:
            paths = with_inner_paths(list(key_paths(first)), wanted)
            present = {fold(dotted(path)) for path in paths}
            sparse = dict.fromkeys(str(column) for want in wanted.values() if want.sparse for column in want.columns)
            paths += [tuple(name.split(".")) for name in sparse if fold(name) not in present]
            positions = select_named(wanted, [dotted(path) for path in paths], where)
        else:
            paths = [(index,) for index in range(self._width)]
            if self._width == len(required_columns(wanted)) == 1 and named_columns(wanted, required_only=True):
                positions = {field: [0] for field, want in wanted.items() if want.required}  # texts alone
            else:
                positions = select_unnamed(wanted, self._width, where)
            cells = {fold(cell) for cell in first if isinstance(cell, str)}
            if request.header is not False and len(cells.intersection(wanted)) > 1:
                request.doubt(
                    f"{where}: {listing(first)} looks like a header. Delete it or, if it is data, pass header=False."
                )
        self.paths = {field: [paths[index] for index in indices] for field, indices in positions.items()}
        # A label is optional only where nothing reads it.
        lacking = {field: want for field, want in wanted.items() if field not in positions and want.kind != "label"}
        self.absent = named_columns(lacking) if request.strict and self._width is None else set()

    def blocks(self, rows: list[Any], places: Places) -> Iterator[Block]:
        if self._rows_are_sentences:
            rows = [(row,) for row in rows]
        if self._width is not None or set(map(type, rows)) != {dict}:
            rows = [self._like_the_first(row, index, places) for index, row in enumerate(rows)]
        if self.absent:
            self._refuse_late_columns(rows, places)
        columns: dict[str, list[Values]] = {
            field: [values_at(rows, path, places, self._wanted[field].sparse) for path in paths]
            for field, paths in self.paths.items()
        }
        return typed_blocks(columns, self._wanted, places, errors=self._errors)

    def _refuse_late_columns(self, rows: list[Any], places: Places) -> None:
        keys = {fold(str(key)) for key in set().union(*rows)}
        for name in sorted(self.absent):
            if name not in keys and name.partition(".")[0] not in keys:
                continue
            for at, row in enumerate(rows):
                paths = with_inner_paths(list(key_paths(row)), self._wanted)
                if any(_has_value(row, path) for path in paths if fold(dotted(path)) == name):
                    raise CorpusError(
                        f"{places(at)}: this record has the key {name!r}, which the first record lacks. "
                        "Give that key to every record, or to none."
                    )

    def _like_the_first(self, row: Any, index: int, places: Places) -> Any:
        if type(row) in (tuple, list) and len(row) == self._width:
            return row
        row = _as_row(row, places(index))
        if (None if isinstance(row, Mapping) else len(row)) != self._width:
            expected = "named values" if self._width is None else f"{self._width} values"
            raise CorpusError(
                f"{places(index)}: expected {expected} as in the first row, but found {reprlib.repr(row)}."
            )
        return row


def _is_a_sentence(row: Any, wanted: WantedColumns) -> bool:
    """Whether words alone are wanted, and the row is a list of them, which would otherwise pass for its columns."""
    required = [want for want in wanted.values() if want.required]
    wants_words = [want.kind for want in required] == ["words"] and isinstance(required[0].columns[0], str)
    return wants_words and type(row) is list and all(isinstance(word, str) and " " not in word for word in row)


def _as_row(row: Any, where: str) -> Any:
    if hasattr(row, "_asdict"):
        return row._asdict()
    if hasattr(row, "tolist"):
        row = row.tolist()
    if type(row) is str:
        return (row,)
    if isinstance(row, str | bytes) or not isinstance(row, Mapping | Sequence) or not len(row):
        raise CorpusError(f"{where}: a row must hold named values or a list of values, but is {reprlib.repr(row)}.")
    return row


def values_at(rows: list[Any], path: KeyPath, places: Places, sparse: bool = False) -> list[Any]:
    """The value at the end of a path in each row. With ``sparse``, it is None for a row that has none."""
    if len(path) == 1:
        with suppress(LookupError):
            return list(map(itemgetter(*path), rows))
    values = [_follow(row, path) for row in rows]
    if sparse:
        return [None if value is _MISSING else value for value in values]
    for at, value in enumerate(values):
        if value is _MISSING:
            raise CorpusError(
                f"{places(at)}: the key {dotted(path)!r} is missing. "
                f"The keys found are {listing([dotted(found) for found in key_paths(rows[at])])}."
            )
    return values


def _follow(value: Any, path: KeyPath) -> Any:
    for key in path:
        if isinstance(value, dict | Mapping):
            if key not in value:
                key = next((own for own in value if fold(str(own)) == fold(str(key))), key)
            value = value.get(key, _MISSING)
        elif isinstance(key, int) and not isinstance(value, str | bytes) and key < length_hint(value):
            value = value[key]
        else:
            return _MISSING
    return value


def _has_value(row: Any, path: KeyPath) -> bool:
    return (value := _follow(row, path)) is not None and value is not _MISSING
