"""Telling quotes that wrap fields, as in CSV, from quotes that are part of the text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lightning_text_buckets.corpus.formats.layout import Layout
from lightning_text_buckets.corpus.formats.records import Dialect, Records
from lightning_text_buckets.corpus.formats.text import Lines, matches
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError

# A CSV writer never leaves a stray quote, whereas raw text may look like CSV quoting by chance. So a file is taken
# as raw text once it has this many stray quotes for each row that looks quoted.
_STRAYS_PER_QUOTED_ROW = 5
# Some writers, such as R's, quote every text.
_NEARLY_ALL_QUOTED = 0.9

_OPEN = r'"[^"]*(?:""[^"]*)*'
_FIELD = rf'(?:{_OPEN}"|[^"\t][^\t]*|)'
_WRITTEN_FIELD = rf'(?:{_OPEN}"|[^"\t]*)'
_ENDS_OPEN = re.compile(rf"(?:{_FIELD}\t)*{_OPEN}")
_WRAPS_A_FIELD = r'(^|\t)"'

QUOTING_ADVICE = (
    "Pass CorpusFile(..., quoting=False) if quotes are part of the text, or quoting=True if they wrap fields as in CSV."
)

_verdicts: dict[object, bool] = {}  # by a file's content, so that only the first pass reads the file twice


def settle_quoting(
    body: Iterable[Lines], reread: Callable[[], Iterable[Lines]], file: StoredFile, layout: Layout
) -> Iterator[tuple[Lines, bool]]:
    """Say of each run of a TSV's lines whether to read it with CSV quoting.

    Until a field begins with a quote, both readings agree. From there, the whole file decides. A stream
    cannot wait for that: it goes by what it has seen, and stops if the rest proves that wrong.
    """
    evidence = _Evidence(file, layout.width)
    quoting: bool | None = None
    for lines in body:
        if file.stream:
            evidence.weigh(lines)
        if quoting is None and b'"' in lines.data and matches(lines.strings(), _WRAPS_A_FIELD).any():
            if file.stream:
                quoting = evidence.verdict()
            elif (
                key := (file.identity(), layout.width, layout.skipped_lines, file.options.max_record_bytes)
            ) in _verdicts:
                quoting = _verdicts[key]
            else:
                for everything in reread():
                    evidence.weigh(everything)
                evidence.give_up_on_open_quote()
                quoting = _verdicts[key] = evidence.verdict()
        elif file.stream and quoting is not None and quoting != evidence.verdict():
            raise CorpusError(
                f"{file.name}, lines {lines.first} to {lines.first + len(lines) - 1}: quotes are used "
                f"differently here than in the rows that have already been streamed. {QUOTING_ADVICE}"
            )
        yield lines, bool(quoting)


def check_joins(records: Records, dialect: Dialect, width: int, name: str) -> bool:
    """Whether these records of a CSV prove that it uses quoting. If not, raise where two quotes join whole rows."""
    lines, delimiter, escaped = records.lines, dialect.delimiter, re.escape(dialect.delimiter)
    if b'"' not in lines.data:
        return False
    spans_lines = records.last_lines > records.first_lines
    if matches(
        lines.strings().take(records.first_lines[~spans_lines]),
        rf'(^|{escaped})"[^"]*(""|{escaped}[^"]*"({escaped}|$))',
    ).any():
        return True
    joins = np.flatnonzero(spans_lines).tolist()
    for at in joins:
        ends = lines.line(records.first_lines[at]), lines.line(records.last_lines[at])
        is_prose = any(f"{delimiter} " in cell for cell in records.cells(at))
        has_doubled_quote = any('"' in cell and "\n" in cell for cell in records.cells(at))
        if width == 1 or is_prose or has_doubled_quote or any(line.count(delimiter) != width - 1 for line in ends):
            return True
    if joins:
        raise CorpusError(
            f"{name}, line {records.line_numbers[joins[0]]}: a quote here would join lines that each look like a "
            f"whole row. {QUOTING_ADVICE}"
        )
    return False


class _Evidence:
    """Counts the rows of a TSV that speak for and against CSV quoting. Only lines with a quote can do either.

    For it: a field is `wrapped`, the quotes are `enclosing` a tab or a line break, or either that or a doubled quote
    is `proof`. Against it: the row is `broken` as CSV, or has a `bare` quote inside a field.
    """

    def __init__(self, file: StoredFile, width: int) -> None:
        self._file, self._width, self._rows = file, width, 0
        self._fits, self._is_as_written = (
            re.compile(self._row_of(field) + "\r?").fullmatch for field in (_FIELD, _WRITTEN_FIELD)
        )
        self._counts = Counter[str]()
        self._first_lines: dict[str, int] = {}
        self._wraps_commas = True  # as spreadsheets do: exactly the rows with a comma are quoted
        self._open: list[str] = []  # the lines of a record whose quote is not closed yet
        self._open_line = self._open_size = 0

    def weigh(self, lines: Lines) -> None:
        strings = lines.strings()
        self._rows += int(np.count_nonzero(~lines.blank("\t")))
        self._wraps_commas &= np.array_equal(matches(strings, ","), matches(strings, _WRAPS_A_FIELD))
        quoted = np.flatnonzero(matches(strings, '"'))
        strings = strings.take(quoted)
        only_wrapped = matches(strings, "^" + self._row_of(r'("[^"\t]*"|[^"\t]*)') + "$")  # as most such rows are
        for at, (number, is_plain) in enumerate(zip((lines.first + quoted).tolist(), only_wrapped, strict=True)):
            if is_plain and not self._open:
                self._count("wrapped", number)
                continue
            if not self._open:
                self._open_line, self._open_size = number, 0
            self._open.append(line := strings[at].as_py())
            if not _ENDS_OPEN.fullmatch(f'"{line}' if len(self._open) > 1 else line):
                self._judge("\n".join(self._open), self._open_line)
                self._open = []
        self._open_size += len(lines.data) if self._open_line < lines.first else 0
        if self._open_size > self._file.options.max_record_bytes:
            self.give_up_on_open_quote()

    def give_up_on_open_quote(self) -> None:
        if self._open:
            self._count("broken", self._open_line)
        self._open = []

    def verdict(self) -> bool:
        """Whether the table has CSV quoting. Raises if the rows disagree."""
        counts, lines = self._counts, self._first_lines
        proof = "wrapped" if counts["wrapped"] >= _NEARLY_ALL_QUOTED * self._rows else "proof"
        strays = counts["broken"] + counts["bare"]
        if not strays:
            return counts[proof] > 0 or (counts["wrapped"] > 0 and self._wraps_commas)
        if counts["enclosing"] and not counts["broken"]:
            return True
        if strays >= _STRAYS_PER_QUOTED_ROW * counts[proof]:
            return False
        raise CorpusError(
            f"{self._file.name}, line {lines.get('broken') or lines['bare']}: a quote here breaks the rules of "
            f"CSV quoting, which line {lines[proof]} follows. {QUOTING_ADVICE}"
        )

    def _judge(self, record: str, line: int) -> None:
        is_row = [part.count("\t") == self._width - 1 for part in record.split("\n")]
        joins_rows = len(is_row) > 1 and is_row[0] and is_row[-1]
        if joins_rows or not self._fits(record):
            self._count("broken", line)
            return
        signs = {
            "bare": not self._is_as_written(record),
            "wrapped": re.search(_WRAPS_A_FIELD, record),
            "enclosing": is_row != [True],
            "proof": is_row != [True] or re.search(r'(^|\t)"[^"]*""', record),
        }
        for sign in filter(signs.get, signs):
            self._count(sign, line)

    def _row_of(self, field: str) -> str:
        return r"\t".join([field] * self._width)

    def _count(self, sign: str, line: int) -> None:
        self._counts[sign] += 1
        self._first_lines.setdefault(sign, line)
