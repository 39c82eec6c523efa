"""Walking through a JSON document of any size, a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .columns import listing
from .files import StoredFile
from .spec import CorpusError, too_large
from .values import WrittenNumber

RECORDS_ADVICE = "If a key holds the rows, name it with CorpusFile(..., records=)."

_SPACE = re.compile(r"[ \t\r\n]*")
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*(?=[^ \t\r\n])")
_MAX_KEY_DEPTH = 32
_MAX_LISTS_NAMED = 30


DECODER = json.JSONDecoder(parse_float=WrittenNumber)


class DocumentReader:
    """Walks through a JSON array, or through records that follow each other, holding little of the text."""

    def __init__(self, text: Iterator[bytes], file: StoredFile) -> None:
        self._chunks, self._file = text, file
        self._text, self._at, self._line = "", 0, 1
        self.consumed = 0

    def records(self) -> Iterator[tuple[int, Any]]:
        """Each record, with the line on which it begins."""
        if key := self._file.options.records:
            while self._next_character():
                yield from self._records_under(key)
        elif self._next_character() == "[":
            yield from self._items()
            if self._next_character():
                raise invalid_json(
                    self._where(), "there is more after the array; for a list a line, pass format='jsonl'"
                )
        else:
            while self._next_character():
                yield self._line, self._value(f" {RECORDS_ADVICE}")

    def is_at_end(self) -> bool:
        """Whether nothing follows the last record, not even the bracket of an array around it."""
        return not self._next_character()

    def _records_under(self, key: str) -> Iterator[tuple[int, Any]]:
        """The items of the array that one object holds under a key. The rest of the object is only checked."""
        where, found, others = self._where(), False, list[str]()
        if self._next_character() != "{":
            if self._next_character() != "[":
                self._value()  # raises if this is not JSON at all
            raise CorpusError(f"{where}: records= names a key of an object, but this is no object. Leave it out.")
        for path in self._arrays(()):
            if ".".join(path) != key:
                others = [*others, ".".join(path)][:_MAX_LISTS_NAMED]
                for _ in self._items():
                    pass
            elif found:
                raise CorpusError(f"{self._where()}: the key {key!r} of records= appears twice. Rename one.")
            else:
                found = True
                yield from self._items()
        if not found:
            raise CorpusError(
                f"{where}: there is no list under records={key!r}. The keys that hold a list are {listing(others)}."
            )

    def _arrays(self, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        """Walk through a value, and stop before each array with the keys that lead to it. The caller reads it."""
        if self._next_character() == "[":
            yield path
        elif len(path) < _MAX_KEY_DEPTH and self._take("{"):
            closed = self._take("}")
            while not closed:
                key = self._value() if self._next_character() == '"' else None
                if key is None or not self._take(":"):
                    raise invalid_json(self._where(), "expecting a key and ':'; the file may be cut short")
                yield from self._arrays((*path, key))
                closed = self._closes("}")
        else:
            self._value()

    def _items(self) -> Iterator[tuple[int, Any]]:
        self._take("[")
        closed = self._take("]")
        while not closed:
            self._next_character()
            yield from self._whole_items()
            yield self._line, self._value()
            closed = self._closes("]")

    def _closes(self, bracket: str) -> bool:
        """Pass what follows an item, and say whether it was the closing bracket."""
        closed = self._take(bracket)
        if not closed and not self._take(","):
            raise invalid_json(self._where(), f"expecting ',' or {bracket!r}; the file may be cut short")
        return closed

    def _whole_items(self) -> Iterator[tuple[int, Any]]:
        """Run through the items that are held whole, up to one that needs more text or a closer look."""
        text, limit = self._text, self._file.options.max_record_bytes
        while True:
            try:
                value, end = DECODER.raw_decode(text, self._at)
            except (ValueError, RecursionError):
                return
            comma = _COMMA.match(text, end)
            if not comma or end - self._at > limit:
                return
            yield self._line, value
            self._advance(comma.end())

    def _value(self, advice_if_large: str = "") -> Any:
        limit = self._file.options.max_record_bytes
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A record that was cut off fails in its last string or within its last few characters.
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._at > limit:
                    raise too_large(self._where(), limit, advice_if_large) from None
                if not (cut_off and self._read_more()):
                    self._advance(error.pos)
                    raise invalid_json(self._where(), error) from None
            except (ValueError, RecursionError) as error:
                raise invalid_json(self._where(), error) from None
            else:
                if end - self._at > limit:
                    raise too_large(self._where(), limit, advice_if_large)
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


def invalid_json(where: str, reason: object) -> CorpusError:
    if isinstance(reason, RecursionError):
        return CorpusError(f"{where}: the JSON is nested too deeply.")
    if isinstance(reason, json.JSONDecodeError):
        reason = f"{reason.msg.removesuffix(' at')} at {reason.doc[reason.pos : reason.pos + 20]!r}"
    return CorpusError(
        f"{where}: this is not valid JSON ({reason}). Mend it, or name another format with CorpusFile(..., format=)."
    )
