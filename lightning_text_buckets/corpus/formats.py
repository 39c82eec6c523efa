"""Choosing the reader for a file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .block import Block
from .columnar import read_arrow, read_parquet
from .columns import fold, named_columns, required_columns
from .delimited import read_delimited
from .files import StoredFile
from .json_files import read_json
from .layout import DELIMITERS
from .lines import LABEL_PREFIX, read_fasttext, read_lines
from .spec import CorpusError, WantedColumns
from .text import peek, read_utf8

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
}
_UNREADABLE = {
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".rar"], "an archive: unpack it first"),
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "a spreadsheet: save it as CSV first"),
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SAMPLE_BYTES = 1 << 16


@dataclass(frozen=True)
class FilePart:
    """One file that holds all the fields."""

    file: StoredFile
    wanted: WantedColumns
    default_header: bool | None

    def __post_init__(self) -> None:
        if self._format is None and self.file.extension in _UNREADABLE:
            raise CorpusError(f"{self.name} is {_UNREADABLE[self.file.extension]}.")

    @property
    def name(self) -> str:
        return self.file.name

    def identity(self) -> object:
        return self.file.identity(), self._format, self._header

    def blocks(self) -> Iterator[Block]:
        file, wanted = self.file, self.wanted
        if self._format == "parquet":
            yield from read_parquet(file, wanted)
        elif self._format == "arrow":
            yield from read_arrow(file, wanted)
        else:
            head, text = peek(read_utf8(file))
            if head:
                yield from self._read_text(text, self._format or self._format_of(head))

    def _read_text(self, text: Iterator[bytes], found: str) -> Iterator[Block]:
        if found in ("json", "jsonl"):
            return read_json(text, self.file, self.wanted, lines_expected=found == "jsonl")
        if found == "fasttext":
            return read_fasttext(text, self.file, self.wanted)
        if found == "lines":
            return read_lines(text, self.file, self.wanted, self._header)
        usual = {"csv": ",", "tsv": "\t"}.get(found, "")
        return read_delimited(text, self.file, usual, self.wanted, self._header)

    @property
    def _format(self) -> str | None:
        return self.file.options.format or _BY_EXTENSION.get(self.file.extension)

    @property
    def _header(self) -> bool | None:
        return self.default_header if self.file.options.header is None else self.file.options.header

    def _format_of(self, head: bytes) -> str:
        """The format of a file whose extension does not tell."""
        sample = head[:_SAMPLE_BYTES].decode(errors="ignore")
        lines = [line for line in sample.split("\n") if line.strip()]
        if len(head) > _SAMPLE_BYTES:
            lines = lines[:-1] or lines
        if self.file.options.delimiter:
            return "table"
        if _JSON_START.match(sample):
            return "json"
        takes_labels = any(want.kind == "label" for want in self.wanted.values())
        if takes_labels and lines and any(word.startswith(LABEL_PREFIX) for word in lines[0].split()):
            return "fasttext"
        columns = required_columns(self.wanted)
        if len(columns) != 1 or (isinstance(columns[0], int) and columns[0] > 0):
            return "table"
        return "table" if lines and self._has_columns(lines) else "lines"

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
