"""Choosing the reader for a file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from lightning_text_buckets.corpus.block import Block
from lightning_text_buckets.corpus.formats.columnar import read_arrow, read_parquet
from lightning_text_buckets.corpus.formats.conll import read_conll
from lightning_text_buckets.corpus.formats.decoding import read_utf8
from lightning_text_buckets.corpus.formats.delimited import read_delimited
from lightning_text_buckets.corpus.formats.detection import text_format
from lightning_text_buckets.corpus.formats.json_files import read_json
from lightning_text_buckets.corpus.formats.lines import read_fasttext, read_label_text, read_lines
from lightning_text_buckets.corpus.formats.text import peek
from lightning_text_buckets.corpus.formats.workbooks import read_workbook
from lightning_text_buckets.corpus.row_filter import RowFilter
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, Request, text_identity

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
_TEXT_READERS: dict[str, Callable[[Iterator[bytes], StoredFile, Request], Iterator[Block]]] = {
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
        if self._filter:
            return self._filter.apply(self._unfiltered_blocks(self._filter), self.request)
        return self._read(self.request)

    def describe_lack_of_rows(self) -> str:
        """Why the file gives no row, if that is not plain."""
        if self._filter and (block := next(self._unfiltered_blocks(self._filter), None)):
            return self._filter.describe_miss(block)
        return ""

    @property
    def _filter(self) -> RowFilter | None:
        return RowFilter.of(self.file.options.where) if self.file.options.where else None

    def _unfiltered_blocks(self, row_filter: RowFilter) -> Iterator[Block]:
        return self._read(replace(self.request, wanted=row_filter.wanted(self.request.wanted)))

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
