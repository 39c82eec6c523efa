"""Reads the units that a lane was dealt, with the rows of each block in a new order on every cycle."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from lightning_text_buckets.batching.arrays import stable_generator
from lightning_text_buckets.corpus import Block
from lightning_text_buckets.corpus.memory import layers
from lightning_text_buckets.loading.lanes import Bookmark, LaneProgress
from lightning_text_buckets.loading.stream_units import StreamUnits
from lightning_text_buckets.store.ragged import Array

# A stream cannot know how many rows the earlier units have, so each unit has a range of its own.
ROW_NUMBERS_PER_UNIT = 2**32
_BLOCKS_KEPT = 64
_MOST_TO_PASS_AGAIN = 32  # buffers' worth of rows, which are read in about the time that one is tokenized
_MOST_EMPTY_CYCLES = 32


@dataclass
class LaneReading:
    """What a lane has read of one corpus for one buffer. All its ranks must find the same.

    Attributes:
        is_dry: Whether its units had fewer rows than were asked for.
        rewinds: Whether it costs little to read these rows again.
        digest: A hash of the blocks that the rows were in.
        fields: The fields of the last block, and the name of its file.
    """

    progress: LaneProgress = field(default_factory=LaneProgress)
    rows: int = 0
    is_dry: bool = False
    rewinds: bool = True
    digest: str = ""
    fields: tuple[tuple[str, ...], str] | None = field(default=None, compare=False)


class _NumberedBlock(NamedTuple):
    block: Block
    number: int
    rows: range  # in its unit
    digest: str  # of the unit up to its end


class _OpenUnit:
    """The blocks of a unit. It keeps the latest, since a buffer may be read again with another number of rows."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks, self._digest, self._kept = enumerate(blocks), xxhash.xxh3_64(), deque[_NumberedBlock]()
        self.rows_read = 0

    def reaches(self, row: int) -> bool:
        return row >= (self._kept[0].rows.start if self._kept else self.rows_read)

    def blocks_from(self, row: int) -> Iterator[_NumberedBlock]:
        self._kept = deque((each for each in self._kept if each.rows.stop > row), _BLOCKS_KEPT)
        yield from list(self._kept)
        for number, block in self._blocks:
            hash_text(block, self._digest)
            rows = range(self.rows_read, self.rows_read + len(block))
            self.rows_read = rows.stop
            if rows and rows.stop > row:
                self._kept.append(_NumberedBlock(block, number, rows, self._digest.hexdigest()))
                yield self._kept[-1]


class StreamReader:
    """Reads one corpus for one rank, and keeps open the unit in which it stopped."""

    def __init__(self, units: StreamUnits, number: int, *, seed: int, shuffle: bool) -> None:
        self.units, self._number, self._seed, self._shuffle = units, number, seed, shuffle
        self._unit_order = lru_cache(2)(lambda cycle: _order(len(units), shuffle, seed, number, cycle))
        self._open: dict[tuple[int, int], _OpenUnit] = {}

    def read(self, cycle: int, bookmarks: Iterable[Bookmark], count: int, found: LaneReading) -> Iterator[Block]:
        """Yield up to ``count`` rows from the bookmarks on, and note in ``found`` how far that came.

        A bookmark with no digest may lie past the end of its unit, and then counts on through the next.
        """
        beyond = empty = 0
        for finished, bookmark in enumerate(bookmarks if count else ()):
            cycles, place = divmod(bookmark.position, len(self.units))
            key = cycle + cycles, int(self._unit_order(cycle + cycles)[place])
            row = bookmark.rows_read + beyond
            unit = self._unit(key, row, is_first=not finished)
            for passed, each in enumerate(self._checked(unit.blocks_from(max(row - 1, 0)), bookmark.digest)):
                if taken := min(count - found.rows, each.rows.stop - row):
                    yield self._shuffled(each, key, range(row, row := row + taken))
                    found.rows, found.progress = found.rows + taken, LaneProgress(finished, row, each.digest)
                    found.digest = xxhash.xxh3_64_hexdigest(f"{found.digest}{each.digest}".encode())
                    found.fields = tuple(each.block.fields), each.block.locate.name
                found.rewinds &= passed < _BLOCKS_KEPT or bookmark.rows_read <= _MOST_TO_PASS_AGAIN * count
                if row < each.rows.stop:
                    return
            found.progress = LaneProgress(finished + 1)
            beyond, empty = row - unit.rows_read, 0 if unit.rows_read else empty + 1
            if found.rows == count:
                return
            if empty > _MOST_EMPTY_CYCLES * len(self.units):
                raise self.units.corpus.no_rows()
        found.is_dry = found.rows < count

    def _unit(self, key: tuple[int, int], row: int, *, is_first: bool) -> _OpenUnit:
        """A buffer's first unit stays open for another try at that buffer, and its last for the next buffer."""
        unit = self._open.get(key)
        if unit is None or not unit.reaches(max(row - 1, 0)):
            unit = _OpenUnit(self.units.blocks(key[1]))
        self._open = dict(itertools.islice(self._open.items(), 0 if is_first else 1)) | {key: unit}
        return unit

    def _checked(self, blocks: Iterator[_NumberedBlock], digest: str | None) -> Iterator[_NumberedBlock]:
        first = next(blocks, None)
        if digest not in (None, first and first.digest):
            raise stream_changed(first.block.locate.name if first else self.units.corpus.name)
        return itertools.chain([first] if first else [], blocks)

    def _shuffled(self, numbered: _NumberedBlock, key: tuple[int, int], wanted: range) -> Block:
        first = numbered.rows.start
        order = _order(len(numbered.rows), self._shuffle, self._seed, self._number, *key, numbered.number)
        rows = order[wanted.start - first : wanted.stop - first]
        numbers = rows + first + (self.units.first + key[1]) * ROW_NUMBERS_PER_UNIT
        return replace(numbered.block[rows], corpus=self._number, row_numbers=numbers)


def _order(count: int, shuffle: bool, *entropy: int) -> Array:
    return stable_generator(*entropy).permutation(count) if shuffle else np.arange(count)


def hash_text(block: Block, digest: xxhash.xxh3_64) -> None:
    for array in itertools.chain(*block.fields.values()):
        for layer in layers(array):
            digest.update(layer)


def stream_changed(name: str = "The training stream") -> ValueError:
    return ValueError(
        f"{name} has changed since this position in it was saved. Restore the stream's files, or load "
        "the weights alone (load_from_checkpoint) and start a new run. To take a bad row out of a large file, "
        "overwrite its line with spaces, so that the other rows keep their places."
    )
