"""One rank's share of one buffer of a stream: which rows those are, and their table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lightning_text_buckets.batching import BatchingPolicy, Plan, Planner, RowTooLong
from lightning_text_buckets.batching.policy import RowKeys, key_column_of
from lightning_text_buckets.corpus import Block, Corpus
from lightning_text_buckets.loading.handover import Handover
from lightning_text_buckets.loading.lanes import Bookmark, Cursor, Lanes
from lightning_text_buckets.loading.stream_reader import LaneReading, StreamReader, hash_text
from lightning_text_buckets.loading.stream_units import Listing
from lightning_text_buckets.store.table import ExampleTable, Selection


@dataclass(frozen=True)
class Stream:
    """What to stream and how.

    Attributes:
        proportions: The part of each buffer that each corpus gets.
        prepare: Tokenizes and filters a rank's rows of one buffer.
        buffer_size: The most rows of a buffer, for each rank.
        find_keys: Gives the keys of a name for the rows of a table.
        sharded: If False, no file is split, and all ranks read all of them.
    """

    corpora: Sequence[Corpus]
    proportions: Sequence[float]
    prepare: Callable[[Iterable[Block]], Selection]
    policy: BatchingPolicy
    seed: int
    buffer_size: int
    find_keys: Callable[[ExampleTable, str], RowKeys]
    sharded: bool = True


@dataclass(frozen=True)
class BufferStart:
    """All that decides the batches of a buffer and, once it has been read, hashes of them. All ranks agree on it.

    Attributes:
        loads: For each rank that the buffer was made for, the part of a full share that it reads.
        size: The rows of all shares, if they were full.
        tokens_lost: By the buffers before it.
        listing, text_digest, plans_digest: Hashes of the files, of the rows and of their batches.
    """

    cursors: tuple[Cursor, ...]
    number: int = 0
    loads: tuple[float, ...] = ()
    size: int | None = None
    first_step: int = 0
    handovers: tuple[Handover, ...] = ()
    tokens_lost: int = 0
    listing: Listing | None = None
    text_digest: str | None = None
    plans_digest: str | None = None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "BufferStart":
        cursors = tuple(
            Cursor(cycle, begun, tuple(map(Bookmark._make, unfinished)), tuple(held))
            for cycle, begun, unfinished, held in state["cursors"]
        )
        handovers = tuple(map(Handover._make, state["handovers"]))
        listing = state["listing"] and Listing._make(state["listing"])
        return replace(cls(**state), cursors=cursors, loads=tuple(state["loads"]), handovers=handovers, listing=listing)

    @property
    def world_size(self) -> int:
        """The number of ranks at its end."""
        return self.handovers[-1].world_size if self.handovers else len(self.loads)


class ShareReport(NamedTuple):
    """What a rank tells the others of a share. ``readings`` has its lane's for each corpus."""

    steps: int
    readings: list[LaneReading]
    text_digest: str


class Share:
    """Reads, tokenizes and plans the rows of one rank, which need not be this one."""

    def __init__(
        self, stream: Stream, readers: Sequence[StreamReader], start: BufferStart, lanes: Sequence[Lanes], rank: int
    ) -> None:
        self._stream, self._readings, self._digest = stream, [LaneReading() for _ in readers], xxhash.xxh3_64()
        self._is_empty = True
        selection = stream.prepare(self._blocks(readers, start, lanes, rank))
        table, rows = selection.table, selection.rows[: 0 if self._is_empty else None]
        self.selection = Selection(table, rows) if self._is_empty else selection
        entropy = np.random.SeedSequence(stream.seed, spawn_key=(start.cursors[0].cycle, start.number))
        self._seed = int(entropy.generate_state(1)[0])
        self._keys = (
            None if (name := key_column_of(stream.policy)) is None else stream.find_keys(table, name).take(rows)
        )
        self._planner, self._plans = self._new_planner(None), dict[int, Plan]()
        self.report = ShareReport(self._planner.steps, self._readings, self._digest.hexdigest())

    def plan(self, steps: int) -> Plan:
        """The batches of ``selection.rows``, in the number of steps on which the ranks have agreed."""
        if steps not in self._plans:
            self._plans[steps] = (self._planner if self._planner.steps == steps else self._new_planner(steps)).plan(0)
        return self._plans[steps]

    def _blocks(
        self, readers: Sequence[StreamReader], start: BufferStart, by_corpus: Sequence[Lanes], rank: int
    ) -> Iterator[Block]:
        """A share with no row is given another's, to copy as filler."""
        counts, filler = _rows_by_corpus(self._stream, start), None
        for number, (reader, lanes, reading) in enumerate(zip(readers, by_corpus, self._readings, strict=True)):
            lane, passed = lanes.lane_of(rank), sum(counts[:number])
            turn, width = lanes.ranks[lane].index(rank), len(lanes.ranks[lane])
            quota = lanes.quota(lane, counts[number], start.loads)
            for block in reader.read(lanes.cursor.cycle, lanes.bookmarks(lane), quota, reading):
                hash_text(block, self._digest)
                filler = filler or block[np.arange(1)]
                if mine := block if width == 1 else block[np.arange((turn - passed) % width, len(block), width)]:
                    self._is_empty = False
                    yield mine
                passed += len(block)
        if self._is_empty:
            yield filler or replace(next(self._stream.corpora[0].blocks())[:1], row_numbers=np.arange(1))

    def _new_planner(self, steps: int | None) -> Planner:
        table, rows, policy = self.selection.table, self.selection.rows, self._stream.policy
        lengths, fields = table.lengths(rows), tuple(table.fields)
        try:
            return Planner(lengths, policy, seed=self._seed, fields=fields, keep_all=True, steps=steps, keys=self._keys)
        except RowTooLong as error:
            raise error.at(table.locate(int(rows[error.row]))) from None


def _rows_by_corpus(stream: Stream, start: BufferStart) -> list[int]:
    """Rounding the running totals lets no corpus fall behind its proportion."""
    assert start.size is not None
    size = max(round(start.size * sum(start.loads) / len(start.loads)), len(stream.corpora))
    each = np.multiply(stream.proportions, size)
    return (np.rint(each * (start.number + 1)) - np.rint(each * start.number)).astype(int).tolist()
