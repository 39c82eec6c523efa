"""Working out from its first lines how a table is laid out: its delimiter, its header and its columns."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_text_buckets.corpus.columns import (
    ColumnPositions,
    default_positions,
    fold,
    listing,
    named_columns,
    required_columns,
    select_named,
    select_unnamed,
)
from lightning_text_buckets.corpus.formats.headers import SAMPLE_ROWS, is_numbered, may_be_header
from lightning_text_buckets.corpus.formats.records import Dialect, Records
from lightning_text_buckets.corpus.formats.text import Lines
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, CorpusFile, Request

_DELIMITERS = "\t,;|"
_HEADER_WITHIN_ROWS = 20
_NEARLY_ALL = 0.9
_QUOTE_ADVICE = """ If apostrophes wrap the fields, pass CorpusFile(..., quote="'")."""
_SHEET_ADVICE = " To read another sheet, pass CorpusFile(..., sheet=)."
_FORMAT_ADVICE = (
    " If the file is cut wrongly, pass CorpusFile(..., delimiter=), or format='lines' for one text a line, or "
    "format='label_text' or 'fasttext' for labels before a text."
)


@dataclass(frozen=True)
class Layout:
    """All that is needed to read a table's rows, which begin after `skipped_lines`."""

    dialect: Dialect
    width: int
    positions: ColumnPositions
    header: list[str] | None = None
    skipped_lines: int = 0
    possible_header_line: int | None = None

    @property
    def used(self) -> list[int]:
        return [at for group in self.positions.values() for at in group]


class _Sample:
    """The first rows that are not blank, as one delimiter cuts them."""

    def __init__(self, head: Lines, delimiter: str, options: CorpusFile) -> None:
        self.delimiter = delimiter
        most = int(np.flatnonzero(~head.blank(delimiter))[:SAMPLE_ROWS].max(initial=0)) + SAMPLE_ROWS
        self.dialect = Dialect(delimiter, None if options.quoting is False else options.quote or '"')
        self.records = records = Records(head, self.dialect, most=most)
        if options.quoting is None and not options.quote and (delimiter == "\t" or records.blank.all()):
            plain = Records(head, Dialect(delimiter, None), most=most)
            even = len(set(plain.widths[~plain.blank][:SAMPLE_ROWS])) == 1
            if even or records.blank.all() or records.malformed[:SAMPLE_ROWS].any():
                self.records = plain
        self.indices: list[int] = np.flatnonzero(~self.records.blank)[:SAMPLE_ROWS].tolist()
        self.rows = [self.records.cells(index) for index in self.indices]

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


def find_layout(head: Lines, file: StoredFile, usual: str, request: Request) -> Layout | None:
    """The layout of a table that begins with `head`, or None if that is blank.

    `usual` is the delimiter that the file's format stands for, if it has one.
    """
    options, wanted, header = file.options, request.wanted, request.header
    delimiters = options.delimiter or [each for each in dict.fromkeys(usual + _DELIMITERS) if each != options.quote]
    samples = [_Sample(head, delimiter, options) for delimiter in delimiters]
    if not samples[0].indices:
        return None
    names = named_columns(wanted, required_only=True)
    if not required_columns(wanted):  # any of the columns will do
        names = named_columns(wanted) & {fold(cell) for sample in samples for row in sample.rows[:1] for cell in row}
    if names and header is not False:
        for sample, row in _headers(samples, names):
            layout = _with_header(sample, row, request, file)
            if not header:
                _check_rows_above(sample, row, layout, request, file.name)
            return layout

    if usual == "\t" and len(required_columns(wanted)) < 2 and not samples[0].evenness:
        samples = samples[:1]  # one column of prose, which its commas must not cut
    sample = _most_even(samples, usual, file.name)
    where = f"{file.name}, line {sample.line(0)}"
    filled = (index + 1 for row in sample.rows for index, cell in enumerate(row) if cell.strip())
    used_width = min(sample.width, max(filled, default=1))  # some exports end each row with a delimiter
    defaults = default_positions(wanted, sample.width) or default_positions(wanted, used_width)
    if header or (header is None and names and not defaults):
        return _with_header(sample, _likeliest_header(sample, names), request, file)
    positions = select_unnamed(wanted, len(defaults) or sample.width, where, format_advice(file))
    layout = Layout(sample.dialect, sample.width, positions)
    _check_apostrophes(sample, 0, layout, request, file)
    if header is False:
        return layout
    if sample.is_title(0) and len(sample.rows[0]) == sample.width:
        raise CorpusError(f"{where}: this looks like a title. Delete it or, if it is data, pass header=False.")
    is_csv = sample.delimiter != "\t"  # which has a header more often than not
    if may_be_header(
        sample.rows, positions, wanted, by_default=bool(defaults), takes_long_names=bool(defaults) and is_csv
    ):
        request.doubt(
            f"{where}: this looks like a header, with the columns {listing(sample.rows[0])}. If it is one, "
            f"name the columns to read with {', '.join(f'{field}=' for field in positions)}, or give "
            "positions with header=True. If it is data, pass header=False."
        )
    return replace(layout, possible_header_line=sample.line(0))


