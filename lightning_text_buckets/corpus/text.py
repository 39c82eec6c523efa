"""Turning the bytes of a file into runs of whole lines of UTF-8."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .block import Indices
from .files import StoredFile
from .spec import CorpusError, too_large

LF, CR = b"\n\r"

T = TypeVar("T")


@dataclass(frozen=True)
class Lines:
    """Whole lines: `data` ends with a line feed, `ends` says where each is, and `first` numbers the first."""

    data: bytes
    ends: Indices
    first: int

    def __len__(self) -> int:
        return len(self.ends)

    def __add__(self, other: "Lines") -> "Lines":
        ends = np.concatenate([self.ends, other.ends + len(self.data)])
        return Lines(self.data + other.data, ends, self.first)

    @property
    def raw(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8)

    @property
    def starts(self) -> Indices:
        return starts_after(self.ends)

    def skip(self, count: int) -> "Lines":
        """All but the first `count` lines."""
        start = self.ends[count - 1] + 1 if count else 0
        return Lines(self.data[start:], self.ends[count:] - start, self.first + count)

    def strings(self) -> pa.Array:
        """The lines without their LF or CRLF."""
        return cut(self.data, self.starts, self.ends - (self.raw[self.ends - 1] == CR))


def starts_after(separators: Indices) -> Indices:
    """The start of each stretch that ends at one of the separators."""
    return np.concatenate([[0], separators + 1])[:-1]


def cut(data: bytes, starts: Indices, ends: Indices) -> pa.Array:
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


def read_utf8(file: StoredFile) -> Iterator[bytes]:
    """The text of a file in UTF-8, without a byte-order mark, cut between characters."""
    encoding, line = file.options.encoding, 1
    try:
        for number, text in enumerate(codecs.iterdecode(file.chunks(), encoding)):
            line += text.count("\n")
            yield (text if number else text.removeprefix("\ufeff")).encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise CorpusError(
            f"{file.name}, line {line}: the bytes are not valid {encoding}. Name the file's encoding "
            "with CorpusFile(..., encoding=), such as 'latin-1', 'cp1252' or 'utf-16'."
        ) from error


def ends_lines_with_cr(head: bytes) -> bool:
    """Whether a file that begins so has the line ends of the classic Mac OS."""
    return b"\n" not in head and b"\r" in head.rstrip()


def split_lines(chunks: Iterable[bytes], file: StoredFile) -> Iterator[Lines]:
    """Regroup text into whole lines. Only a line feed ends a line."""
    limit = file.options.max_record_bytes
    unfinished, first = b"", 1
    for chunk in chunks:
        if first == 1 and not unfinished and ends_lines_with_cr(chunk):
            raise CorpusError(f"{file.name}, line 1: the lines end with CR alone. Save the file with LF or CRLF.")
        data = unfinished + chunk
        ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == LF) + len(unfinished)
        sizes = np.diff(ends, prepend=-1, append=len(data)) - 1
        if sizes.max() > limit:
            raise too_large(f"{file.name}, line {first + np.argmax(sizes > limit)}", limit)
        whole = len(data) - sizes[-1]
        if whole:
            yield Lines(data[:whole], ends, first)
        unfinished, first = data[whole:], first + len(ends)
    if unfinished:
        yield Lines(unfinished + b"\n", np.array([len(unfinished)]), first)
