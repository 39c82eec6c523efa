"""Reading a sheet of an Excel workbook.

The sheet is written out as delimited text, a row a line, so that its titles, header and blank rows are treated
exactly as those of a CSV. XML cannot hold the control characters that this uses, so no cell does.
"""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus.block import BLOCK_BYTES, Block, Places
from lightning_text_buckets.corpus.columns import listing
from lightning_text_buckets.corpus.formats.delimited import read_delimited
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import MAX_RECORD_BYTES, CorpusError, Request, too_large
from lightning_text_buckets.corpus.values import trim_labels

_NO_VALUE, _CR, _LF, _DELIMITER = "\x1c\x1d\x1e\x1f"
_MAX_ROWS = 1_048_576  # Excel's own limit
_PARTS_WITH_CELLS = re.compile(r"(?i)(worksheets/[^/]*|sharedStrings[^/]*)\.xml$")
_ROW_OR_STRING = re.compile(rb"<(\w+:)?(row|si)[\s>/]")


def read_workbook(file: StoredFile, request: Request) -> Iterator[Block]:
    """The rows of one sheet, which is held in memory as text."""
    with file.seekable() as stored:
        try:
            _refuse_huge_rows(stored, file)
            title, lines = _read_sheet(stored, file, request)
        except CorpusError:
            raise
        except Exception as error:  # openpyxl passes on whatever its ZIP and XML parsers raise
            raise CorpusError(
                f"{file.name} cannot be read as an .xlsx workbook ({error}). If a spreadsheet program opens it, "
                "save it as CSV, or as .xlsx without a password."
            ) from error
    options = replace(
        file.options, path=f"{file.name}, sheet {title!r}", delimiter=_DELIMITER, quoting=False, quote=None
    )
    table = replace(file, options=replace(options, format="xlsx"))
    for block in read_delimited(_chunks(lines), table, request):
        fields = {
            field: [trim_labels(_restore(array, block.locate), request.wanted[field].kind) for array in arrays]
            for field, arrays in block.fields.items()
        }
        yield replace(block, fields=fields)


def _refuse_huge_rows(stored: BinaryIO, file: StoredFile) -> None:
    """openpyxl holds a cell several times over before its size can be asked, so the XML is measured first."""
    limit = max(file.options.max_record_bytes, MAX_RECORD_BYTES)
    with zipfile.ZipFile(stored) as archive:
        for part in archive.infolist():
            if part.file_size <= limit or not _PARTS_WITH_CELLS.search(part.filename):
                continue
            with archive.open(part) as xml:
                size = 0
                while (chunk := xml.read(BLOCK_BYTES)) and not re.search(rb"</(\w+:)?sheetData>", chunk):
                    size = 0 if _ROW_OR_STRING.search(chunk) else size + len(chunk)
                    if size > limit:
                        raise too_large(f"{file.name}, in {part.filename}", file.options.max_record_bytes)


def _read_sheet(stored: BinaryIO, file: StoredFile, request: Request) -> tuple[str, list[str]]:
    try:
        from openpyxl import load_workbook
    except ImportError as error:
        raise CorpusError(
            f"{file.name}: reading a workbook needs openpyxl. Run pip install 'lightning-text-buckets[xlsx]'."
        ) from error

    lines, formulas = [], {}
    with closing(load_workbook(stored, read_only=True, keep_links=False)) as book:
        sheet = _choose_sheet(book.worksheets, file, request)
        for number, row in enumerate(_rows(sheet, file)):
            lines.append(_line(row, []))
            if columns := [column for column, cell in enumerate(row) if cell.data_type == "f"]:
                formulas[number] = columns
    if formulas:  # openpyxl gives either the formulas or their saved values
        with closing(load_workbook(stored, read_only=True, keep_links=False, data_only=True)) as book:
            for number, row in enumerate(_rows(book[sheet.title], file)):
                if number in formulas:
                    lines[number] = _line(row, formulas[number])
    return sheet.title, lines


def _choose_sheet(sheets: list[Any], file: StoredFile, request: Request) -> Any:
    chosen, titles = file.options.sheet, [sheet.title for sheet in sheets]
    if chosen is not None:
        for position, sheet in enumerate(sheets):
            if chosen in (position, sheet.title):
                return sheet
        raise CorpusError(f"{file.name}: there is no sheet {chosen!r} for sheet=. The sheets are {listing(titles)}.")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    filled = [sheet for sheet in visible if any(_line(row, []) for row in _rows(sheet, file))] or sheets[:1]
    if len(filled) > 1:
        request.doubt(
            f"{file.name} has the sheets {listing([sheet.title for sheet in filled])}. Choose one with "
            "CorpusFile(..., sheet=), or pass a list with a CorpusFile for each."
        )
    return filled[0]


def _rows(sheet: Any, file: StoredFile) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some writers declare a smaller size than the sheet has
    for number, row in enumerate(sheet.iter_rows()):
        if number == _MAX_ROWS:
            raise CorpusError(f"{file.name}: a sheet has at most {_MAX_ROWS:,} rows, so this file is damaged.")
        if sum(len(cell.value) for cell in row if isinstance(cell.value, str)) > file.options.max_record_bytes:
            raise too_large(f"{file.name}, sheet {sheet.title!r}, line {number + 1}", file.options.max_record_bytes)
        yield row


def _line(row: tuple[Any, ...], formulas: list[int]) -> str:
    cells = [_text(cell.value) for cell in row]
    for column in formulas:
        if row[column].value is None and row[column].data_type == "n":
            cells[column] = _NO_VALUE
    line = _DELIMITER.join(cells).rstrip(_DELIMITER)
    return line.replace("_x000D_", _CR).replace("\r", _CR).replace("\n", _LF)  # the first is how Excel stores a CR


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():  # Excel has no type for a date alone
        value = value.date()
    return str(value).lower().removesuffix(".0")


def _chunks(lines: list[str]) -> Iterator[bytes]:
    """The lines, with the same number of cells in each that has any."""
    delimiters = max((line.count(_DELIMITER) for line in lines), default=0)
    chunk = bytearray()
    for line in lines:
        chunk += f"{line}{_DELIMITER * (delimiters - line.count(_DELIMITER)) if line else ''}\n".encode()
        if len(chunk) >= BLOCK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    if chunk:
        yield bytes(chunk)


def _restore(cells: pa.Array, places: Places) -> pa.Array:
    if (row := pc.index(cells, _NO_VALUE).as_py()) >= 0:
        raise CorpusError(
            f"{places(row)}: a formula here has no saved value. Open and save the workbook in a spreadsheet "
            "program or, if this is a text that begins with '=', store it as text."
        )
    return pc.replace_substring(pc.replace_substring(cells, _CR, "\r"), _LF, "\n")
