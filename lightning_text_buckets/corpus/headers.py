"""Telling a header from data, so that neither is taken for the other."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .block import Indices
from .columns import ColumnPositions, fold, listing, named_columns
from .records import Mask, Records
from .spec import CorpusError, WantedColumns, warn

_USUAL_WORDS = (
    "text|label|sentence|source|target|src|tgt|trg|input|output|question|answer|category|class|reference|ref|summary|"
    "translation|id"
)
_USUAL_NAME = re.compile(rf"(^|_)({_USUAL_WORDS})s?\d*($|_)|^(en|eng|english)$")
# A weaker sign, which counts only as a whole cell and only for a warning.
_LIKELY_NAME = re.compile(
    rf"({_USUAL_WORDS}|review|tweet|comment|message|utterance|premise|hypothesis|prompt|completion|response|"
    r"sentiment|polarity|emotion|intent|topic)s?\d*|en|eng|english"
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
        """Whether the row has a likely name, or is names above texts, with a label that no other row has."""
        if not self._has_names(self._first):
            return False
        labels = [i for field, found in self._positions.items() if wanted[field].kind == "label" for i in found]
        return any(map(self._has_likely_name, self._used)) or (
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

    def _has_likely_name(self, index: int) -> bool:
        first, *below = map(fold, (self._first[index], *self._below(index)))
        return bool(_LIKELY_NAME.fullmatch(first)) and not any(map(_LIKELY_NAME.fullmatch, below))

    def _heads_numbers(self, index: int) -> bool:
        return bool(self._others) and all(map(_NUMBER.fullmatch, self._below(index)))

    def _heads_classes(self, index: int) -> bool:
        below = self._below(index)
        return bool(below) and self._first[index] not in below and min(map(below.count, below)) > 1


def later_headers(records: Records, rows: Indices, header: list[str] | None, names: list[str], name: str) -> Indices:
    """Which of these rows repeat the header, as in files that were joined with `cat`.

    Raises for a row that has all of `names` but is another header, since the columns below it may be others too.
    Warns of one that has only some of them, beside other likely names.
    """
    lowered = records.lines.data.lower()
    if not any(all(word in lowered for word in re.findall(rb"[a-z0-9]+", each.encode().lower())) for each in names):
        return rows[:0]  # spares most blocks the search below
    known = [fold(cell) for cell in header or names]
    longest = sum(len(f' "{cell}",'.encode()) for cell in header or names)
    rows = rows[records.sizes[rows] <= longest + _ROOM_FOR_OTHER_NAMES]
    texts, delimiter = records.strings(rows), rf"\x{ord(records.dialect.delimiter):02x}"

    def doubt(row: int) -> str:
        above = f"the header is {listing(header)}" if header else "the rows above it have none"
        return (
            f"{name}, line {records.line_numbers[row]}: this looks like a header, with the columns "
            f"{listing(records.cells(row))}, but {above}. If files were joined, pass them as a list instead. If it is "
            "data, give positions with header=False."
        )

    def has_cell(content: str, among: pa.Array) -> Mask:
        return _matches(among, f"(^|{delimiter}){_cell_pattern(content)}({delimiter}|$)")

    patterns = list(map(_name_pattern, names))
    has_some = has_cell("|".join(patterns), texts)
    rows, texts = rows[has_some], texts.filter(has_some)
    has_all = np.all([has_cell(pattern, texts) for pattern in patterns], axis=0)
    likely = _cell_pattern("|".join([_LIKELY_NAME.pattern, *patterns]))
    if header and (doubtful := rows[~has_all & _matches(texts, f"^{likely}({delimiter}{likely})+$")]).size:
        warn(f"{doubt(doubtful[0])} For now it is read as data.")

    rows, spellings = rows[has_all], texts.filter(has_all).dictionary_encode().indices.to_numpy()
    repeated = []
    for spelling, first in zip(*np.unique(spellings, return_index=True), strict=True):
        folded = [fold(cell.removeprefix("\ufeff")) for cell in records.cells(rows[first])]
        if header and folded == known:
            repeated.append(spelling)
        elif len(set(folded) & set(known) - {""}) > 1:
            raise CorpusError(doubt(rows[first]))
    return rows[np.isin(spellings, repeated)]


def _name_pattern(name: str) -> str:
    """Matches a column's name however it is spaced, and with its quotes doubled or not."""
    words = re.split(r"[\s_]+", name.strip(" \t"), flags=re.ASCII)
    return r"[\s_]+".join(map(re.escape, words)).replace('"', '"+')


def _cell_pattern(content: str) -> str:
    return rf'[\s"\x{{feff}}]*({content})[\s"]*'


def _matches(texts: pa.Array, pattern: str) -> Mask:
    return pc.match_substring_regex(texts, pattern, ignore_case=True).to_numpy(zero_copy_only=False)
