"""Working out from its first lines how a table is laid out: its delimiter, its header and its columns."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .columns import (
    ColumnPositions,
    default_positions,
    fold,
    listing,
    named_columns,
    required_columns,
    select_named,
    select_unnamed,
)
from .files import StoredFile
from .records import Dialect, Records
from .spec import CorpusError, WantedColumns
from .text import Lines

DELIMITERS = "\t,;|"

_SAMPLE_ROWS = 50
_HEADER_WITHIN_ROWS = 20
_NEARLY_ALL = 0.9
_HEADER_ADVICE = (
    " If the file has no header, give positions. If it is cut wrongly, pass CorpusFile(..., delimiter=), "
    "or format='lines' for one text a line."
)
_USUAL_NAME = re.compile(
    r"(^|_)(text|label|sentence|source|target|src|tgt|trg|input|output|question|answer|category|class|"
    r"reference|ref|summary|translation|id)s?\d*($|_)|^(en|eng|english)$"
)
_WORD = r"[^\W\d]([\w./-]{0,30}\w)?"
_TSV_NAME = re.compile(rf"{_WORD}( {_WORD})?")
_CSV_NAME = re.compile(rf"{_WORD}( {_WORD}){{0,3}}")  # a CSV has a header more often than not
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")


@dataclass(frozen=True)
class Layout:
    """All that is needed to read a table's rows, which begin after `skipped_lines`."""

    dialect: Dialect
    width: int
    positions: ColumnPositions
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

    def is_title(self, row: int) -> bool:
        """Whether a row is one cell that stands apart from the table below it."""
        first, *others = self.rows[row]
        if self.width == 1 or any(others) or row + 1 == len(self.rows):
            return False
        return not others or self.indices[row + 1] > self.indices[row] + 1 or first == "sep="

    def line(self, row: int) -> int:
        return int(self.records.line_numbers[self.indices[row]])


def find_layout(head: Lines, file: StoredFile, usual: str, wanted: WantedColumns, header: bool | None) -> Layout | None:
    """The layout of a table that begins with `head`, or None if that is blank.

    `usual` is the delimiter that the file's format stands for, if it has one.
    """
    delimiters = file.options.delimiter or dict.fromkeys(usual + DELIMITERS)
    samples = [_Sample(head, delimiter, file.options.quoting) for delimiter in delimiters]
    if not samples[0].indices:
        return None
    names = named_columns(wanted, required_only=True)
    if names and header is not False:
        for sample, row in _headers(samples, names):
            if not header:
                _refuse_rows_above(sample, row, file.name)
            return _with_header(sample, row, wanted, file.name)

    if usual == "\t" and len(required_columns(wanted)) < 2 and not samples[0].evenness:
        samples = samples[:1]  # one column of prose, which its commas must not cut
    sample = _most_even(samples, usual, file.name)
    where = f"{file.name}, line {sample.line(0)}"
    filled = (index + 1 for row in sample.rows for index, cell in enumerate(row) if cell.strip())
    used_width = min(sample.width, max(filled, default=1))  # some exports end each row with a delimiter
    defaults = default_positions(wanted, sample.width) or default_positions(wanted, used_width)
    if header or (header is None and names and not defaults):
        return _with_header(sample, _likeliest_header(sample, names), wanted, file.name)
    positions = select_unnamed(wanted, len(defaults) or sample.width, where)
    if header is None and sample.is_title(0) and len(sample.rows[0]) == sample.width:
        raise CorpusError(f"{where}: this looks like a title. Delete it or, if it is data, pass header=False.")
    if header is None and _looks_like_header(sample, positions, wanted, by_default=bool(defaults)):
        raise CorpusError(
            f"{where}: this looks like a header, with the columns {listing(sample.rows[0])}. If it is one, "
            f"name the columns to read with {', '.join(f'{field}=' for field in positions)}, or give "
            "positions with header=True. If it is data, pass header=False."
        )
    return Layout(sample.records.dialect, sample.width, positions, None, 0)


def _headers(samples: list[_Sample], names: set[str]) -> Iterator[tuple[_Sample, int]]:
    """The rows that hold all the names, earliest first."""
    for row in range(_HEADER_WITHIN_ROWS):
        for sample in samples:
            if row < len(sample.rows) and names <= set(map(fold, sample.rows[row])):
                yield sample, row


def _likeliest_header(sample: _Sample, names: set[str]) -> int:
    """The first row that has some of the names or, failing that, is not a title."""

    def rank(row: int) -> tuple[int, bool]:
        return len(names & set(map(fold, sample.rows[row]))), not sample.is_title(row)

    return max(range(min(len(sample.rows), _HEADER_WITHIN_ROWS)), key=rank)


def _with_header(sample: _Sample, row: int, wanted: WantedColumns, name: str) -> Layout:
    records, index, cells = sample.records, sample.indices[row], sample.rows[row]
    dialect = records.dialect
    if dialect.delimiter != "\t" and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        dialect = replace(dialect, padded=True)
        cells = [cells[0], *(cell[1:] for cell in cells[1:])]
    positions = select_named(wanted, cells, f"{name}, line {sample.line(row)}", _HEADER_ADVICE)
    header_lines = 1 + sum(cell.count("\n") for cell in cells)
    return Layout(dialect, int(records.widths[index]), positions, cells, sample.line(row) - 1 + header_lines)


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
    if not even:
        return first if usual else max(samples, key=lambda sample: sample.evenness)
    best = [sample for sample in even if sample.evenness == max(other.evenness for other in even)]
    if len(best) > 1:
        raise CorpusError(
            f"{name}, line {first.line(0)}: the columns may be separated by {best[0].delimiter!r} or by "
            f"{best[1].delimiter!r}. Say which with CorpusFile(..., delimiter=)."
        )
    return best[0]


def _looks_like_header(sample: _Sample, positions: ColumnPositions, wanted: WantedColumns, *, by_default: bool) -> bool:
    """Whether the first row names the columns. Where the user gave positions, only usual names count as a sign."""
    first, *others = sample.rows
    used = [index for indices in positions.values() for index in indices if index < len(first)]
    name = _TSV_NAME if sample.delimiter == "\t" else _CSV_NAME

    def below(index: int) -> list[str]:
        return [row[index] for row in others if index < len(row)]

    def has_usual_name(index: int) -> bool:
        usual = [_USUAL_NAME.search(fold(cell)) for cell in (first[index], *below(index))]
        return bool(usual[0]) and not any(usual[1:])

    def heads_numbers(index: int) -> bool:
        return bool(others) and all(map(_NUMBER.fullmatch, below(index)))

    def all_names(row: list[str]) -> bool:
        return all(index < len(row) and name.fullmatch(row[index].strip()) for index in used)

    if not by_default:
        return bool(used) and all_names(first) and all(map(has_usual_name, used))
    if not all_names(first):
        return bool(named_columns(wanted) & set(map(fold, first)))
    unlike_the_rest = 2 * sum(map(all_names, others)) < len(others)
    return unlike_the_rest or any(has_usual_name(index) or heads_numbers(index) for index in used)
