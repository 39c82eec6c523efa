"""Turning the bytes of a file into runs of whole lines of UTF-8."""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .block import BLOCK_BYTES, Positions
from .source import Source
from .spec import CorpusError, too_large

LF, CR = b"\n\r"

_LAST_MULTIBYTE = re.compile(rb"[\xc0-\xff][\x80-\xbf]*\Z")

T = TypeVar("T")


@dataclass(frozen=True)
class Lines:
    """Whole lines: `data` ends with a line feed, `ends` says where each is, and `first` numbers the first."""

    data: bytes
    ends: Positions
    first: int

    def __len__(self) -> int:
        return len(self.ends)

    def __add__(self, other: "Lines") -> "Lines":
        ends = np.concatenate([self.ends, other.ends + len(self.data)])
        return Lines(self.data + other.data, ends, self.first)

    @property
    def raw(self) -> NDArray[np.uint8]:
        """The bytes, as an array."""
        return np.frombuffer(self.data, np.uint8)

    @property
    def starts(self) -> Positions:
        """Where each line begins."""
        return starts_after(self.ends)

    def skip(self, count: int) -> "Lines":
        """All but the first `count` lines."""
        start = self.ends[count - 1] + 1 if count else 0
        return Lines(self.data[start:], self.ends[count:] - start, self.first + count)

    def strings(self) -> pa.Array:
        """The lines without their LF or CRLF."""
        return cut(self.data, self.starts, self.ends - (self.raw[self.ends - 1] == CR))


def starts_after(separators: Positions) -> Positions:
    """The start of each stretch that ends at one of the separators."""
    return np.concatenate([[0], separators + 1])[:-1]


def cut(data: bytes, starts: Positions, ends: Positions) -> pa.Array:
    """The strings `data[start:end]`, which must be in order and must not overlap."""
    offsets = np.zeros(2 * len(starts) + 1, np.int32)
    offsets[1::2], offsets[2::2] = starts, ends
    with_gaps = pa.StringArray.from_buffers(2 * len(starts), pa.py_buffer(offsets), pa.py_buffer(data))
    return with_gaps.take(np.arange(1, len(with_gaps), 2))


def peek(items: Iterator[T]) -> tuple[T | None, Iterator[T]]:
    """The first item if there is one, and an iterator that still begins with it."""
    for first in items:
        return first, chain([first], items)
    return None, items


def read_utf8(source: Source) -> Iterator[bytes]:
    """The text of a file in UTF-8, without a byte-order mark, cut between characters."""
    encoding = source.file.encoding
    line, at_start = 1, True
    try:
        for chunk in _transcode(source.chunks(), encoding):
            if data := chunk.removeprefix(codecs.BOM_UTF8) if at_start else chunk:
                line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == LF))
                at_start = False
                yield data
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise CorpusError(
            f"{source.name}, line {line}: the bytes are not valid {encoding}. Name the file's encoding "
            "with CorpusFile(..., encoding=), such as 'latin-1', 'cp1252' or 'utf-16'."
        ) from error


def _transcode(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    if codecs.lookup(encoding).name != "utf-8":
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
        return
    held = b""  # the last character of a full chunk, which may be incomplete
    for chunk in chain(chunks, [b""]):
        data = held + chunk
        last = _LAST_MULTIBYTE.search(data, len(data) - 4) if len(chunk) == BLOCK_BYTES else None
        data, held = (data[: last.start()], last[0]) if last else (data, b"")
        try:
            cut(data, np.array([0]), np.array([len(data)])).validate(full=True)  # far faster than decoding
        except pa.ArrowInvalid:
            data.decode()  # raises, and says where
        yield data


def ends_lines_with_cr(head: bytes) -> bool:
    """Whether a file that begins so has the line ends of the classic Mac OS."""
    return b"\n" not in head and b"\r" in head.rstrip()


def split_lines(chunks: Iterable[bytes], source: Source) -> Iterator[Lines]:
    """Regroup text into whole lines. Only a line feed ends a line."""
    limit = source.file.max_record_bytes
    unfinished, first = b"", 1
    for chunk in chunks:
        if first == 1 and not unfinished and ends_lines_with_cr(chunk):
            raise CorpusError(f"{source.name}, line 1: the lines end with CR alone. Save the file with LF or CRLF.")
        data = unfinished + chunk
        ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == LF) + len(unfinished)
        sizes = np.diff(ends, prepend=-1, append=len(data)) - 1
        if sizes.max() > limit:
            raise too_large(f"{source.name}, line {first + np.argmax(sizes > limit)}", limit)
        whole = len(data) - sizes[-1]
        if whole:
            yield Lines(data[:whole], ends, first)
        unfinished, first = data[whole:], first + len(ends)
    if unfinished:
        yield Lines(unfinished + b"\n", np.array([len(unfinished)]), first)
