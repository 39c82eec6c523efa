"""Telling a header from data, so that neither is taken for the other."""

import re

import numpy as np
import pyarrow.compute as pc

from .block import Indices
from .columns import ColumnPositions, fold, listing, named_columns
from .records import Records
from .spec import CorpusError, WantedColumns

_USUAL_NAME = re.compile(
    r"(^|_)(text|label|sentence|source|target|src|tgt|trg|input|output|question|answer|category|class|"
    r"reference|ref|summary|translation|id)s?\d*($|_)|^(en|eng|english)$"
)
_WORD = r"[^\W\d]([\w./-]{0,30}\w)?"
_TSV_NAME = re.compile(rf"{_WORD}( {_WORD})?")
_CSV_NAME = re.compile(rf"{_WORD}( {_WORD}){{0,3}}")  # a CSV has a header more often than not
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_INDEX_NAMES = ("", "unnamed:_0")  # what pandas and R write above their row numbers
_MISSING = ("", "na", "n/a", "nan", "null", "none")
_ROOM_FOR_OTHER_NAMES = 64  # bytes


def is_numbered(row: list[str]) -> bool:
    """Whether these are names that a program made up, such as pandas' `0,1` or R's `V1,V2`."""
    names = list(map(fold, row))
    stem = names[0].rstrip("01")
    counts = [[f"{stem}{start + index}" for index in range(len(names))] for start in (0, 1)]
    return names == ["0"] or (len(names) > 1 and names in counts)


class FirstRow:
    """Compares the first row of a table with the rows below it."""

    def __init__(self, rows: list[list[str]], delimiter: str, positions: ColumnPositions) -> None:
        self._first, *self._others = rows
        self._positions = positions
        self._columns = range(len(self._first))
        self._used = [index for indices in positions.values() for index in indices if index in self._columns]
        self._name = _TSV_NAME if delimiter == "\t" else _CSV_NAME

    def is_header(self, wanted: WantedColumns, *, by_default: bool) -> bool:
        """Whether the row plainly names the columns. It takes stronger signs where the user gave positions."""
        if self._was_made_up():
            return True
        if not self._has_names(self._first):
            return by_default and bool(named_columns(wanted) & set(map(fold, self._first)))
        usual = list(filter(self._has_usual_name, self._columns))
        if by_default:
            return self._is_unlike_the_rest() or any(i in usual or self._heads_numbers(i) for i in self._used)
        if self._used and set(self._used) <= set(usual):
            return True
        names = [index for index in self._columns if fold(self._first[index]) not in _MISSING]
        if not all(self._name.fullmatch(self._first[index].strip()) for index in names):
            return False
        return len(usual) > 1 or (len(self._others) > 1 and any(map(self._heads_numbers, names)))

    def may_be_header(self, wanted: WantedColumns) -> bool:
        """Whether the row has a usual name, or is names above texts, with a label that no other row has."""
        if not self._has_names(self._first):
            return False
        labels = [i for field, found in self._positions.items() if wanted[field].kind == "label" for i in found]
        return any(_USUAL_NAME.fullmatch(fold(self._first[i])) and self._has_usual_name(i) for i in self._used) or (
            self._is_unlike_the_rest() and any(map(self._heads_classes, labels))
        )

    def _was_made_up(self) -> bool:
        """Whether a program numbered the columns, or left the column of its row numbers without a name."""
        numbers = self._below(0)
        if fold(self._first[0]) in _INDEX_NAMES and self._heads_numbers(0) and len(set(numbers)) == len(numbers):
            return all(cell.strip() for cell in self._first[1:])

        def without_digits(row: list[str]) -> list[str]:
            return [re.sub(r"[-+\d.,\s]", "", cell) for cell in row]

        return is_numbered(self._first) and any(without_digits(r) != without_digits(self._first) for r in self._others)

    def _below(self, index: int) -> list[str]:
        return [row[index] for row in self._others if index < len(row)]

    def _has_names(self, row: list[str]) -> bool:
        return all(index < len(row) and self._name.fullmatch(row[index].strip()) for index in self._used)

    def _is_unlike_the_rest(self) -> bool:
        return 2 * sum(map(self._has_names, self._others)) < len(self._others)

    def _has_usual_name(self, index: int) -> bool:
        usual = [_USUAL_NAME.search(fold(cell)) for cell in (self._first[index], *self._below(index))]
        return bool(usual[0]) and not any(usual[1:])

    def _heads_numbers(self, index: int) -> bool:
        return bool(self._others) and all(map(_NUMBER.fullmatch, self._below(index)))

    def _heads_classes(self, index: int) -> bool:
        below = self._below(index)
        return bool(below) and self._first[index] not in below and min(map(below.count, below)) > 1


def later_headers(records: Records, rows: Indices, header: list[str] | None, names: list[str], name: str) -> Indices:
    """Which of these rows repeat the header, as in files that were joined with `cat`.

    Raises for a row that has all of `names` but is another header, since the columns below it may be others too.
    """
    lowered = records.lines.data.lower()
    if not all(word in lowered for word in re.findall(rb"[a-z0-9]+", " ".join(names).encode().lower())):
        return rows[:0]  # spares most blocks the search below
    known = [fold(cell) for cell in header or names]
    longest = sum(len(f' "{cell}",'.encode()) for cell in header or names)
    rows = rows[records.sizes[rows] <= longest + _ROOM_FOR_OTHER_NAMES]
    texts, delimiter = records.strings(rows), rf"\x{ord(records.dialect.delimiter):02x}"
    for wanted in names:
        words = r"[\s_]+".join(map(re.escape, re.split(r"[\s_]+", wanted.strip(" \t"), flags=re.ASCII))).replace(
            '"', '"+'
        )
        cell = rf'(^|{delimiter})[\s"\x{{feff}}]*{words}[\s"]*({delimiter}|$)'
        found = pc.match_substring_regex(texts, cell, ignore_case=True)
        texts, rows = texts.filter(found), rows[found.to_numpy(zero_copy_only=False)]

    spellings = texts.dictionary_encode().indices.to_numpy()
    repeated = []
    for spelling, first in zip(*np.unique(spellings, return_index=True), strict=True):
        cells = records.cells(rows[first])
        folded = [fold(cell.removeprefix("\ufeff")) for cell in cells]
        if header and folded == known:
            repeated.append(spelling)
        elif len(set(folded) & set(known) - {""}) > 1:
            where = f"{name}, line {records.line_numbers[rows[first]]}"
            above = f"the header is {listing(header)}" if header else "the rows above it have none"
            raise CorpusError(
                f"{where}: this looks like a header, with the columns {listing(cells)}, but {above}. If files were "
                "joined, pass them as a list instead. If it is data, give positions with header=False."
            )
    return rows[np.isin(spellings, repeated)]
