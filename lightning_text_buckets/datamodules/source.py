"""The corpora behind one loader, read end to end."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Protocol

import pyarrow as pa

from lightning_text_buckets.corpus import Block, Corpus


class Rows(Protocol):
    """A block of a corpus, or a rank's share of one."""

    @property
    def fields(self) -> Mapping[str, list[pa.Array]]: ...

    def locate(self, row: int) -> str: ...

    def __len__(self) -> int: ...


class Source:
    """One corpus, or those of a ``Mix``. Rows are numbered from 0 across all of them.

    Attributes:
        title: What messages call it, such as ``val`` or ``val 'news'``.
        names: The name of each corpus in a ``Mix`` or ``NamedSets``, or None for a plain split.
    """

    def __init__(self, title: str, corpora: list[Corpus], names: list[str] | None) -> None:
        self.title = title
        self.corpora = corpora
        self.names = names

    @cached_property
    def fingerprint(self) -> list[str]:
        return [corpus.fingerprint() for corpus in self.corpora]

    def blocks(self) -> Iterator[Block]:
        for corpus in self.corpora:
            yield from corpus.blocks()

    def locate(self, row: int) -> str:
        """The file and line of a row. It reads up to there, so it is for error messages."""
        for block in self.blocks():
            if row < len(block):
                return block.locate(row)
            row -= len(block)
        raise IndexError(f"{self.title} has changed on disk while it was in use")
