"""Reading JSON Lines, and JSON that is one array of records."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from .block import BLOCK_BYTES, Block, Places
from .files import StoredFile
from .objects import ObjectReader
from .spec import CorpusError, WantedColumns, too_large
from .text import Lines, peek, split_lines
from .values import Values, typed_blocks

_MAX_BRACKETS_FOR_ARROW = 500  # Arrow parses any depth; Python's parser refuses what is absurd
_SPACE = re.compile(r"[ \t\r\n]*")
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*(?=[^ \t\r\n])")
_DOCUMENT = re.compile(rb"\[\s*[\[{\]]|[\[{]\s*$")  # an array of records, or indented JSON


class _Number(str):
    """A number with a fraction or an exponent, as it was written."""


_DECODER = json.JSONDecoder(parse_float=_Number)


def read_json(
    text: Iterator[bytes], file: StoredFile, wanted: WantedColumns, *, lines_expected: bool
) -> Iterator[Block]:
    """The records of a JSON file. Its extension does not say which kind it is, so its start does."""
    head, text = peek(text)
    first, _, others = (head or b"").strip().partition(b"\n")
    one_a_line = first.rstrip().endswith((b"}", b"]")) and others and not others.lstrip().startswith((b",", b"]"))
    if one_a_line or (lines_expected and not _DOCUMENT.match(first)):
        return _read_lines(text, file, wanted)
    return _read_document(text, file, wanted)


def _read_lines(text: Iterator[bytes], file: StoredFile, wanted: WantedColumns) -> Iterator[Block]:
    reader, schema = None, None
    for lines in split_lines(text, file):
        if reader is None:
            for number, first in _parse_lines(lines, file.name):
                reader = ObjectReader(first, wanted, f"{file.name}, line {number}")
                schema = _arrow_schema(first, reader)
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
                yield number, _DECODER.decode(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise _invalid(f"{name}, line {number}", error) from None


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
    reader, rows, numbers = None, [], []
    cursor, flushed_at = _DocumentReader(text, file), 0
    for number, row in cursor.records():
        reader = reader or ObjectReader(row, wanted, f"{file.name}, line {number}")
        rows.append(row)
        numbers.append(number)
        if cursor.consumed - flushed_at >= BLOCK_BYTES:
            yield from reader.blocks(rows, Places(file.name, "line", numbers))
            rows, numbers, flushed_at = [], [], cursor.consumed
    if reader and rows:
        yield from reader.blocks(rows, Places(file.name, "line", numbers))


class _DocumentReader:
    """Walks through a JSON array, or through records that follow each other, holding little of the text."""

    def __init__(self, text: Iterator[bytes], file: StoredFile) -> None:
        self._chunks, self._file = text, file
        self._text, self._at, self._line = "", 0, 1
        self.consumed = 0

    def records(self) -> Iterator[tuple[int, Any]]:
        """Each record, with the line on which it begins."""
        if not self._take("["):
            while self._next_character():
                yield self._line, self._value()
            return
        closed = self._take("]")
        while not closed:
            self._next_character()
            yield from self._whole_items()
            yield self._line, self._value()
            closed = self._take("]")
            if not closed and not self._take(","):
                raise _invalid(self._where(), "expecting ',' or ']'; the file may be cut short")
        if self._next_character():
            raise _invalid(self._where(), "there is more after the array; for a list a line, pass format='jsonl'")

    def _whole_items(self) -> Iterator[tuple[int, Any]]:
        """Run through the items that are held whole, up to one that needs more text or a closer look."""
        text, limit = self._text, self._file.options.max_record_bytes
        while True:
            try:
                value, end = _DECODER.raw_decode(text, self._at)
            except (ValueError, RecursionError):
                return
            comma = _COMMA.match(text, end)
            if not comma or end - self._at > limit:
                return
            yield self._line, value
            self._advance(comma.end())

    def _value(self) -> Any:
        limit = self._file.options.max_record_bytes
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A record that was cut off fails in its last string or within its last few characters.
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._at > limit:
                    raise too_large(self._where(), limit) from None
                if not (cut_off and self._read_more()):
                    self._advance(error.pos)
                    raise _invalid(self._where(), error) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(self._where(), error) from None
            else:
                if end - self._at > limit:
                    raise too_large(self._where(), limit)
                self._advance(end)
                return value

    def _take(self, character: str) -> bool:
        found = self._next_character() == character
        self._at += found
        return found

    def _next_character(self) -> str:
        """Skip white space and say what follows it: nothing at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self.consumed += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        if chunk := next(self._chunks, b""):
            self._text, self._at = self._text[self._at :] + chunk.decode(), 0
        return bool(chunk)

    def _where(self) -> str:
        return f"{self._file.name}, line {self._line}"


def _invalid(where: str, reason: object) -> CorpusError:
    if isinstance(reason, RecursionError):
        return CorpusError(f"{where}: the JSON is nested too deeply.")
    if isinstance(reason, json.JSONDecodeError):
        reason = f"{reason.msg.removesuffix(' at')} at {reason.doc[reason.pos : reason.pos + 20]!r}"
    return CorpusError(
        f"{where}: this is not valid JSON ({reason}). Mend it, or name another format with CorpusFile(..., format=)."
    )