def format_advice(file: StoredFile, cells: Sequence[str] = (), *, has_header: bool = False) -> str:
    """The end of a message about cells that are not as they were expected."""
    if file.options.format == "xlsx":
        return _SHEET_ADVICE
    if not file.options.quote and any(cell.lstrip().startswith("'") for cell in cells):
        return _QUOTE_ADVICE
    return "" if has_header else _FORMAT_ADVICE


def _check_apostrophes(sample: _Sample, first: int, layout: Layout, request: Request, file: StoredFile) -> None:
    rows = [row for row in sample.rows[first:] if len(row) == layout.width]
    if len(rows) > 1 and file.options.quoting is None and not file.options.quote:
        for at in layout.used:
            if all(re.fullmatch(r"(?s) ?'.*'", row[at]) for row in rows):
                request.doubt(
                    f"{file.name}, line {sample.line(first)}: each cell of column {at} is between apostrophes."
                    f"""{_QUOTE_ADVICE} If they are text, pass quote='"' or quoting=False."""
                )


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


def _with_header(sample: _Sample, row: int, request: Request, file: StoredFile) -> Layout:
    cells, dialect, wanted = sample.rows[row], sample.dialect, request.wanted
    if dialect.delimiter != "\t" and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        dialect = replace(dialect, padded=True)
        cells = [cells[0], *(cell[1:] for cell in cells[1:])]
    where = f"{file.name}, line {sample.line(row)}"
    if is_numbered(cells) and default_positions(wanted, len(cells)):
        positions = select_unnamed(wanted, len(cells), where)
    else:
        advice = f" If the file has no header, give positions.{format_advice(file, cells)}"
        positions = select_named(wanted, cells, where, advice)
    last_line = sample.line(row) + sum(cell.count("\n") for cell in cells)
    layout = Layout(dialect, len(cells), positions, cells, last_line)
    _check_apostrophes(sample, row + 1, layout, request, file)
    return layout


def _check_rows_above(sample: _Sample, row: int, layout: Layout, request: Request, name: str) -> None:
    """A title is skipped. Something shaped like a row may be data, with the header shuffled or pasted into it."""
    rows, header = sample.rows, sample.rows[row]

    def fills(above: int, columns: list[int]) -> bool:
        return len(rows[above]) == len(header) and all(rows[above][column].strip() for column in columns)

    for above in range(row):
        # A cell alone is a title, and a cell such as "Author:" begins a detail about the file.
        is_title = sum(bool(cell.strip()) for cell in rows[above]) < min(2, len(header))
        is_title |= rows[above][0].rstrip().endswith(":")
        touches = sample.indices[above] + 1 == sample.indices[row]
        if (fills(above, layout.used) and not is_title) or (
            touches and fills(above, [at for at, cell in enumerate(header) if cell.strip()])
        ):
            request.doubt(
                f"{name}, line {sample.line(above)}: this looks like a row, but the header is below it, on line "
                f"{sample.line(row)}. Move the header up, or pass header=True to skip all that is above it."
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
