"""Cutting runs of lines into records, and keeping the line on which each begins.

Python's strict `csv` says what a table holds. pyarrow's parser is faster, but has no strict mode and no line numbers,
so it gets only the runs that are exactly as a CSV writer leaves them.
"""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from lightning_text_buckets.corpus.block import Indices
from lightning_text_buckets.corpus.formats.text import Lines, matches
from lightning_text_buckets.corpus.spec import LARGEST_LIMIT

# The limit is one for the whole process, and 128 KiB by default. `max_record_bytes` takes its place.
csv.field_size_limit(max(csv.field_size_limit(), LARGEST_LIMIT))

# `csv` ends a row at a lone CR, and on Python 3.10 refuses a NUL. Surrogates stand in for them: no valid text has any.
_LONE_CR = re.compile(rb"\r(?!\r?\n)")
_CR, _NUL = "\ud800", "\ud801"


@dataclass(frozen=True)
class Dialect:
    """How a table is written. Without a `quote`, quotes are text. In a `padded` one, spaces follow each delimiter."""

    delimiter: str
    quote: str | None
    padded: bool = False


class Records:
    """The whole records at the start of some lines: the first `most`, or all of a table whose `width` is known.

    Attributes:
        first_lines, last_lines: The indices in `lines` of each record's first and last line.
        widths: The number of cells in each record.
        malformed: Which records have a closing quote that does not end its field.
        blank: Which records hold nothing but spaces and delimiters.
        rest: The lines left over, which begin a record whose quote is still open.
    """

    def __init__(self, lines: Lines, dialect: Dialect, *, width: int = 0, most: int = LARGEST_LIMIT) -> None:
        self.lines, self._width = lines, width
        self._table, self._rows, malformed = None, list[list[str]](), list[int]()
        if width and (parsed := _parse_with_arrow(lines, dialect, width)):
            self._table, bounds = parsed
            self.widths = np.full(len(self._table), width)
        else:
            self._rows, bounds, malformed = _parse_with_csv(lines, dialect, most)
            self.widths = np.fromiter(map(len, self._rows), np.intp)
        self.first_lines, self.last_lines, self.rest = bounds[:-1], bounds[1:] - 1, lines.skip(int(bounds[-1]))
        self.line_numbers = lines.first + self.first_lines
        self.blank = lines.blank(dialect.delimiter)[self.first_lines]
        self.malformed = np.zeros(len(self.widths), bool)
        self.malformed[malformed] = True

    def cells(self, record: int) -> list[str]:
        return self._rows[record] if self._table is None else [column[record].as_py() for column in self._table]

    def column(self, index: int) -> pa.Array:
        """One cell of each record. A blank record may have any width, and then its cells are empty."""
        if self._table is not None:
            return self._table[index].combine_chunks()
        return pa.array([row[index] if len(row) == self._width else "" for row in self._rows], pa.string())


def _parse_with_csv(lines: Lines, dialect: Dialect, most: int) -> tuple[list[list[str]], Indices, list[int]]:
    """The rows, the count of lines before each and after the last, and the indices of the malformed rows."""
    data = _LONE_CR.sub(_CR.encode(errors="surrogatepass"), lines.data)
    data = data.replace(b"\0", _NUL.encode(errors="surrogatepass"))
    reader = csv.reader(
        io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogatepass", newline="\n"),
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=True,
    )
    rows, bounds, malformed = list[list[str]](), [0], []
    while True:
        try:
            for row in islice(reader, most - len(rows)):
                rows.append(row)
                bounds.append(reader.line_num)
            break
        except csv.Error as error:
            if "end of data" in str(error):
                break
            malformed.append(len(rows))
            rows.append(lines.line(bounds[-1]).split(dialect.delimiter))
            bounds.append(reader.line_num)
    if len(data) > len(lines.data):
        rows = [[cell.replace(_CR, "\r").replace(_NUL, "\0") for cell in row] for row in rows]
    return rows, np.array(bounds), malformed


def _parse_with_arrow(lines: Lines, dialect: Dialect, width: int) -> tuple[pa.Table, Indices] | None:
    """The table and the bounds of its rows, or None if anything in the lines is unusual."""
    delimiter, quote = (rf"\x{ord(mark):02x}" if mark else "" for mark in (dialect.delimiter, dialect.quote))
    field = rf"[^{delimiter}{quote}\r\n]*" + (rf"|({quote}[^{quote}]*{quote})+" if quote else "")
    # Where every quote wraps a field, a line ends a record if an even number of quotes is before its end.
    quotes = np.flatnonzero(lines.raw == ord(dialect.quote)) if dialect.quote else np.empty(0)
    ends = np.flatnonzero(np.searchsorted(quotes, lines.ends) % 2 == 0)
    if dialect.padded or not len(ends) or lines.data.startswith("\ufeff".encode()):
        return None
    whole = lines.data[: lines.ends[ends[-1]] + 1]
    fields = rf"(({field}){delimiter})*"
    unfinished = rf"({fields}{quote}([^{quote}]|{quote}{quote})*)?" if quote else ""
    if matches(pa.array([lines.data]), rf"^({fields}({field})\r?\n)*{unfinished}$")[0]:
        names = list(map(str, range(width)))
        with suppress(pa.ArrowInvalid):  # a row of another width
            table = pyarrow.csv.read_csv(
                pa.BufferReader(whole),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(whole) + 1, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
            )
            if len(table) == len(ends):  # it passes over empty lines
                return table, np.concatenate([[0], ends + 1])
    return None
