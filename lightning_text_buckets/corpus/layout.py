"""Working out from its first lines how a table is laid out: its delimiter, its header and its columns."""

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
from .headers import FirstRow, is_numbered
from .records import Dialect, Records
from .spec import CorpusError, WantedColumns, warn
from .text import Lines

DELIMITERS = "\t,;|"

_SAMPLE_ROWS = 50
_HEADER_WITHIN_ROWS = 20
_NEARLY_ALL = 0.9
_SHEET_ADVICE = " To read another sheet, pass CorpusFile(..., sheet=)."
_FORMAT_ADVICE = (
    " If the file is cut wrongly, pass CorpusFile(..., delimiter=), or format='lines' for one text a line, or "
    "format='label_text' for a label, a space and a text."
)


@dataclass(frozen=True)
class Layout:
    """All that is needed to read a table's rows, which begin after `skipped_lines`.

    A later row that holds all the `header_signs` may be a header.
    """

    dialect: Dialect
    width: int
    positions: ColumnPositions
    header: list[str] | None
    header_signs: list[str]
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
            layout = _with_header(sample, row, wanted, file)
            if not header:
                _check_rows_above(sample, row, layout, file.name)
            return layout

    if usual == "\t" and len(required_columns(wanted)) < 2 and not samples[0].evenness:
        samples = samples[:1]  # one column of prose, which its commas must not cut
    sample = _most_even(samples, usual, file.name)
    where = f"{file.name}, line {sample.line(0)}"
    filled = (index + 1 for row in sample.rows for index, cell in enumerate(row) if cell.strip())
    used_width = min(sample.width, max(filled, default=1))  # some exports end each row with a delimiter
    defaults = default_positions(wanted, sample.width) or default_positions(wanted, used_width)
    if header or (header is None and names and not defaults):
        return _with_header(sample, _likeliest_header(sample, names), wanted, file)
    positions = select_unnamed(wanted, len(defaults) or sample.width, where, format_advice(file))
    if header is None:
        _check_first_row(sample, positions, wanted, where, by_default=bool(defaults))
    fields = list(positions) if header is None and len(positions) > 1 else []
    return Layout(sample.records.dialect, sample.width, positions, None, fields, 0)


def format_advice(file: StoredFile) -> str:
    """The end of a message about columns that are not as they were expected."""
    return _SHEET_ADVICE if file.options.format == "xlsx" else _FORMAT_ADVICE


def _check_first_row(
    sample: _Sample, positions: ColumnPositions, wanted: WantedColumns, where: str, *, by_default: bool
) -> None:
    if sample.is_title(0) and len(sample.rows[0]) == sample.width:
        raise CorpusError(f"{where}: this looks like a title. Delete it or, if it is data, pass header=False.")
    first = FirstRow(sample.rows, sample.delimiter, positions)
    doubt = (
        f"{where}: this looks like a header, with the columns {listing(sample.rows[0])}. If it is one, "
        f"name the columns to read with {', '.join(f'{field}=' for field in positions)}, or give "
        "positions with header=True. If it is data, pass header=False."
    )
    if first.is_header(wanted, by_default=by_default):
        raise CorpusError(doubt)
    if first.may_be_header(wanted):
        warn(f"{doubt} For now it is read as data.")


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


def _with_header(sample: _Sample, row: int, wanted: WantedColumns, file: StoredFile) -> Layout:
    records, index, cells = sample.records, sample.indices[row], sample.rows[row]
    dialect = records.dialect
    if dialect.delimiter != "\t" and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        dialect = replace(dialect, padded=True)
        cells = [cells[0], *(cell[1:] for cell in cells[1:])]
    where = f"{file.name}, line {sample.line(row)}"
    if is_numbered(cells) and default_positions(wanted, len(cells)):
        positions = select_unnamed(wanted, len(cells), where)
    else:
        advice = f" If the file has no header, give positions.{format_advice(file)}"
        positions = select_named(wanted, cells, where, advice)
    signs = [cells[index] for indices in positions.values() for index in indices] if len(cells) > 1 else []
    header_lines = 1 + sum(cell.count("\n") for cell in cells)
    return Layout(dialect, int(records.widths[index]), positions, cells, signs, sample.line(row) - 1 + header_lines)


def _check_rows_above(sample: _Sample, row: int, layout: Layout, name: str) -> None:
    """A title is skipped. Something shaped like a row may be data, with the header shuffled or pasted into it."""
    rows, header = sample.rows, sample.rows[row]
    used = [index for indices in layout.positions.values() for index in indices]

    def fills(above: int, columns: list[int]) -> bool:
        return len(rows[above]) == len(header) and all(rows[above][column].strip() for column in columns)

    def has_a_value_from_below(above: int) -> bool:
        return any(rows[above][i] == below[i] for below in rows[row + 1 :] for i in used if i < len(below))

    def doubt(above: int) -> str:
        return (
            f"{name}, line {sample.line(above)}: this looks like a row, but the header is below it, on line "
            f"{sample.line(row)}. Move the header up, or pass header=True to skip all that is above it."
        )

    # A cell alone is a title, and a cell such as "Author:" begins a detail about the file.
    like_rows = [
        above
        for above in range(row)
        if fills(above, used)
        and sum(bool(cell.strip()) for cell in rows[above]) >= min(2, len(header))
        and not rows[above][0].rstrip().endswith(":")
    ]
    if len(like_rows) > 1 or any(map(has_a_value_from_below, like_rows)):
        raise CorpusError(doubt(like_rows[0]))
    touches = row > 0 and sample.indices[row] == sample.indices[row - 1] + 1
    if touches and fills(row - 1, [column for column, cell in enumerate(header) if cell.strip()]):
        raise CorpusError(doubt(row - 1))
    if like_rows:
        warn(f"{doubt(like_rows[0])} For now it is skipped as a title.")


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
