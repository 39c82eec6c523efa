"""Reads a stream in shuffled order, and gives each rank its share of the rows before any is tokenized."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash

from lightning_text_buckets.batching.arrays import stable_generator
from lightning_text_buckets.corpus import Block, Corpus
from lightning_text_buckets.corpus.memory import layers
from lightning_text_buckets.store.ragged import Array

# A stream cannot know how many rows the earlier files have, so each file has a range of its own.
ROW_NUMBERS_PER_FILE = 2**32


class Cursor(NamedTuple):
    """A place in a corpus that is read over and over."""

    cycle: int
    rows_read: int


class StreamReader:
    """Reads one corpus, with its files and the rows of each block in a new order on every cycle.

    Every rank reads the same order, so each can take its share without asking the others.
    """

    cursor: Cursor
    _blocks: Iterator[Block]
    _unread: Block | None

    def __init__(self, corpora: Sequence[Corpus], number: int, cursor: Cursor, *, seed: int, shuffle: bool) -> None:
        self._corpus, self._number, self._seed, self._shuffle = corpora[number], number, seed, shuffle
        self._first_file = sum(len(corpus.parts) for corpus in corpora[:number])
        self._seek(cursor)

    def read(self, count: int, *, wrap: bool) -> Iterator[Block]:
        """Yield the next ``count`` rows. Without ``wrap``, stop short at the end of the cycle."""
        while count:
            block = self._unread or next(self._blocks, None)
            if block is None:
                if not self.cursor.rows_read:
                    raise self._corpus.no_rows()
                if not wrap:
                    return
                self.next_cycle()
                continue
            block, self._unread = block[:count], block[count:]
            count -= len(block)
            self.cursor = Cursor(self.cursor.cycle, self.cursor.rows_read + len(block))
            yield block

    def next_cycle(self) -> None:
        self._seek(Cursor(self.cursor.cycle + 1, 0))

    def _seek(self, cursor: Cursor) -> None:
        self.cursor, self._blocks, self._unread = cursor, self._shuffled_blocks(*cursor), None

    def _shuffled_blocks(self, cycle: int, skip: int) -> Iterator[Block]:
        for file in self._order(len(self._corpus.parts), cycle).tolist():
            first_row = (self._first_file + file) * ROW_NUMBERS_PER_FILE
            for number, block in enumerate(self._corpus.blocks_of(file)):
                if skip < len(block):
                    rows = self._order(len(block), cycle, file, number)[skip:]
                    yield replace(block[rows], corpus=self._number, row_numbers=rows + first_row)
                skip = max(skip - len(block), 0)
                first_row += len(block)

    def _order(self, count: int, *place: int) -> Array:
        if not self._shuffle:
            return np.arange(count)
        return stable_generator(self._seed, self._number, *place).permutation(count)


class RankShare:
    """Yields every ``world_size``-th row of some blocks, and keeps none of them.

    Attributes:
        count: The rows of this rank so far. A rank with none is given another rank's row, to copy as filler.
        digest: A hash of all the text, which is the same on all ranks.
    """

    def __init__(self, blocks: Iterable[Block], rank: int, world_size: int) -> None:
        self._blocks, self._rank, self._world_size = blocks, rank, world_size
        self.count = 0
        self.digest = xxhash.xxh3_64()

    def __iter__(self) -> Iterator[Block]:
        passed, filler = 0, None
        for block in self._blocks:
            for array in itertools.chain(*block.fields.values()):
                for layer in layers(array):
                    self.digest.update(layer)
            filler = filler or block[np.arange(1)]
            if mine := block[np.arange((self._rank - passed) % self._world_size, len(block), self._world_size)]:
                self.count += len(mine)
                yield mine
            passed += len(block)
        if filler and not self.count:
            yield filler
