"""Reading CSV and TSV."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from lightning_text_buckets.corpus.block import Block, Places
from lightning_text_buckets.corpus.columns import listing
from lightning_text_buckets.corpus.formats.decoding import read_utf8
from lightning_text_buckets.corpus.formats.headers import repeated_headers
from lightning_text_buckets.corpus.formats.layout import Layout, find_layout, format_advice
from lightning_text_buckets.corpus.formats.quoting import check_joins, settle_quoting
from lightning_text_buckets.corpus.formats.records import Records
from lightning_text_buckets.corpus.formats.text import (
    Lines,
    ends_lines_with_cr,
    peek,
    split_lines,
    without_final_empty_lines,
)
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, Request, too_large
from lightning_text_buckets.corpus.values import trim_labels


def read_delimited(text: Iterator[bytes], file: StoredFile, request: Request, usual: str = "") -> Iterator[Block]:
    """The rows of a delimited file. `usual` is the delimiter of its format, if it has one."""
    runs = _table_lines(without_final_empty_lines(text) if request.keep_blank else text, file)
    for head in runs:
        if layout := find_layout(head, file, usual, request):
            break
    else:
        return
    for records in _records(chain([head], runs), file, layout, request):
        columns = {at: records.column(at) for at in layout.used}
        places = Places(file.name, "line", records.line_numbers)
        fields = {
            field: [trim_labels(columns[at], request.wanted[field].kind) for at in positions]
            for field, positions in layout.positions.items()
        }
        kept = ~records.blank | request.keep_blank
        kept[repeated_headers(records.cells, columns, places, layout.header, layout.positions, request)] = False
        if kept.any():
            block = Block(fields, places, possible_header_line=layout.possible_header_line)
            yield block if kept.all() else block[np.flatnonzero(kept)]


def _table_lines(text: Iterator[bytes], file: StoredFile) -> Iterator[Lines]:
    head, text = peek(text)
    if head and ends_lines_with_cr(head):  # spreadsheets still offer "CSV (Macintosh)"
        text = (chunk.replace(b"\r", b"\n") for chunk in text)
    return split_lines(text, file)


def _body(runs: Iterator[Lines], layout: Layout) -> Iterator[Lines]:
    for lines in runs:
        above = max(0, layout.skipped_lines + 1 - lines.first)
        if above < len(lines):
            yield lines.skip(above)


def _records(runs: Iterator[Lines], file: StoredFile, layout: Layout, request: Request) -> Iterator[Records]:
    """For each run of lines, the records that end in it. A stream's saved place relies on that grouping."""
    options, body = file.options, _body(runs, layout)
    quote, limit = options.quote or '"', options.max_record_bytes
    trusted = options.quoting is not None or options.quote is not None
    if layout.dialect.delimiter == "\t" and not trusted:
        settled = settle_quoting(
            body, lambda: _body(_table_lines(read_utf8(file, request), file), layout), file, layout
        )
        trusted = True
    else:
        settled = ((lines, options.quoting is not False) for lines in body)

    unfinished = None
    for lines, quoting in settled:
        if unfinished and quote.encode() not in lines.data:
            unfinished += lines
        else:
            dialect = replace(layout.dialect, quote=quote if quoting else None)
            records = Records(unfinished + lines if unfinished else lines, dialect, width=layout.width)
            _check(records, file, layout)
            trusted = trusted or check_joins(records, dialect, layout.width, file.name)
            yield records
            unfinished = records.rest
        if len(unfinished.data) > limit:
            break
    if unfinished:
        fault = "is never closed. The file may be cut short"
        if len(unfinished.data) > limit:
            fault = f"is not closed within {limit:,} bytes. Raise max_record_bytes= if the record is that long"
        raise CorpusError(
            f"{file.name}, line {unfinished.first}: a quote opens here and {fault}. If quotes are part of the text, "
            "pass CorpusFile(..., quoting=False)."
        )


def _check(records: Records, file: StoredFile, layout: Layout) -> None:
    lines, limit = records.lines, file.options.max_record_bytes
    large = lines.ends[records.last_lines] - lines.starts[records.first_lines] > limit
    faulty = records.malformed | large | ((records.widths != layout.width) & ~records.blank)
    if not faulty.any():
        return
    at = int(faulty.argmax())
    where, cells = f"{file.name}, line {records.line_numbers[at]}", records.cells(at)
    if records.malformed[at]:
        raise CorpusError(
            f"{where}: a quoted field goes on after its closing quote. In CSV, a quote inside a field is "
            "written twice. If quotes are part of the text, pass CorpusFile(..., quoting=False)."
        )
    if large[at]:
        raise too_large(where, limit)
    raise CorpusError(
        f"{where}: expected {layout.width} fields separated by {layout.dialect.delimiter!r}, but found {len(cells)}: "
        f"{listing(cells[:8])}. Mend the line, or say how the file is written with CorpusFile(..., delimiter=, "
        f"quoting=).{format_advice(file, cells, has_header=bool(layout.header))}"
    )
