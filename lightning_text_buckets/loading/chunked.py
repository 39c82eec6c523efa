"""Batches to predict for, planned a chunk of consecutive rows at a time, so that results can be written in order."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from lightning_text_buckets.batching import BatchingPolicy, PlannedBatch, RowTooLong
from lightning_text_buckets.batching.default_budget import with_budget
from lightning_text_buckets.batching.epochs import EpochPlanner
from lightning_text_buckets.batching.mixing import EpochRows
from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.feed import Position, Run
from lightning_text_buckets.loading.indexed import IndexedFeed
from lightning_text_buckets.loading.sources import BatchSource
from lightning_text_buckets.store.pages import release_pages
from lightning_text_buckets.store.table import ExampleTable

# A larger chunk pads less. A smaller one takes less memory, and an interruption loses less.
ROWS_PER_RANK = 8192
_MOST_ROWS = 131_072
_MOST_STEPS = 64


class _Chunk(NamedTuple):
    slots: slice
    end_step: int
    digest: str


class ChunkedFeed(IndexedFeed):
    """All ranks finish a chunk in the same step, and a chunk holds all the windows of its input rows.

    Args:
        table: The source's table, if it has one.
    """

    def __init__(
        self,
        source: BatchSource,
        rows: EpochRows,
        policy: BatchingPolicy,
        run: Run,
        *,
        seed: int,
        table: ExampleTable | None = None,
    ) -> None:
        super().__init__(source, rows, with_budget(policy, rows.longest), run, seed=seed, training=False)
        self._rows, self._table = rows.of_epoch(0, seed), table
        self._first_slot = 0
        self._layouts: dict[tuple[int, int], list[_Chunk]] = {}

    def __len__(self) -> int:
        return self._chunks[-1].end_step if self._chunks else 0

    def skip_rows(self, count: int) -> None:
        """Leave out the first ``count`` input rows from now on."""
        self._first_slot = self._slot_of(count)

    def rows_complete_at(self, step: int) -> int | None:
        """How many input rows are complete after a step, if that step ends a chunk and another follows."""
        at = bisect.bisect(self._chunks, step, key=lambda chunk: chunk.end_step)
        chunk = self._chunks[at]
        return self._input_row(chunk.slots.stop - 1) + 1 if chunk.end_step == step + 1 < len(self) else None

    def batches(self, start: Position) -> Iterator[Batch]:
        planned = self._planned(self._chunks, self.run.rank, self.run.world_size)
        weight = sum(self._source.total_weight(self._rows[chunk.slots]) for chunk in self._chunks)
        return self._source.load_all(planned, 0, weight / (len(self) * self.run.world_size or 1), pin=self.run.pins)

    def digest(self) -> str:
        return digest([chunk.digest for chunk in self._chunks])

    def _planned(self, chunks: list[_Chunk], rank: int, world_size: int) -> Iterator[PlannedBatch]:
        """It may run on a thread, which cannot ask for the ranks."""
        for chunk in chunks:
            if self._table is not None:
                release_pages(self._table)
            segment = self._planner_of(chunk.slots, world_size).plan(0)
            yield from (segment.batch(step, rank) for step in range(segment.plan.steps))

    @property
    def _chunks(self) -> list[_Chunk]:
        if (key := (self.run.world_size, self._first_slot)) not in self._layouts:
            self._layouts[key] = list(self._cut())
        return self._layouts[key]

    def _cut(self) -> Iterator[_Chunk]:
        first, steps, size = self._first_slot, 0, self._chunk_size()
        while first < len(self._rows):
            last = min(first + size, len(self._rows)) - 1
            slots = slice(first, first := self._slot_of(self._input_row(last) + 1))
            segment = self._planner_of(slots, self.run.world_size).plan(0)
            steps += segment.plan.steps
            yield _Chunk(slots, steps, segment.digest)

    def _chunk_size(self) -> int:
        if getattr(self._policy, "static_shapes", False):  # each chunk would choose shapes of its own
            return len(self._rows)
        size = min(ROWS_PER_RANK * self.run.world_size, _MOST_ROWS, len(self._rows))
        steps = self._planner_of(slice(0, size), self.run.world_size).steps
        return max(size * _MOST_STEPS // max(steps, _MOST_STEPS), 1)

    def _planner_of(self, slots: slice, world_size: int) -> EpochPlanner:
        rows = EpochRows(self._rows[slots], self._epoch_rows.lengths_of, self._epoch_rows.fields)
        try:
            return EpochPlanner(rows, self._policy, seed=self._seed, world_size=world_size, training=False)
        except RowTooLong as error:
            row = slots.start + error.row
            message = str(error).replace(f"Row {error.row}", f"Row {row}", 1)
            raise RowTooLong(message, row, error.field, error.length) from None

    def _input_row(self, slot: int) -> int:
        row = self._rows[slot : slot + 1]
        return int((row if self._table is None else self._table.input_rows(row))[0])

    def _slot_of(self, input_row: int) -> int:
        return bisect.bisect_left(range(len(self._rows)), input_row, key=self._input_row)
