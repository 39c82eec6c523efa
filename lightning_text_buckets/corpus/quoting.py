"""Telling a TSV that was written with CSV quoting from one whose quotes are part of the text."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from .block import Indices
from .files import StoredFile
from .records import Dialect, Mask, Records, RecordSplitter
from .spec import CorpusError
from .text import Lines

# A CSV writer never leaves a stray quote, whereas raw text may look like CSV quoting by chance. So a file is taken
# as raw text once it has this many stray quotes for each field that looks quoted.
_STRAYS_PER_QUOTED_FIELD = 5
# Some writers, such as R's, quote every text.
_NEARLY_ALL_QUOTED = 0.9

QUOTING_ADVICE = (
    "Pass CorpusFile(..., quoting=False) if quotes are part of the text, or quoting=True if they wrap fields as in CSV."
)


@dataclass
class _Tally:
    count: int = 0
    first_line: int = 0

    def add(self, lines: Indices) -> None:
        if len(lines):
            self.count, self.first_line = self.count + len(lines), self.first_line or int(lines[0])


class _Evidence:
    """Reads a table as if it had CSV quoting, and counts the rows that speak for and against that."""

    def __init__(self, file: StoredFile, dialect: Dialect, width: int) -> None:
        self._file, self._dialect, self._width = file, replace(dialect, quoting=True), width
        self._splitter = RecordSplitter()
        self._row_count = 0
        self._needed = False  # some row is ragged without quoting
        self._wraps_commas = True  # as spreadsheets do: exactly the rows with a comma are quoted
        self._wrapped, self._proofs, self._broken, self._bare = _Tally(), _Tally(), _Tally(), _Tally()

    def weigh(self, lines: Lines) -> None:
        if not self._splitter.unfinished and b'"' not in lines.data:
            self._row_count += len(lines)
            self._wraps_commas &= b"," not in lines.data
        elif records := self._splitter.split(lines, self._dialect):
            encloses = records.encloses_separator
            broken = records.malformed | records.joins_rows(self._width)
            broken |= encloses & (records.widths != self._width)
            self._row_count += int(np.count_nonzero(~records.blank))
            self._needed |= bool((encloses & ~broken).any())
            self._wraps_commas = self._wraps_commas and bool((records.commas == records.quoted).all())
            self._wrapped.add(records.line_numbers[records.quoted & ~broken])
            self._proofs.add(records.line_numbers[(encloses | records.doubled_quotes) & ~broken])
            self._broken.add(records.line_numbers[broken])
            self._bare.add(records.line_numbers[records.bare_quotes & ~broken])
        unfinished = self._splitter.unfinished
        if unfinished and len(unfinished.data) > self._file.options.max_record_bytes:
            self.give_up_on_open_quote()

    def give_up_on_open_quote(self) -> None:
        if unfinished := self._splitter.unfinished:
            self._broken.add(np.array([unfinished.first]))
            self._row_count += len(unfinished)
            self._splitter = RecordSplitter()

    def verdict(self) -> bool:
        """Whether the table has CSV quoting. Raises if the rows disagree."""
        always_quoted = self._wrapped.count >= _NEARLY_ALL_QUOTED * self._row_count
        proofs = self._wrapped if always_quoted else self._proofs
        strays = self._broken.count + self._bare.count
        if not strays:
            return proofs.count > 0 or (self._wrapped.count > 0 and self._wraps_commas)
        if self._needed and not self._broken.count:
            return True
        if strays >= _STRAYS_PER_QUOTED_FIELD * proofs.count:
            return False
        raise CorpusError(
            f"{self._file.name}, line {self._broken.first_line or self._bare.first_line}: a quote here "
            f"breaks the rules of CSV quoting, which line {proofs.first_line} follows. {QUOTING_ADVICE}"
        )


def settle_quoting(
    body: Iterable[Lines], reread: Callable[[], Iterable[Lines]], file: StoredFile, dialect: Dialect, width: int
) -> Iterator[tuple[Lines, bool]]:
    """Say of each run of lines whether to read it with CSV quoting.

    Until a field begins with a quote, both readings agree. From there, the whole file decides. A stream
    cannot wait for that: it goes by what it has seen, and stops if the rest proves that wrong.
    """
    evidence = _Evidence(file, dialect, width)
    quoting: bool | None = None
    for lines in body:
        if file.stream:
            evidence.weigh(lines)
        if quoting is None and b'"' in lines.data and _opens_a_quote(lines, dialect):
            if not file.stream:
                for everything in reread():
                    evidence.weigh(everything)
                evidence.give_up_on_open_quote()
            quoting = evidence.verdict()
        elif quoting is not None and quoting != evidence.verdict():
            raise CorpusError(
                f"{file.name}, lines {lines.first} to {lines.first + len(lines) - 1}: quotes are used "
                f"differently here than in the rows that have already been streamed. {QUOTING_ADVICE}"
            )
        yield lines, bool(quoting)


def doubtful_joins(records: Records, width: int) -> tuple[Mask, bool]:
    """The records of a CSV that may be rows joined by two stray quotes, and whether others prove quoting."""
    encloses = records.encloses_separator
    doubtful = records.joins_rows(width) & ~records.encloses_prose & (width > 1)
    return doubtful, bool((records.doubled_quotes | (encloses & ~doubtful)).any())


def _opens_a_quote(lines: Lines, dialect: Dialect) -> bool:
    data = lines.data
    return data.startswith(b'"') or b'\n"' in data or f'{dialect.delimiter}"'.encode() in data
