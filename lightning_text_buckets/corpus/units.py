"""The pieces of a corpus that can be read apart, by different processes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_text_buckets.corpus.block import Block
from lightning_text_buckets.corpus.spec import changed_in_use

LEAST_BYTES_TO_SPLIT = 8 << 20


@dataclass(frozen=True)
class Unit:
    """A part of a corpus, such as a file, or a span of a large file that can be split.

    Attributes:
        nbytes: The size as stored, or 0 where that is not known.
        span: The bytes of a text, or the row groups of a Parquet file. None stands for the whole part.
        cut_from: For a span of a stream, which takes no digest: the inode, size and time of the file that was cut.
    """

    part: Any
    nbytes: int
    span: range | None = None
    cut_from: tuple[int, ...] | None = None

    @property
    def is_whole(self) -> bool:
        return self.span is None

    def blocks(self) -> Iterator[Block]:
        """The rows in order, in the same blocks each time."""
        if self.cut_from and self.part.file.stamp()[:3] != self.cut_from:
            raise changed_in_use(self.part.name)
        return self.part.blocks() if self.span is None else self.part.blocks_in(self.span)


def units_of(part: Any, size: int | None = None) -> list[Unit]:
    """The units of a part, of about `size` bytes each. Only the beginning or the index of a large file is read.

    By default, a file of 100 MiB has 10 units and one of 10 GiB has 101, so that they stay both few and short.
    """
    nbytes = sum(file.size() for file in part.stored_files)
    if size is None:
        count = math.isqrt(8 * nbytes // LEAST_BYTES_TO_SPLIT) if nbytes >= LEAST_BYTES_TO_SPLIT else 1
        size = math.ceil(nbytes / count)
    if nbytes <= size or not hasattr(part, "spans"):
        return [Unit(part, nbytes)]
    cut_from = part.file.stamp()[:3] if part.file.stream else None
    if len(spans := part.spans(size)) < 2:
        return [Unit(part, nbytes)]
    return [Unit(part, nbytes * len(span) // spans[-1].stop, span, cut_from) for span in spans]
