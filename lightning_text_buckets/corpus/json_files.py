"""Reading JSON Lines, and JSON that is one array of records."""

import re
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from .block import BLOCK_BYTES, Block, Places
from .columns import listing, named_columns
from .files import StoredFile
from .headers import FirstRow
from .json_document import DECODER, RECORDS_ADVICE, DocumentReader, invalid_json
from .objects import ObjectReader
from .spec import CorpusError, WantedColumns, warn
from .text import Lines, peek, split_lines, without_final_empty_lines
from .values import Values, typed_blocks

_MAX_BRACKETS_FOR_ARROW = 500  # Arrow parses any depth; Python's parser refuses what is absurd
_DOCUMENT = re.compile(rb"\[\s*[\[{\]]|[\[{]\s*$")  # an array of records, or indented JSON
_BLANK_LINE = re.compile(rb"^[ \t\r]*\n", re.MULTILINE)
_COLUMNS_ADVICE = "If each key holds a column, pass pandas.read_json(path, dtype=False) as the split."


def read_json(
    text: Iterator[bytes], file: StoredFile, wanted: WantedColumns, *, lines_expected: bool, keep_blank: bool
) -> Iterator[Block]:
    """The records of a JSON file. Its extension does not say which kind it is, so its start does."""
    head, text = peek(text)
    first, _, others = (head or b"").strip().partition(b"\n")
    one_a_line = first.rstrip().endswith((b"}", b"]")) and others and not others.lstrip().startswith((b",", b"]"))
    if not file.options.records and (one_a_line or (lines_expected and not _DOCUMENT.match(first))):
        return _read_lines(_warn_of_blank_lines(text, file) if keep_blank else text, file, wanted)
    return _read_document(text, file, wanted)


def _warn_of_blank_lines(text: Iterator[bytes], file: StoredFile) -> Iterator[bytes]:
    """A blank line is no record, so the predictions after it will not stand beside their lines."""
    warned = False
    for lines in split_lines(without_final_empty_lines(text), file):
        if not warned and (blank := _BLANK_LINE.search(lines.data)):
            line, warned = lines.first + lines.data.count(b"\n", 0, blank.start()), True
            warn(
                f"{file.name}, line {line}: a blank line is no JSON record, so it gets no prediction. "
                "Delete such lines if predictions are to be matched to the file by line."
            )
        yield lines.data


def _read_lines(text: Iterator[bytes], file: StoredFile, wanted: WantedColumns) -> Iterator[Block]:
    reader, schema, runs = None, None, split_lines(text, file)
    while lines := next(runs, None):
        if reader is None:
            for number, first in _parse_lines(lines, file.name):
                reader = _reader_for(first, wanted, file, number)
                schema = _arrow_schema(first, reader)
                if b"\n" not in lines.data.strip():
                    more, runs = peek(runs)
                    if not more:
                        _check_lone_object(first, reader, file, wanted, lines_expected=True)
                break
        if reader is None:
            continue
        if schema and (table := _parse_with_arrow(lines, schema)):
            columns: dict[str, list[Values]] = {
                field: [table[key].combine_chunks() for (key,) in paths] for field, paths in reader.paths.items()
            }
            places = Places(file.name, "line", range(lines.first, lines.first + len(lines)))
            yield from typed_blocks(columns, wanted, places)
        elif parsed := list(_parse_lines(lines, file.name)):
            numbers, rows = zip(*parsed, strict=True)
            yield from reader.blocks(list(rows), Places(file.name, "line", numbers))


def _parse_lines(lines: Lines, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines.data.decode().split("\n"), lines.first):
        if line and not line.isspace():
            try:
                yield number, DECODER.decode(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise invalid_json(f"{name}, line {number}", error) from None


def _arrow_schema(first: Any, reader: ObjectReader) -> pa.Schema | None:
    """The types of the wanted keys, if Arrow reads them as Python would. It would respell a float."""
    scalars = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}
    types = {}
    for key, *deeper in (path for paths in reader.paths.values() for path in paths):
        if deeper or not isinstance(first, dict):
            return None
        value = first[key]
        is_list = isinstance(value, list) and len(value) > 0
        if not (scalar := scalars.get(type(value[0] if is_list else value))):
            return None
        types[key] = pa.list_(scalar) if is_list else scalar
    return pa.schema(types)


