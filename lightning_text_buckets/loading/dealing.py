"""Reading a stream in shuffled order, and dealing its rows to the ranks before any is tokenized."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lightning_text_buckets.corpus import Block, Corpus, CorpusError
from lightning_text_buckets.loading.examples import Array
from lightning_text_buckets.loading.selection import frozen_generator

# A stream cannot know how many rows the earlier files have, so each file has a range of its own.
ROW_NUMBERS_PER_FILE = 2**32


class Cursor(NamedTuple):
    """A place in a corpus that is read over and over."""

    cycle: int
    rows: int


@dataclass(frozen=True)
class Hand:
    """Some rows of a block."""

    block: Block
    rows: Array
    first_number: int
    corpus: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "Hand":
        return Hand(self.block, self.rows[part], self.first_number, self.corpus)

    @cached_property
    def fields(self) -> dict[str, list[pa.Array]]:
        return {name: [array.take(self.rows) for array in arrays] for name, arrays in self.block.fields.items()}

    @property
    def numbers(self) -> Array:
        return self.rows + self.first_number

    def locate(self, row: int) -> str:
        return self.block.locate(int(self.rows[row]))

    def checksum(self, earlier: int) -> int:
        """Tell one text from another at little cost, by a few of its rows."""
        sample = self[:: len(self) // 16 + 1].fields
        values = [len(self), *(array.to_pylist() for arrays in sample.values() for array in arrays)]
        return xxhash.xxh32_intdigest(ascii(values).encode(), seed=earlier)


class Deck:
    """One corpus, with its files and the rows of each block in a new order on every cycle.

    Every rank reads the same order, which is what lets each take its share without a word to the others.
    """

    cursor: Cursor
    _hands: Iterator[Hand]
    _rest: Hand | None

    def __init__(self, corpora: Sequence[Corpus], number: int, cursor: Cursor, *, seed: int, shuffle: bool) -> None:
        self._corpus = corpora[number]
        self._number = number
        self._first_file = sum(len(corpus.parts) for corpus in corpora[:number])
        self._seed = seed
        self._shuffle = shuffle
        self._seek(cursor)

    def draw(self, count: int, *, wrap: bool) -> Iterator[Hand]:
        """Yield the next ``count`` rows. Without ``wrap``, stop short at the end of the cycle."""
        while count:
            hand = self._rest or next(self._hands, None)
            if hand is None:
                if not self.cursor.rows:
                    raise CorpusError(f"{self._corpus.name} has no rows")
                if not wrap:
                    return
                self.next_cycle()
                continue
            hand, self._rest = hand[:count], hand[count:]
            count -= len(hand)
            self.cursor = Cursor(self.cursor.cycle, self.cursor.rows + len(hand))
            yield hand

    def next_cycle(self) -> None:
        self._seek(Cursor(self.cursor.cycle + 1, 0))

    def _seek(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self._hands = self._read(cursor)
        self._rest = None

    def _read(self, cursor: Cursor) -> Iterator[Hand]:
        skip = cursor.rows
        for file in self._order(len(self._corpus.parts), cursor.cycle).tolist():
            first_number = (self._first_file + file) * ROW_NUMBERS_PER_FILE
            for number, block in enumerate(self._corpus.parts[file].blocks()):
                if skip < len(block):
                    rows = self._order(len(block), cursor.cycle, file, number)
                    yield Hand(block, rows[skip:], first_number, self._number)
                skip = max(skip - len(block), 0)
                first_number += len(block)

    def _order(self, count: int, *place: int) -> Array:
        return (
            frozen_generator(self._seed, self._number, *place).permutation(count) if self._shuffle else np.arange(count)
        )
