"""Choosing the reader for a file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .block import Block
from .columnar import read_arrow, read_parquet
from .columns import fold, named_columns, required_columns
from .conll import format_of_sentences, read_conll
from .decoding import read_utf8
from .delimited import read_delimited
from .files import StoredFile
from .json_files import read_json
from .layout import DELIMITERS
from .lines import LABEL_PREFIX, read_fasttext, read_label_text, read_lines
from .markup import refuse_markup
from .row_filter import RowFilter
from .spec import CorpusError, WantedColumns, warn
from .text import first_lines, peek
from .workbooks import read_workbook

_BY_EXTENSION = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
_UNREADABLE = {
    ".zip": "an archive: name the file in it, as in zip://train.csv::data.zip",
    **dict.fromkeys([".tar", ".tgz"], "an archive: name the file in it, as in tar://train.csv::data.tgz"),
    **dict.fromkeys([".7z", ".rar"], "an archive: unpack it first"),
    **dict.fromkeys([".xls", ".xlsb", ".ods"], "a spreadsheet of another kind: save it as CSV or .xlsx first"),
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_JSON_START_BYTES = 1 << 16
_LABEL_FIRST = re.compile(r"[-+]?\d{1,2} +[^\d\s][^\t]*$")


@dataclass(frozen=True)
class FilePart:
    """One file that holds all the fields. With `keep_blank`, a blank row is a row of empty texts."""

    file: StoredFile
    wanted: WantedColumns
    default_header: bool | None
    keep_blank: bool = False

    def __post_init__(self) -> None:
        options = self.file.options
        if self._format is None and self.file.extension in _UNREADABLE:
            raise CorpusError(f"{self.name} is {_UNREADABLE[self.file.extension]}.")
        if options.records and self._format not in ("json", "jsonl"):
            raise CorpusError(f"{self.name}: records= is for JSON, but the format is {self._format}.")
        if options.sheet is not None and self._format != "xlsx":
            raise CorpusError(f"{self.name}: sheet= is for a workbook, but the format is {self._format}.")

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def stored_files(self) -> list[StoredFile]:
        return [self.file]

    @property
    def in_columns(self) -> bool:
        """Whether the file has a schema, which may name the classes."""
        return self._format in ("parquet", "arrow")

    @property
    def text_files(self) -> list[StoredFile]:
        return [] if self.in_columns or self._format == "xlsx" else [self.file]

    def identity(self) -> object:
        options = self.file.options
        # Checkpoints hold this, so an option enters only where it is used.
        newer: dict[str, object] = {
            "records": options.records,
            "sheet": options.sheet,
            "keep_blank": self.keep_blank or None,
        }
        newer["where"] = self._filter and self._filter.identity()
        used = [(option, value) for option, value in newer.items() if value is not None]
        return self.file.identity(), self._format, self._header, *used

    def blocks(self) -> Iterator[Block]:
        return self._filter.apply(self._unfiltered_blocks(self._filter)) if self._filter else self._all_blocks()

    def describe_lack_of_rows(self) -> str:
        """Why the file gives no row, if that is not plain."""
        if self._filter and (block := next(self._unfiltered_blocks(self._filter), None)):
            return self._filter.describe_miss(block)
        return ""

    @property
    def _filter(self) -> RowFilter | None:
        return RowFilter.of(self.file.options.where) if self.file.options.where else None

    def _unfiltered_blocks(self, row_filter: RowFilter) -> Iterator[Block]:
        return replace(self, wanted=row_filter.wanted(self.wanted))._all_blocks()

    def _all_blocks(self) -> Iterator[Block]:
        file, wanted = self.file, self.wanted
        if self._format == "parquet":
            yield from read_parquet(file, wanted)
        elif self._format == "arrow":
            yield from read_arrow(file, wanted)
        elif self._format == "xlsx":
            yield from read_workbook(file, wanted, self._header, keep_blank=self.keep_blank)
        else:
            head, text = peek(read_utf8(file))
            if head:
                yield from self._read_text(
                    text, self._format_for_tagging(head) or self._format or self._format_of(head)
                )

    def _read_text(self, text: Iterator[bytes], found: str) -> Iterator[Block]:
        file, wanted, keep_blank = self.file, self.wanted, self.keep_blank
        if found in ("json", "jsonl"):
            return read_json(text, file, wanted, lines_expected=found == "jsonl", keep_blank=keep_blank)
        if found == "conll":
            return read_conll(text, file, wanted, self._header)
        if found == "fasttext":
            return read_fasttext(text, file, wanted, keep_blank=keep_blank)
        if found == "label_text":
            return read_label_text(text, file, wanted, self._header, keep_blank=keep_blank)
        if found == "lines":
            return read_lines(text, file, wanted, self._header)
        usual = {"csv": ",", "tsv": "\t"}.get(found, "")
        return read_delimited(text, file, usual, wanted, self._header, keep_blank=keep_blank)

    @property
    def _format(self) -> str | None:
        options = self.file.options
        by_option = "json" if options.records else "xlsx" if options.sheet is not None else None
        return options.format or _BY_EXTENSION.get(self.file.extension) or by_option

    @property
    def _header(self) -> bool | None:
        return self.default_header if self.file.options.header is None else self.file.options.header

    def _format_for_tagging(self, head: bytes) -> str | None:
        """Words and their tags are often in CoNLL, whatever the file is called."""
        wants_words = any(want.kind == "words" for want in self.wanted.values())
        if self.file.options.format == "conll" and not wants_words:
            raise CorpusError(f"{self.name}: format='conll' is for TokenClassificationDataModule.")
        if self.file.options.format or not wants_words or self._format in ("json", "jsonl") or _starts_json(head):
            return None
        return format_of_sentences(head, self.file, self.wanted)

    def _format_of(self, head: bytes) -> str:
        """The format of a file whose extension does not tell."""
        if self.file.options.delimiter:
            return "table"
        if _starts_json(head):
            return "json"
        lines = first_lines(head)
        refuse_markup(lines, self.file)
        labels = [column for want in self.wanted.values() if want.kind == "label" for column in want.columns]
        if labels and lines and any(word.startswith(LABEL_PREFIX) for word in lines[0].split()):
            return "fasttext"
        columns = required_columns(self.wanted)
        one_column = len(columns) == 1 and not (isinstance(columns[0], int) and columns[0] > 0)
        found = "lines" if one_column and not (lines and self._has_columns(lines)) else "table"
        if labels and (found == "lines" or labels == [0]) and len(lines) > 2 and all(map(_LABEL_FIRST.match, lines)):
            warn(
                f"{self.name}: each line begins with a number. If that is its label, pass CorpusFile(..., "
                "format='label_text'). If not, pass format='lines' or delimiter=."
            )
        return found

    def _has_columns(self, lines: list[str]) -> bool:
        """Whether lines that could each be a text are more likely the rows of a table."""
        names = named_columns(self.wanted)
        if self._header is None and fold(lines[0]) in names:
            raise CorpusError(
                f"{self.name}, line 1: {lines[0].strip()!r} may be a header or the first text. "
                "Say which with header=True or header=False."
            )
        cells = re.split(f"[{DELIMITERS}]", lines[0])
        if len(cells) > 1 and names & set(map(fold, cells)):
            return True
        if 2 * sum("\t" in line.strip() for line in lines) > len(lines):
            return True
        # In prose, a space follows a comma or a semicolon.
        return len(lines) > 2 and any(all(re.search(rf"[{mark}]\S", line) for line in lines) for mark in ",;|")


def _starts_json(head: bytes) -> bool:
    return _JSON_START.match(head[:_JSON_START_BYTES].decode(errors="ignore")) is not None
