"""Reading CSV and TSV."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from .block import Block, Indices, Places
from .columns import listing
from .decoding import read_utf8
from .files import StoredFile
from .headers import later_headers
from .layout import Layout, find_layout, format_advice
from .quoting import QUOTING_ADVICE, doubtful_joins, settle_quoting
from .records import Records, RecordSplitter
from .spec import CorpusError, WantedColumns, too_large
from .text import Lines, ends_lines_with_cr, peek, split_lines, without_final_empty_lines
from .values import trim_labels


def read_delimited(
    text: Iterator[bytes], file: StoredFile, usual: str, wanted: WantedColumns, header: bool | None, *, keep_blank: bool
) -> Iterator[Block]:
    """The rows of a delimited file. `usual` is the delimiter of its format, if it has one."""
    runs = _table_lines(without_final_empty_lines(text) if keep_blank else text, file)
    for head in runs:
        if layout := find_layout(head, file, usual, wanted, header):
            break
    else:
        return
    for records in _records(chain([head], runs), file, layout):
        rows = _data_rows(records, layout, file.name, keep_blank=keep_blank)
        if len(rows):
            fields = {
                field: [
                    trim_labels(_column(records, index, rows, layout.width), wanted[field].kind) for index in indices
                ]
                for field, indices in layout.positions.items()
            }
            yield Block(fields, Places(file.name, "line", records.line_numbers[rows]))


def _table_lines(text: Iterator[bytes], file: StoredFile) -> Iterator[Lines]:
    head, text = peek(text)
    if head and ends_lines_with_cr(head):  # spreadsheets still offer "CSV (Macintosh)"
        text = (chunk.replace(b"\r", b"\n") for chunk in text)
    return split_lines(text, file)


def _body(runs: Iterator[Lines], layout: Layout) -> Iterator[Lines]:
    for lines in runs:
        above = max(0, layout.skipped_lines + 1 - lines.first)
        if above < len(lines):
            yield lines.skip(above) if above else lines


def _records(runs: Iterator[Lines], file: StoredFile, layout: Layout) -> Iterator[Records]:
    """Cut the body of the table into records, and let none through that is in doubt."""
    declared, limit = file.options.quoting, file.options.max_record_bytes
    body, tabs = _body(runs, layout), layout.dialect.delimiter == "\t"

    def reread() -> Iterator[Lines]:
        return _body(_table_lines(read_utf8(file), file), layout)

    if tabs and declared is None:
        settled = settle_quoting(body, reread, file, layout.dialect, layout.width)
    else:
        settled = ((lines, declared is not False) for lines in body)

    splitter, trusted = RecordSplitter(), tabs or declared is not None
    for lines, quoting in settled:
        if records := splitter.split(lines, replace(layout.dialect, quoting=quoting)):
            _check(records, file, layout)
            if not trusted:
                doubtful, trusted = doubtful_joins(records, layout.width)
                if doubtful.any() and not trusted:
                    raise CorpusError(
                        f"{file.name}, line {records.line_numbers[doubtful][0]}: a quote here would join "
                        f"lines that each look like a whole row. {QUOTING_ADVICE}"
                    )
            yield records
        if splitter.unfinished and len(splitter.unfinished.data) > limit:
            raise CorpusError(
                f"{file.name}, line {splitter.unfinished.first}: a quote opens here and is not closed "
                f"within {limit:,} bytes. Pass CorpusFile(..., quoting=False) if quotes are part of the "
                "text, or raise max_record_bytes= if the record is that long."
            )
    if splitter.unfinished:
        raise CorpusError(
            f"{file.name}, line {splitter.unfinished.first}: a quote opens here and is never closed. The "
            "file may be cut short. If quotes are part of the text, pass CorpusFile(..., quoting=False)."
        )


def _check(records: Records, file: StoredFile, layout: Layout) -> None:
    malformed, large = records.malformed, records.sizes > file.options.max_record_bytes
    faulty = malformed | large | ((records.widths != layout.width) & ~records.blank)
    if not faulty.any():
        return
    record = int(faulty.argmax())
    where = f"{file.name}, line {records.line_numbers[record]}"
    if malformed[record]:
        raise CorpusError(
            f"{where}: a quoted field goes on after its closing quote. In CSV, a quote inside a field is "
            "written twice. If quotes are part of the text, pass CorpusFile(..., quoting=False)."
        )
    if large[record]:
        raise too_large(where, file.options.max_record_bytes)
    raise CorpusError(
        f"{where}: expected {layout.width} fields separated by {layout.dialect.delimiter!r}, but found "
        f"{records.widths[record]}: {listing(records.cells(record, at_most=8))}. Mend the line, or say how "
        f"the file is written with CorpusFile(..., delimiter=, quoting=).{'' if layout.header else format_advice(file)}"
    )


def _data_rows(records: Records, layout: Layout, name: str, *, keep_blank: bool) -> Indices:
    rows = np.flatnonzero(~records.blank)
    signs = layout.header_signs
    headers = later_headers(records, rows, layout.header, signs, name) if signs else rows[:0]
    rows = np.arange(len(records)) if keep_blank else rows
    return np.setdiff1d(rows, headers) if len(headers) else rows


def _column(records: Records, index: int, rows: Indices, width: int) -> pa.Array:
    """A blank row may have any number of fields. Where that is not the table's, they are all empty."""
    whole = records.widths[rows] == width
    cells = records.column(index, rows[whole])
    return cells if whole.all() else cells.take(pa.array(np.cumsum(whole) - 1, mask=~whole)).fill_null("")
