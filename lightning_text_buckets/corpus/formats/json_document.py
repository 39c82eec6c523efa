"""Walking through a JSON document a record at a time.

`json.load` would hold the whole file, and would give neither the lines of the records nor the places where a
stream's blocks end. So the brackets around the records are followed here, and `json` parses all that is inside them.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_text_buckets.corpus.columns import listing
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, too_large
from lightning_text_buckets.corpus.values import TOO_DEEP, WrittenNumber

RECORDS_ADVICE = "If a key holds the rows, name it with CorpusFile(..., records=)."
DECODER = json.JSONDecoder(parse_float=WrittenNumber)

Record = tuple[int, int, Any]  # its first line, how many characters had been read, and its value

_SPACE = re.compile(r"[ \t\r\n]*")
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*(?=[^ \t\r\n])")
_MAX_KEYS_WALKED = 8
_HELD_CHARACTERS = 1 << 14


class DocumentReader:
    """Reads a JSON array, or records that follow each other, and holds little of the text."""

    def __init__(self, text: Iterator[bytes], file: StoredFile) -> None:
        self._chunks, self._file, self._limit = text, file, file.options.max_record_bytes
        self._text, self._at, self._line, self._consumed = "", 0, 1, 0

    def records(self, key: str | None) -> Iterator[Record]:
        if key:
            while self.next_character():
                yield from self._records_under(key)
        elif self.next_character() == "[":
            yield from self._list()
            if self.next_character():
                raise self._invalid("there is more after the array; for a list a line, pass format='jsonl'")
        else:
            while self.next_character():
                yield self._record()

    def next_character(self) -> str:
        """Skip white space and say what follows it: nothing at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _records_under(self, path: str) -> Iterator[Record]:
        """The records at the end of a dotted path, each with the other keys of the objects on the way."""
        if self.next_character() == "[":
            for _ in self._items("]"):
                yield from self._records_under(path)
            return
        where, start, found = self._where(), self._consumed, False
        if self.next_character() != "{":
            raise CorpusError(
                f"{where}: records= names a key of an object, but {self._record()[2]!r:.40} is no object."
            )
        others: dict[str, Any] = {}
        held: list[Record] = []  # they wait for the keys that follow them
        for key in self._keys():
            goes_on = path.startswith(f"{key}.") and self.next_character() in "[{"
            if not (goes_on or (key == path and self.next_character() == "[")):
                others[key] = self._value_beside()
                continue
            if found:
                raise CorpusError(f"{self._where()}: the key {key!r} of records= appears twice. Rename one.")
            found = True
            for record in self._records_under(path[len(key) + 1 :]) if goes_on else self._list():
                held.append(record)
                if self._consumed - start > self._limit and record[1] - held[0][1] > _HELD_CHARACTERS:
                    yield from _with_keys(held, others)
                    held = []
        if not found:
            raise CorpusError(
                f"{where}: there is no list under {path!r} for records=. The keys that hold a list are "
                f"{listing(list(_lists_in(others, _MAX_KEYS_WALKED)))}."
            )
        yield from _with_keys(held, others)

    def _value_beside(self, depth: int = _MAX_KEYS_WALKED) -> Any:
        """A value beside the records. Of a list too large for a row, such as another split, nothing is kept."""
        start, opening = self._consumed, self.next_character()
        if opening == "{" and depth:
            return {key: self._value_beside(depth - 1) for key in self._keys()}
        if opening != "[":
            return self._record()[2]
        items = [value for _, end, value in self._list() if end - start <= self._limit]
        return items if self._consumed - start <= self._limit else _Skipped()

    def _list(self) -> Iterator[Record]:
        """The items of a list. Blocks end by the counts given here, and a stream's saved place relies on them."""
        for _ in self._items("]"):
            with suppress(ValueError, RecursionError):  # at an item that needs more text, or a closer look
                while True:
                    value, end = DECODER.raw_decode(self._text, self._at)
                    if not (comma := _COMMA.match(self._text, end)) or end - self._at > self._limit:
                        break
                    yield self._line, self._consumed, value
                    self._advance(comma.end())
            yield self._record()

    def _keys(self) -> Iterator[str]:
        """Stop before each value of an object. The caller reads it."""
        for _ in self._items("}"):
            key = self._record()[2] if self.next_character() == '"' else None
            if key is None or not self._take(":"):
                raise self._invalid("expecting a key and ':'; the file may be cut short")
            yield key

    def _items(self, closing: str) -> Iterator[None]:
        """Stop before each item between a bracket and its `closing` one. The caller reads it."""
        self._at += 1
        if self._take(closing):
            return
        while True:
            yield
            if self._take(closing):
                return
            if not (self._take(",") and self.next_character()):
                raise self._invalid(f"expecting ',' or {closing!r}; the file may be cut short")

    def _record(self) -> Record:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A record that was cut off fails in its last string or within its last few characters.
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._at > self._limit:
                    break
                if not (cut_off and self._read_more()):
                    self._advance(error.pos)
                    raise self._invalid(error) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(error) from None
            else:
                if end - self._at > self._limit:
                    break
                if end + 2 >= len(self._text) and type(value) in (int, WrittenNumber) and self._read_more():
                    continue  # the number may go on
                line = self._line
                self._advance(end)
                return line, self._consumed, value
        raise too_large(self._where(), self._limit, f" {RECORDS_ADVICE}")

    def _take(self, character: str) -> bool:
        found = self.next_character() == character
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._consumed += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        if chunk := next(self._chunks, b""):
            self._text, self._at = self._text[self._at :] + chunk.decode(), 0
        return bool(chunk)

    def _where(self) -> str:
        return f"{self._file.name}, line {self._line}"

    def _invalid(self, reason: object) -> CorpusError:
        return invalid_json(self._where(), reason)


class _Skipped:
    def __repr__(self) -> str:
        return "a list past max_record_bytes"


def _with_keys(records: list[Record], parent: dict[str, Any]) -> list[Record]:
    """A record's own keys keep their values and their positions."""
    if not parent:
        return records
    return [(line, at, {**row, **parent, **row} if type(row) is dict else row) for line, at, row in records]


def _lists_in(record: dict[str, Any], depth: int) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, list | _Skipped):
            yield key
        elif isinstance(value, dict) and depth:
            yield from (f"{key}.{inner}" for inner in _lists_in(value, depth - 1))


def invalid_json(where: str, reason: object) -> CorpusError:
    if isinstance(reason, RecursionError):
        return CorpusError(f"{where}: {TOO_DEEP}.")
    if isinstance(reason, json.JSONDecodeError):
        reason = f"{reason.msg.removesuffix(' at')} at {reason.doc[reason.pos : reason.pos + 20]!r}"
    return CorpusError(
        f"{where}: this is not valid JSON ({reason}). Mend it, or name another format with CorpusFile(..., format=)."
    )
