"""Cutting delimited text into records and fields, a megabyte at a time.

Whether a file was misread shows in where each quote stands, and neither library's parser tells that. Also, pyarrow's
has no strict mode and no line numbers, and both it and Python's `csv` end a row at a lone CR in a text.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .block import Indices
from .text import CR, LF, Lines, cut, starts_after

QUOTE, SPACE, COMMA = b'" ,'

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Dialect:
    """How a table is written. In a `padded` one, a space follows each delimiter."""

    delimiter: str
    quoting: bool
    padded: bool = False


class _Quotes:
    """The part that each run of adjacent double quotes plays under CSV quoting."""

    def __init__(self, lines: Lines, dialect: Dialect) -> None:
        raw, delimiter = lines.raw, ord(dialect.delimiter)
        present = dialect.quoting and b'"' in lines.data
        quotes = np.flatnonzero(raw == QUOTE) if present else np.empty(0, np.intp)
        heads = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
        self.starts, sizes = quotes[heads], np.diff(heads, append=len(quotes))

        previous = raw[self.starts - 1]  # before the first byte comes the last, a line feed
        begins_field = (previous == delimiter) | (previous == LF)
        if dialect.padded:
            begins_field |= (previous == SPACE) & (raw[self.starts - 2] == delimiter)

        # An even run changes nothing. An odd run where a field could begin opens one or closes one.
        # Any other odd run closes one or is plain text: either way, what follows is outside.
        odd = sizes % 2 == 1
        flips = np.cumsum(odd & begins_field)
        flips_at_reset = np.maximum.accumulate(np.where(odd & ~begins_field, flips, 0))
        self._inside = np.concatenate([[False], (flips - flips_at_reset) % 2 == 1])
        inside_before, inside_after = self._inside[:-1], self._inside[1:]

        self.opens = begins_field & ~inside_before
        self.bare = ~begins_field & ~inside_before
        closes = ~self.bare & ~inside_after
        self.doubled = ~self.bare & (sizes - self.opens - closes > 0)
        one, two, three = (raw.take(self.starts + sizes + ahead, mode="clip") for ahead in range(3))
        ends_line = (one == LF) | ((one == CR) & ((two == LF) | ((two == CR) & (three == LF))))
        self.misplaced = closes & (one != delimiter) & ~ends_line

    def enclose(self, positions: Indices) -> Mask:
        """Which of these bytes are inside a quoted field."""
        # Runs are usually far fewer than positions, so they are the ones to look up.
        counts = np.diff(np.searchsorted(positions, self.starts), prepend=0, append=len(positions))
        return np.repeat(self._inside, counts)


class Records:
    """The whole records at the start of some lines. Every mask and array has one entry per record.

    Attributes:
        widths: The number of fields.
        first_lines: The index in `lines` of the record's first line.
        rest: The lines left over, which begin a record whose quote is still open.
    """

    def __init__(self, lines: Lines, dialect: Dialect) -> None:
        self.lines, self.dialect = lines, dialect
        raw = lines.raw
        self._quotes = _Quotes(lines, dialect)
        self._separators = np.flatnonzero((raw == ord(dialect.delimiter)) | (raw == LF))
        enclosed = self._quotes.enclose(self._separators)
        self._enclosed, self._ends = self._separators[enclosed], self._separators[~enclosed]
        self._starts = starts_after(self._ends)

        last_fields = np.flatnonzero(raw[self._ends] == LF)
        self._first_fields = starts_after(last_fields)
        self.widths = last_fields - self._first_fields + 1
        self._record_ends = self._ends[last_fields]
        self._last_lines = np.searchsorted(lines.ends, self._record_ends)
        self.first_lines = starts_after(self._last_lines)
        self.rest = lines.skip(int(self._last_lines[-1]) + 1 if len(self) else 0)

        for _ in range(2):  # Python's csv module writes CR CR LF to a file opened as text on Windows
            self._ends[last_fields] -= raw[self._ends[last_fields] - 1] == CR
        if dialect.padded:
            self._starts += (raw[self._starts] == SPACE) & (raw[self._starts - 1] != LF)

    def __len__(self) -> int:
        return len(self.widths)

    @property
    def line_numbers(self) -> Indices:
        """The line of the file on which the record begins."""
        return self.lines.first + self.first_lines

    @property
    def sizes(self) -> Indices:
        """The length in bytes."""
        return self._record_ends - starts_after(self._record_ends)

    @cached_property
    def blank(self) -> Mask:
        """Holds nothing but spaces and delimiters."""
        starts, filler = starts_after(self._record_ends), f" \t\r\n{self.dialect.delimiter}"
        blank = np.isin(self.lines.raw[starts], list(filler.encode()))
        content = pc.ascii_trim(cut(self.lines.data, starts[blank], self._record_ends[blank]), filler)
        blank[blank.copy()] = pc.binary_length(content).to_numpy() == 0
        return blank

    @property
    def quoted(self) -> Mask:
        """Has a field that begins with a quote."""
        return self._holding(self._quotes.starts[self._quotes.opens])

    @property
    def malformed(self) -> Mask:
        """Has a closing quote that does not end its field."""
        return self._holding(self._quotes.starts[self._quotes.misplaced])

    @property
    def bare_quotes(self) -> Mask:
        """Has a quote in a field that is not quoted, which a CSV writer never leaves."""
        return self._holding(self._quotes.starts[self._quotes.bare])

    @cached_property
    def doubled_quotes(self) -> Mask:
        """Has an escaped quote in a quoted field."""
        return self._holding(self._quotes.starts[self._quotes.doubled])

    @property
    def encloses_separator(self) -> Mask:
        """Has a delimiter or a line end in a quoted field."""
        return self._holding(self._enclosed)

    @property
    def encloses_prose(self) -> Mask:
        """Has a delimiter and then a space in a quoted field, as a sentence has."""
        raw = self.lines.raw
        delimiters = self._enclosed[raw[self._enclosed] != LF]
        return self._holding(delimiters[raw[delimiters + 1] == SPACE])

    @property
    def commas(self) -> Mask:
        return self._holding(np.flatnonzero(self.lines.raw == COMMA))

    def joins_rows(self, width: int) -> Mask:
        """Runs from one line to another, though each would be a whole row if quotes were plain text."""
        joins = self._last_lines > self.first_lines
        if joins.any():
            whole = np.diff(np.searchsorted(self._separators, self.lines.ends), prepend=-1) == width
            joins &= whole[self.first_lines] & whole[self._last_lines]
        return joins

    def column(self, index: int, records: Indices) -> pa.Array:
        """One field of each of these records, which must be well formed and wide enough."""
        fields = self._first_fields[records] + index
        starts, ends = self._starts[fields], self._ends[fields]
        quoted = (self.lines.raw[starts] == QUOTE) & self.dialect.quoting
        strings = cut(self.lines.data, starts + quoted, ends - quoted)
        escaped = quoted & self.doubled_quotes[records]
        if not escaped.any():
            return strings
        unescaped = pc.replace_substring(strings.filter(escaped), '""', '"')
        return pc.replace_with_mask(strings, escaped, unescaped)

    def strings(self, records: Indices) -> pa.Array:
        """These records as they are written."""
        return cut(self.lines.data, starts_after(self._record_ends)[records], self._record_ends[records])

    def cells(self, record: int, at_most: int = 10_000) -> list[str]:
        """The fields of one record, however it is formed."""
        fields = self._first_fields[record] + np.arange(min(self.widths[record], at_most))
        spans = zip(self._starts[fields], self._ends[fields], strict=True)
        cells = [self.lines.data[start:end].decode() for start, end in spans]
        if not self.dialect.quoting:
            return cells
        return [cell[1:-1].replace('""', '"') if cell[:1] == cell[-1:] == '"' else cell for cell in cells]

    def _holding(self, positions: Indices) -> Mask:
        mask = np.zeros(len(self) + 1, bool)  # the last entry stands for `rest`
        mask[np.searchsorted(self._record_ends, positions)] = True
        return mask[:-1]


class RecordSplitter:
    """Carries a record with an open quote over from one run of lines to the next."""

    def __init__(self) -> None:
        self.unfinished: Lines | None = None

    def split(self, lines: Lines, dialect: Dialect) -> Records | None:
        """The records that these lines complete, if any."""
        if self.unfinished:
            self.unfinished += lines
            if b'"' not in lines.data:
                return None
            lines = self.unfinished
        records = Records(lines, dialect)
        self.unfinished = records.rest
        return records
