"""Cutting UTF-8 text into runs of whole lines."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_text_buckets.corpus.block import Indices, Mask
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import CorpusError, too_large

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
        return np.concatenate([[0], self.ends + 1])[:-1]

    def skip(self, count: int) -> "Lines":
        """All but the first `count` lines."""
        start = self.ends[count - 1] + 1 if count else 0
        return Lines(self.data[start:], self.ends[count:] - start, self.first + count)

    def strings(self) -> pa.Array:
        """The lines without their LF or CRLF."""
        return self._cut(self.starts, self.ends - (self.raw[self.ends - 1] == CR))

    def line(self, index: int) -> str:
        return self.data[self.ends[index - 1] + 1 if index else 0 : self.ends[index]].decode()

    def blank(self, delimiter: str) -> Mask:
        """Which lines hold nothing but spaces and this delimiter."""
        starts, filler = self.starts, f" \t\r\n{delimiter}"
        blank = np.isin(self.raw[starts], list(filler.encode()))
        content = pc.ascii_trim(self._cut(starts[blank], self.ends[blank]), filler)
        blank[blank.copy()] = pc.binary_length(content).to_numpy() == 0
        return blank

    def _cut(self, starts: Indices, ends: Indices) -> pa.Array:
        offsets = np.zeros(2 * len(starts) + 1, np.int32)
        offsets[1::2], offsets[2::2] = starts, ends
        with_gaps = pa.StringArray.from_buffers(2 * len(starts), pa.py_buffer(offsets), pa.py_buffer(self.data))
        return with_gaps.take(np.arange(1, len(with_gaps), 2))


def matches(strings: pa.Array, pattern: str) -> Mask:
    """Which strings have the regular expression in them."""
    return pc.match_substring_regex(strings, pattern).to_numpy(zero_copy_only=False)


def peek(items: Iterator[T]) -> tuple[T | None, Iterator[T]]:
    """The first item if there is one, and an iterator that still begins with it."""
    for first in items:
        return first, chain([first], items)
    return None, items


def without_final_empty_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Editors leave empty lines at the end of a file, where they stand for no row."""
    waiting = b""
    for chunk in chunks:
        if end := len(chunk.rstrip(b"\r\n")):
            end = max(end, chunk.find(b"\n", end) + 1)
            yield waiting + chunk[:end]
            waiting = b""
        waiting += chunk[end:]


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
