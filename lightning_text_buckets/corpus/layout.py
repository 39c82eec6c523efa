"""Working out from its first lines how a table is laid out: its delimiter, its header and its columns."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .columns import (
    Fields,
    Selection,
    default_positions,
    fold,
    listing,
    named_columns,
    required_columns,
    select_named,
    select_unnamed,
)
from .records import Dialect, Records
from .source import Source
from .spec import CorpusError
from .text import Lines

DELIMITERS = "\t,;|"

_SAMPLE_ROWS = 50
_HEADER_WITHIN_ROWS = 20
_NEARLY_ALL = 0.9
_USUAL_NAME = re.compile(
    r"(^|_)(text|label|sentence|source|target|src|tgt|trg|input|output|question|answer|category|class|"
    r"reference|ref|summary|translation|id)s?\d*($|_)|^(en|eng|english)$"
)
_WORD = r"[^\W\d]([\w./-]{0,30}\w)?"
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")


@dataclass(frozen=True)
class Layout:
    """All that is needed to read a table's rows, which begin after `skipped_lines`."""

    dialect: Dialect
    width: int
    selection: Selection
    header: list[str] | None
    skipped_lines: int


class _Sample:
    """The first rows that are not blank, as one delimiter cuts them."""

    def __init__(self, head: Lines, delimiter: str, quoting: bool | None) -> None:
        self._head, self.delimiter, self._quoting = head, delimiter, quoting

    @cached_property
    def records(self) -> Records:
        dialect = Dialect(self.delimiter, self._quoting is not False)
        records = Records(self._head, dialect)
        if self._quoting is None and (self.delimiter == "\t" or records.blank.all()):
            plain = Records(self._head, replace(dialect, quoting=False))
            even = len(set(plain.widths[~plain.blank][:_SAMPLE_ROWS])) == 1
            if even or records.blank.all() or records.malformed[:_SAMPLE_ROWS].any():
                return plain
        return records

    @cached_property
    def indices(self) -> list[int]:
        return np.flatnonzero(~self.records.blank)[:_SAMPLE_ROWS].tolist()

    @cached_property
    def rows(self) -> list[list[str]]:
        return [self.records.cells(index) for index in self.indices]

    @cached_property
    def width(self) -> int:
        widths = Counter(self.records.widths[self.indices].tolist())
        return max(widths, key=widths.__getitem__, default=0)

    @property
    def evenness(self) -> float:
        """The share of rows that this delimiter cuts, without fault, into the same number of fields."""
        fits = (self.records.widths == self.width) & ~self.records.malformed
        return float(fits[self.indices].mean()) if self.width > 1 else 0.0

    def line(self, row: int) -> int:
        return int(self.records.line_numbers[self.indices[row]])


def find_layout(
    head: Lines, source: Source, usual: str, wanted: Fields, header: bool | None
) -> Layout | None:
    """The layout of a table that begins with `head`, or None if that is blank.

    `usual` is the delimiter that the file's format stands for, if it has one.
    """
    delimiters = source.file.delimiter or dict.fromkeys(usual + DELIMITERS)
    samples = [_Sample(head, delimiter, source.file.quoting) for delimiter in delimiters]
    if not samples[0].indices:
        return None
    names = named_columns(wanted, required_only=True)
    if names and header is not False:
        for sample, row in _headers(samples, names):
            if not header:
                _refuse_rows_above(sample, row, source.name)
            return _with_header(sample, row, wanted, source.name)

    sample = _most_even(samples, usual, source.name)
    where = f"{source.name}, line {sample.line(0)}"
    filled = (index + 1 for row in sample.rows for index, cell in enumerate(row) if cell.strip())
    used_width = min(sample.width, max(filled, default=1))  # some exports end each row with a delimiter
    defaults = default_positions(wanted, sample.width) or default_positions(wanted, used_width)
    if header or (header is None and names and not defaults):
        return _with_header(sample, _likeliest_header(sample, names), wanted, source.name)
    selection = select_unnamed(wanted, len(defaults) or sample.width, where)
    if header is None and _looks_like_header(sample, selection, wanted, by_default=bool(defaults)):
        raise CorpusError(
            f"{where}: this looks like a header, with the columns {listing(sample.rows[0])}. If it is one, "
            f"name the columns to read with {', '.join(f'{field}=' for field in selection)}, or give "
            "positions with header=True. If it is data, pass header=False."
        )
    return Layout(sample.records.dialect, sample.width, selection, None, 0)


