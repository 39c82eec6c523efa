"""Reading rows that are Python objects, whether they were parsed from JSON or given in memory."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from .block import Block, Places
from .columns import (
    KeyPath,
    dotted,
    key_paths,
    listing,
    named_columns,
    required_columns,
    select_named,
    select_unnamed,
)
from .spec import CorpusError, WantedColumns
from .values import Values, typed_blocks


class ObjectReader:
    """Takes the wanted columns from mappings, tuples or lone strings. The first row settles which."""

    def __init__(self, first: Any, wanted: WantedColumns, where: str) -> None:
        self._wanted = wanted
        self._rows_are_sentences = _is_a_sentence(first, wanted)
        first = _as_row((first,) if self._rows_are_sentences else first, where)
        self._width = None if isinstance(first, Mapping) else len(first)
        if self._width is None:
            paths = list(key_paths(first))
            positions = select_named(wanted, [dotted(path) for path in paths], where)
        else:
            paths = [(index,) for index in range(self._width)]
            if self._width == len(required_columns(wanted)) == 1 and named_columns(wanted, required_only=True):
                positions = {field: [0] for field, want in wanted.items() if want.required}  # texts alone
            else:
                positions = select_unnamed(wanted, self._width, where)
        self.paths = {field: [paths[index] for index in indices] for field, indices in positions.items()}

    def blocks(self, rows: list[Any], places: Places) -> Iterator[Block]:
        if self._rows_are_sentences:
            rows = [(row,) for row in rows]
        if self._width is not None or set(map(type, rows)) != {dict}:
            rows = [self._like_the_first(row, index, places) for index, row in enumerate(rows)]
        columns: dict[str, list[Values]] = {
            field: [_column(rows, path, places) for path in paths] for field, paths in self.paths.items()
        }
        return typed_blocks(columns, self._wanted, places)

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


def _column(rows: list[Any], path: KeyPath, places: Places) -> list[Any]:
    values = rows
    for key in path:
        try:
            values = list(map(itemgetter(key), values))
        except (LookupError, TypeError):
            row = next(i for i, value in enumerate(values) if not isinstance(value, Mapping) or key not in value)
            raise CorpusError(
                f"{places(row)}: the key {dotted(path)!r} is missing. "
                f"The keys found are {listing([dotted(found) for found in key_paths(rows[row])])}."
            ) from None
    return values
