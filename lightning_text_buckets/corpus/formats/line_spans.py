"""Reading a span of a text that has one row a line.

A reader settles the columns by a file's first rows. So it is given those lines again before the span's own.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, islice, pairwise
from typing import BinaryIO

from lightning_text_buckets.corpus.block import BLOCK_BYTES, Block
from lightning_text_buckets.corpus.formats.headers import SAMPLE_ROWS
from lightning_text_buckets.corpus.sources.files import StoredFile

_LANDMARK_BYTES = 1 << 12
_END_OF_ROW = re.compile(rb"[0-9A-Za-z\xc3-\xee][^\n]*\n")  # of a line with a letter or a digit in it


def _first_rows(head: bytes) -> bytes:
    """The lines of a file's first chunk by which readers judge the file, or nothing if it has too few."""
    whole_lines = head[: head.rfind(b"\n") + 1]
    ends = [row.end() for row in islice(_END_OF_ROW.finditer(whole_lines), 2 * SAMPLE_ROWS)]
    return head[: ends[-1]] if len(ends) > 1 else b""


def line_spans(file: StoredFile, step: int) -> list[range]:
    """Ranges of about `step` bytes. None ends with an empty line, which would pass for the end of the file."""
    with file.seekable() as stored:
        size = stored.seek(0, 2)
        stored.seek(0)
        if not (top := len(_first_rows(stored.read(BLOCK_BYTES)))):
            return []
        cuts = {_end_of_next_row(stored, max(top, place)) for place in range(step, size, step)}
    return [range(*bounds) for bounds in pairwise(sorted({0, *cuts, size}))]


def bytes_before(file: StoredFile, cut: int) -> bytes:
    """The text that ends at a cut. It is other text once a line above has changed its length."""
    return b"".join(file.chunks(range(max(cut - _LANDMARK_BYTES, 0), cut)))


def _end_of_next_row(stored: BinaryIO, position: int) -> int:
    stored.seek(position)
    has_text = False
    while line := stored.readline(BLOCK_BYTES):
        has_text = has_text or bool(line.strip())
        if has_text and line.endswith(b"\n"):
            break
    return stored.tell()


def read_span(file: StoredFile, span: range, read: Callable[[Iterator[bytes]], Iterator[Block]]) -> Iterator[Block]:
    """The blocks that `read` makes of the bytes of a span."""
    top = _first_rows(next(file.chunks())) if span.start else b""
    top_lines = top.count(b"\n")

    @cache
    def lines_left_out() -> int:
        return sum(chunk.count(b"\n") for chunk in file.chunks(range(span.start))) - top_lines

    for block in read(chain([top] if top else [], file.chunks(span))):
        if block.locate.numbers[0] > top_lines:  # a block has the lines that end in one chunk
            yield replace(block, locate=replace(block.locate, offset=lines_left_out))