def _headers(samples: list[_Sample], names: set[str]) -> Iterator[tuple[_Sample, int]]:
    """The rows that hold all the names, earliest first."""
    for row in range(_HEADER_WITHIN_ROWS):
        for sample in samples:
            if row < len(sample.rows) and names <= set(map(fold, sample.rows[row])):
                yield sample, row


def _likeliest_header(sample: _Sample, names: set[str]) -> int:
    """The first row that has some of the names or, failing that, is as wide as the table."""
    rows = sample.rows[:_HEADER_WITHIN_ROWS]
    ranks = [(len(names & set(map(fold, row))), len(row) >= sample.width) for row in rows]
    return ranks.index(max(ranks))


def _with_header(sample: _Sample, row: int, wanted: Fields, name: str) -> Layout:
    records, index, cells = sample.records, sample.indices[row], sample.rows[row]
    dialect = records.dialect
    if dialect.delimiter != "\t" and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        dialect = replace(dialect, padded=True)
        cells = [cells[0], *(cell[1:] for cell in cells[1:])]
    advice = " If the file has no header, give positions; if the columns are cut wrongly, pass delimiter=."
    selection = select_named(wanted, cells, f"{name}, line {sample.line(row)}", advice)
    header_lines = 1 + sum(cell.count("\n") for cell in cells)
    return Layout(dialect, int(records.widths[index]), selection, cells, sample.line(row) - 1 + header_lines)


def _refuse_rows_above(sample: _Sample, row: int, name: str) -> None:
    """A title is skipped. Something shaped like a row may be data, with the header shuffled into it."""
    if row == 0 or sample.indices[row] - sample.indices[row - 1] > 1:
        return
    above, header = sample.rows[row - 1], sample.rows[row]
    if len(above) == len(header) and all(a.strip() for a, b in zip(above, header, strict=True) if b.strip()):
        raise CorpusError(
            f"{name}, line {sample.line(row - 1)}: this looks like a row, but the header is below it, on "
            f"line {sample.line(row)}. Pass header=True to skip all that is above the header."
        )


def _most_even(samples: list[_Sample], usual: str, name: str) -> _Sample:
    first = samples[0]
    if first.delimiter == "\t" and first.evenness > 0.5:  # prose has commas, but hardly ever tabs
        return first
    even = [sample for sample in samples if sample.evenness >= _NEARLY_ALL]
    if usual == "\t" or not even:
        return first if usual else max(samples, key=lambda sample: sample.evenness)
    best = [sample for sample in even if sample.evenness == max(other.evenness for other in even)]
    if len(best) > 1:
        raise CorpusError(
            f"{name}, line {first.line(0)}: the columns may be separated by {best[0].delimiter!r} or by "
            f"{best[1].delimiter!r}. Say which with CorpusFile(..., delimiter=)."
        )
    return best[0]


def _looks_like_header(sample: _Sample, selection: Selection, wanted: Fields, *, by_default: bool) -> bool:
    """Positions that the user gave are doubted only for the plainest header; default ones for any sign."""
    first, *others = sample.rows
    used = [index for indices in selection.values() for index in indices if index < len(first)]
    name = re.compile(rf"\s*{_WORD}( {_WORD}){{0,{1 if sample.delimiter == chr(9) else 3}}}\s*")

    def all_names(row: list[str]) -> bool:
        return all(index < len(row) and name.fullmatch(row[index]) for index in used)

    def is_usual(cell: str) -> bool:
        return _USUAL_NAME.search(fold(cell)) is not None

    def stands_out(index: int) -> bool:
        below = [row[index] for row in others if index < len(row)]
        return (
            (is_usual(first[index])
            and not any(map(is_usual, below)))
            or (by_default and bool(below) and all(map(_NUMBER.fullmatch, below)))
        )

    if not used or not all_names(first):
        return by_default and bool(named_columns(wanted) & set(map(fold, first)) - _values(others))
    if not by_default:
        return len(required_columns(wanted)) > 0 and all(map(stands_out, used))
    return any(map(stands_out, used)) or 2 * sum(map(all_names, others)) < len(others)


def _values(rows: list[list[str]]) -> set[str]:
    return {fold(cell) for row in rows for cell in row}
