"""Choosing the reader for a file."""

import codecs
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from lightning_text_buckets.corpus.block import Block
from lightning_text_buckets.corpus.formats.columnar import read_arrow, read_parquet, row_group_sizes, row_group_spans
from lightning_text_buckets.corpus.formats.conll import read_conll
from lightning_text_buckets.corpus.formats.decoding import read_utf8
from lightning_text_buckets.corpus.formats.delimited import read_delimited
from lightning_text_buckets.corpus.formats.detection import text_format
from lightning_text_buckets.corpus.formats.json_files import has_record_a_line, read_json, read_json_lines
from lightning_text_buckets.corpus.formats.line_spans import bytes_before, line_spans, read_span
from lightning_text_buckets.corpus.formats.lines import read_fasttext, read_label_text, read_lines
from lightning_text_buckets.corpus.formats.text import peek
from lightning_text_buckets.corpus.formats.workbooks import read_workbook
from lightning_text_buckets.corpus.row_filter import RowFilter
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, Request, changed_in_use, text_identity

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
_TextReader = Callable[[Iterator[bytes], StoredFile, Request], Iterator[Block]]
_TEXT_READERS: dict[str, _TextReader] = {
    "csv": partial(read_delimited, usual=","),
    "tsv": partial(read_delimited, usual="\t"),
    "table": read_delimited,
    "json": partial(read_json, lines_expected=False),
    "jsonl": partial(read_json, lines_expected=True),
    "conll": read_conll,
    "fasttext": read_fasttext,
    "label_text": read_label_text,
    "lines": read_lines,
}
_UNREADABLE = {
    ".zip": "an archive: name the file in it, as in zip://train.csv::data.zip",
    **dict.fromkeys([".tar", ".tgz"], "an archive: name the file in it, as in tar://train.csv::data.tgz"),
    **dict.fromkeys([".7z", ".rar"], "an archive: unpack it first"),
    **dict.fromkeys([".xls", ".xlsb", ".ods"], "a spreadsheet of another kind: save it as CSV or .xlsx first"),
}


@dataclass(frozen=True)
class FilePart:
    """One file that holds all the fields."""

    file: StoredFile
    request: Request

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
        # Checkpoints hold the identity, so an option enters it only where it is used.
        optional = {
            "records": options.records,
            "sheet": options.sheet,
            "keep_blank": self.request.keep_blank or None,
            "where": self._filter and self._filter.identity(),
        }
        used = [(option, value) for option, value in optional.items() if value is not None]
        return self.file.identity(), self._format, self.request.header, *used, *text_identity(options)

    def blocks(self) -> Iterator[Block]:
        return self._filtered(self._read(self._unfiltered_request))

    def spans(self, step: int) -> list[range]:
        """Spans of about `step` bytes that `blocks_in` reads apart, or none if the file cannot be split."""
        file = self.file
        if not file.can_seek or self._format in ("arrow", "xlsx"):
            return []
        if self._format == "parquet":
            return row_group_spans(file, step)
        is_utf8 = codecs.lookup(file.options.encoding).name in ("utf-8", "utf-8-sig")
        return line_spans(file, step) if is_utf8 and self._line_reader() else []

    def landmarks(self, spans: list[range]) -> object:
        """Values that change if a row moves to another of the `spans`, but seldom if a row is mended in its place."""
        found = row_group_sizes(self.file) if self._format == "parquet" else bytes_before(self.file, spans[-1].start)
        return [span.start for span in spans], found

    def blocks_in(self, span: range) -> Iterator[Block]:
        """The rows of one of the `spans`."""
        file, request = self.file, self._unfiltered_request
        if self._format == "parquet":
            yield from self._filtered(read_parquet(file, request.wanted, span))
            return
        if (reader := self._line_reader()) is None:
            raise changed_in_use(self.name)
        try:
            blocks = read_span(file, span, lambda chunks: reader(read_utf8(file, request, chunks), file, request))
            yield from self._filtered(blocks)
        except CorpusError:
            deque(self.blocks(), 0)  # which raises it again, with its line in the whole file
            raise

    def describe_lack_of_rows(self) -> str:
        """Why the file gives no row, if that is not plain."""
        if self._filter and (block := next(self._read(self._unfiltered_request), None)):
            return self._filter.describe_miss(block)
        return ""

    @property
    def _filter(self) -> RowFilter | None:
        return RowFilter.of(self.file.options.where) if self.file.options.where else None

    @property
    def _unfiltered_request(self) -> Request:
        return replace(self.request, wanted=self._filter.wanted(self.request.wanted)) if self._filter else self.request

    def _filtered(self, blocks: Iterator[Block]) -> Iterator[Block]:
        return self._filter.apply(blocks, self.request) if self._filter else blocks

    def _line_reader(self) -> _TextReader | None:
        """The reader of a text in which every line break ends a row. Quotes in a table may enclose one."""
        file, request = self.file, self._unfiltered_request
        head = next(read_utf8(file, request), b"")
        name = head and text_format(head, file, self._format, request)
        if name in ("json", "jsonl"):
            return read_json_lines if has_record_a_line(head, file, request, lines_expected=name == "jsonl") else None
        is_plain_table = name in ("csv", "tsv", "table") and file.options.quoting is False
        return _TEXT_READERS[str(name)] if is_plain_table or name in ("lines", "label_text", "fasttext") else None

    def _read(self, request: Request) -> Iterator[Block]:
        file = self.file
        if self.in_columns:
            yield from (read_parquet if self._format == "parquet" else read_arrow)(file, request.wanted)
        elif self._format == "xlsx":
            yield from read_workbook(file, request)
        else:
            head, text = peek(read_utf8(file, request))
            if head:
                yield from _TEXT_READERS[text_format(head, file, self._format, request)](text, file, request)

    @property
    def _format(self) -> str | None:
        options = self.file.options
        by_option = "json" if options.records else "xlsx" if options.sheet is not None else None
        return options.format or _BY_EXTENSION.get(self.file.extension) or by_option