def _parse_with_arrow(lines: Lines, schema: pa.Schema) -> pa.Table | None:
    """Several times faster than Python, for lines with nothing unusual in them. Otherwise None."""
    raw, starts = lines.raw, lines.starts
    brackets = np.flatnonzero((raw == ord("[")) | (raw == ord("{")))
    most_brackets = np.diff(np.searchsorted(brackets, lines.ends), prepend=0).max()
    if (raw[starts] != ord("{")).any() or most_brackets > _MAX_BRACKETS_FOR_ARROW:
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(lines.data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines.data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    # To Arrow, a missing key is a null.
    return table if len(table) == len(lines) and not any(column.null_count for column in table.columns) else None


def _read_document(text: Iterator[bytes], file: StoredFile, wanted: WantedColumns) -> Iterator[Block]:
    cursor, flushed_at = DocumentReader(text, file), 0
    reader, rows, numbers = None, [], []
    for number, row in cursor.records():
        consumed = cursor.consumed
        if reader is None:
            reader = _reader_for(row, wanted, file, number)
            if cursor.is_at_end():
                _check_lone_object(row, reader, file, wanted, lines_expected=False)
        rows.append(row)
        numbers.append(number)
        if consumed - flushed_at >= BLOCK_BYTES:
            yield from reader.blocks(rows, Places(file.name, "line", numbers))
            rows, numbers, flushed_at = [], [], consumed
    if reader and rows:
        yield from reader.blocks(rows, Places(file.name, "line", numbers))


def _reader_for(first: Any, wanted: WantedColumns, file: StoredFile, line: int) -> ObjectReader:
    where = f"{file.name}, line {line}"
    try:
        reader = ObjectReader(first, wanted, where)
    except CorpusError as error:
        if isinstance(first, dict) and any(isinstance(value, list | dict) for value in first.values()):
            raise CorpusError(f"{error} {RECORDS_ADVICE} {_COLUMNS_ADVICE}") from None
        raise
    if file.options.header is None and isinstance(first, list) and all(isinstance(cell, str) for cell in first):
        positions = {field: [index for (index,) in paths] for field, paths in reader.paths.items()}
        if FirstRow([first], ",", positions).is_header(wanted, by_default=False):
            warn(
                f"{where}: {listing(first)} looks like a header, but JSON has none, so it is read as a row. Delete it "
                "or, if it is data, pass CorpusFile(..., header=False)."
            )
    return reader


def _check_lone_object(
    record: Any, reader: ObjectReader, file: StoredFile, wanted: WantedColumns, *, lines_expected: bool
) -> None:
    """A file that is one object may be one row, but is more often a whole table, or a wrapper around its rows."""
    if not isinstance(record, dict) or file.options.format == "jsonl":
        return
    paths = [path for field, group in reader.paths.items() if wanted[field].kind != "value" for path in group]
    values = [reduce(getitem, path, record) for path in paths]
    lengths = {len(value) if isinstance(value, list) else 0 for value in values}
    holds_rows = any(isinstance(value, list) and value and isinstance(value[0], list | dict) for value in values)
    holds_columns = min(lengths, default=0) > 0 and max(lengths) > 1
    # pandas writes an object for each column, or for each row, and positions would count through those.
    by_position = not named_columns(wanted, required_only=True) and len(record) > 1
    holds_objects = by_position and all(isinstance(value, dict) for value in record.values())
    doubt = (
        f"{file.name} is one object, with the keys {listing(list(record))}, and not a list of rows. {RECORDS_ADVICE} "
        f"{_COLUMNS_ADVICE} If it is a single row, pass CorpusFile(..., format='jsonl')."
    )
    if holds_rows or holds_objects or (holds_columns and len(lengths) == 1 and not lines_expected):
        raise CorpusError(doubt)
    if holds_columns:
        warn(f"{doubt} For now it is read as a single row.")
