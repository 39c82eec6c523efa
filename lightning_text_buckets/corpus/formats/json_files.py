"""Reading JSON Lines, and JSON that is one array of records."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from lightning_text_buckets.corpus.block import BLOCK_BYTES, Block, Places
from lightning_text_buckets.corpus.columns import dotted, fold, key_paths, listing, named_columns
from lightning_text_buckets.corpus.formats.headers import SAMPLE_ROWS, may_be_header
from lightning_text_buckets.corpus.formats.json_document import DECODER, RECORDS_ADVICE, DocumentReader, invalid_json
from lightning_text_buckets.corpus.formats.objects import ObjectReader, values_at
from lightning_text_buckets.corpus.formats.text import Lines, peek, split_lines
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, Request
from lightning_text_buckets.corpus.values import Values, typed_blocks

_MAX_BRACKETS_FOR_ARROW = 500  # Arrow parses any depth; Python's parser refuses what is absurd
_DOCUMENT = re.compile(rb"\[\s*[\[{\]]|[\[{]\s*$")  # an array of records, or indented JSON
_COLUMNS_ADVICE = "If each key holds a column, pass pandas.read_json(path, dtype=False) as the split."


def read_json(text: Iterator[bytes], file: StoredFile, request: Request, *, lines_expected: bool) -> Iterator[Block]:
    """The records of a JSON file. Its extension does not say which kind it is, so its start does."""
    head, text = peek(text)
    if has_record_a_line(head or b"", file, request, lines_expected=lines_expected):
        return read_json_lines(text, file, request)
    return _read_document(text, _Records(file, request), file.options.records or _usual_nesting(head or b"", request))


def has_record_a_line(head: bytes, file: StoredFile, request: Request, *, lines_expected: bool) -> bool:
    """Whether a JSON file that begins with `head` is read as JSON Lines."""
    first, _, others = head.strip().partition(b"\n")
    one_a_line = first.rstrip().endswith((b"}", b"]")) and others and not others.lstrip().startswith((b",", b"]"))
    is_lines = bool(one_a_line) or (lines_expected and not _DOCUMENT.match(first))
    return is_lines and not (file.options.records or _usual_nesting(head, request))


def _usual_nesting(head: bytes, request: Request) -> str | None:
    """The keys of `Wanted.within` that a file has, unless its first object is a record already."""
    if not (nested := {field: want for field, want in request.wanted.items() if want.within}):
        return None
    text = head.decode()
    with suppress(ValueError, RecursionError):  # it goes on past the head
        first = DECODER.raw_decode(text, text.index("{"))[0]
        if named_columns(nested) & {fold(dotted(path)) for path in key_paths(first)}:
            return None
    keys = dict.fromkeys(key for want in nested.values() for key in want.within)
    return ".".join(key for key in keys if re.search(rf'"{re.escape(key)}"\s*:\s*\[\s*\{{', text)) or None


class _Records:
    """Makes blocks of the parsed records of one file, and checks that the first ones are what they seem."""

    def __init__(self, file: StoredFile, request: Request) -> None:
        self.file, self.request = file, request
        self._possible_header_line: int | None = None

    def start(self, rows: Sequence[Any], numbers: Sequence[int], *, is_lone: bool) -> ObjectReader:
        """Look at the top rows. `is_lone` says that the file is nothing but the first."""
        places = Places(self.file.name, "line", numbers)
        reader = self._reader_for(rows[0], places(0))
        if is_lone and isinstance(rows[0], dict) and self.file.options.format != "jsonl":
            self._check_lone_object(rows[0], reader, places)
        if isinstance(rows[0], list) and self.request.header is not False:
            self._check_first_row(rows, reader, places)
        return reader

    def blocks(self, reader: ObjectReader, rows: Sequence[Any], numbers: Sequence[int]) -> Iterator[Block]:
        for block in reader.blocks(list(rows), Places(self.file.name, "line", numbers)):
            yield replace(block, possible_header_line=self._possible_header_line)

    def _reader_for(self, first: Any, where: str) -> ObjectReader:
        try:
            return ObjectReader(first, self.request, where, self.file.options.errors)
        except CorpusError as error:
            if isinstance(first, dict) and any(isinstance(value, list | dict) for value in first.values()):
                raise CorpusError(f"{error} {RECORDS_ADVICE} {_COLUMNS_ADVICE}") from None
            raise

    def _check_first_row(self, rows: Sequence[Any], reader: ObjectReader, places: Places) -> None:
        if not all(isinstance(cell, str) for cell in rows[0]):
            return
        if places.numbers[0] not in places.numbers[1:2]:  # the rows of an array may share a line
            self._possible_header_line = places.numbers[0]
        top = [[str(cell) for cell in row] for row in rows[:SAMPLE_ROWS] if isinstance(row, list)]
        positions = {field: [index for (index,) in paths] for field, paths in reader.paths.items()}
        if may_be_header(top, positions, self.request.wanted):
            self.request.doubt(
                f"{places(0)}: {listing(rows[0])} looks like a header, but JSON has none. Delete it or, if it is "
                "data, pass header=False."
            )

    def _check_lone_object(self, record: dict[str, Any], reader: ObjectReader, places: Places) -> None:
        """A file that is one object may be one row, but is more often a whole table, or a wrapper around its rows."""
        kinds = {field: want.kind for field, want in self.request.wanted.items()}
        paths = [path for field, group in reader.paths.items() if kinds[field] != "value" for path in group]
        values = [values_at([record], path, places, sparse=True)[0] for path in paths]
        lists = [value for value in values if isinstance(value, list) and value]
        holds_rows = any(isinstance(value[0], list | dict) for value in lists)
        # Lists of one length are columns, unless they are a row's words or its token ids.
        holds_columns = len(lists) == len(values) and len(set(map(len, lists))) == 1 and len(lists[0]) > 1
        holds_columns = holds_columns and isinstance(lists[0][0], str) and "words" not in kinds.values()
        # pandas writes an object for each column, or for each row, and positions would count through those.
        by_position = not named_columns(self.request.wanted, required_only=True) and len(record) > 1
        if holds_rows or holds_columns or (by_position and all(isinstance(each, dict) for each in record.values())):
            self.request.doubt(
                f"{self.file.name} is one object, with the keys {listing(list(record))}, and not a list of rows. "
                f"{RECORDS_ADVICE} {_COLUMNS_ADVICE} If it is a single row, pass CorpusFile(..., format='jsonl')."
            )


def _read_document(text: Iterator[bytes], records: _Records, key: str | None) -> Iterator[Block]:
    document, flushed_at = DocumentReader(text, records.file), 0
    is_lone = document.next_character() == "{" and not key
    reader, rows, numbers = None, [], []
    for line, end, row in document.records(key):
        rows.append(row)
        numbers.append(line)
        is_lone = is_lone and not document.next_character()
        if end - flushed_at >= BLOCK_BYTES:
            reader = reader or records.start(rows, numbers, is_lone=is_lone)
            yield from records.blocks(reader, rows, numbers)
            rows, numbers, flushed_at = [], [], end
    if rows:
        yield from records.blocks(reader or records.start(rows, numbers, is_lone=is_lone), rows, numbers)


def read_json_lines(text: Iterator[bytes], file: StoredFile, request: Request) -> Iterator[Block]:
    """The records of a file that has one on each line."""
    records = _Records(file, request)
    name, reader, schema, runs = file.name, None, None, split_lines(text, file)
    while lines := next(runs, None):
        if reader is None:
            if not (top := list(islice(_parse_lines(lines, name), SAMPLE_ROWS))):
                continue
            numbers, rows = zip(*top, strict=True)
            more, runs = peek(runs) if len(rows) == 1 else (lines, runs)
            reader = records.start(rows, numbers, is_lone=not more)
            schema = _arrow_schema(rows[0], reader)
            if len(lines) <= SAMPLE_ROWS:  # all are parsed already
                yield from records.blocks(reader, rows, numbers)
                continue
        if schema and (table := _parse_with_arrow(lines, schema, reader)):
            columns: dict[str, list[Values]] = {
                field: [table[key].combine_chunks() for (key,) in paths] for field, paths in reader.paths.items()
            }
            places = Places(name, "line", range(lines.first, lines.first + len(lines)))
            yield from typed_blocks(columns, records.request.wanted, places)
        elif parsed := list(_parse_lines(lines, name)):
            numbers, rows = zip(*parsed, strict=True)
            yield from records.blocks(reader, rows, numbers)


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
        value: Any = first.get(key)
        is_list = isinstance(value, list) and len(value) > 0
        if not (scalar := scalars.get(type(value[0] if is_list else value))):
            return None
        types[key] = pa.list_(scalar) if is_list else scalar
    return pa.schema(types)


def _parse_with_arrow(lines: Lines, schema: pa.Schema, reader: ObjectReader) -> pa.Table | None:
    """Several times faster than Python, for lines with nothing unusual in them. Otherwise None."""
    endings = [re.split("[._]", name)[-1].encode() for name in reader.absent]
    if any(not ending.isascii() or ending + b'"' in lines.data.lower() for ending in endings):
        return None  # Arrow would pass over a key that the first record lacks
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
