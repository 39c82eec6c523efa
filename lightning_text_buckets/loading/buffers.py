"""A stream as a series of buffers: tables of a bounded size, for which all ranks agree on a number of steps."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from lightning_text_buckets.batching import Plan, PlannedBatch
from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.common.states import refuse_other_batches
from lightning_text_buckets.loading.feed import Run
from lightning_text_buckets.loading.handover import FILLER, Handover, hand_over
from lightning_text_buckets.loading.lanes import Cursor, Lanes, ends_cycle
from lightning_text_buckets.loading.rank_loads import even_loads, is_even
from lightning_text_buckets.loading.shares import BufferStart, Share, ShareReport, Stream
from lightning_text_buckets.loading.stream_reader import LaneReading, StreamReader, stream_changed
from lightning_text_buckets.loading.stream_units import list_units, refuse_differences
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable

_SMALLEST_MIXED_BUFFER = 1024
_FURTHER_TRIES = 2


class Buffer(NamedTuple):
    """This rank's batches of one buffer. ``weight``, and the rows that were dropped or truncated, count over all ranks.

    Attributes:
        batches: For each step that is left, the table, the plan, and the step of that plan.
        end_step: The step of the stream at which the next buffer begins.
    """

    start: BufferStart
    batches: list[tuple[ExampleTable, Plan, int]]
    end_step: int
    weight: float
    filtered: Counter[str]
    tokens_lost: int

    def batch(self, step: int) -> tuple[ExampleTable, PlannedBatch]:
        """What this rank loads in a step of the stream."""
        table, plan, planned_step = self.batches[step - self.end_step]
        return table, plan.batch(planned_step, 0)


class Buffers:
    """Reads a stream on all ranks together. They communicate only between buffers, on the calling thread."""

    def __init__(self, stream: Stream, run: Run, *, endless: bool) -> None:
        self._stream, self._run, self._endless, self._is_mix = stream, run, endless, len(stream.corpora) > 1
        self._rank, self._world_size = run.rank, run.world_size  # a thread cannot ask for them
        units, self._listing = list_units(stream.corpora, run, split=stream.sharded)
        shuffle = getattr(stream.policy, "shuffle", True)
        self._readers = [StreamReader(each, at, seed=stream.seed, shuffle=shuffle) for at, each in enumerate(units)]
        self._thread = ThreadPoolExecutor(1)  # on which no tokenizer forks, as it might on the main thread

    def read(self, start: BufferStart, first_step: int) -> Iterator[Buffer]:
        """Yield buffers from ``start``, for training to begin at ``first_step``.

        The next is tokenized on a thread while this one is trained on.
        """
        if start.listing and not self._listing.has_units_of(start.listing):
            raise stream_changed()
        if start.plans_digest is None:
            start = self._for_these_ranks(start)
        elif start.size is None:
            start = replace(start, size=self._full_size(len(start.loads)))
        filling = self._fill(start)
        try:
            while True:
                buffer, following = self._agree(start, filling, first_step)
                if following is not None:
                    start, filling = following, self._fill(following)
                if buffer is not None:
                    yield buffer
                if following is None:
                    return
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _agree(
        self, start: BufferStart, filling: Future[dict[int, Share]], first_step: int
    ) -> tuple[Buffer | None, BufferStart | None]:
        """The buffer, unless it has no row, and the start of the next, unless the stream ends."""
        lanes, is_saved = self._lanes(start), start.plans_digest is not None
        for further_tries in range(_FURTHER_TRIES, -1, -1):
            with self._run.failing_together():
                shares = filling.result()
            reports = self._exchange(shares)
            readings = [self._lane_readings(lanes[at], at, reports) for at in range(len(lanes))]
            steps, dry = [each.steps for each in reports], [each.readings[0].is_dry for each in reports]
            widest = max(lanes, key=lambda each: len(each.ranks))
            has_lanes, loads = len(widest.ranks) > 1, widest.shared_evenly(start.loads)
            may_repeat = further_tries and has_lanes and all(each.rewinds for each in itertools.chain(*readings))
            if is_saved or is_even(steps) or not may_repeat:
                break
            start = replace(start, loads=even_loads(loads, steps, dry, again=True))
            filling = self._fill(start)

        texts = list(dict.fromkeys(each.text_digest for each in reports))
        text_digest = digest(texts) if texts[1:] else texts[0]
        has_rows = any(each.rows for each in itertools.chain(*readings))
        if start.text_digest not in (None, text_digest) or (is_saved and not has_rows):
            raise stream_changed()
        buffer = self._plan(start, text_digest, shares, max(steps), first_step) if has_rows else None

        cursors = tuple(each.advance([it.progress for it in read]) for each, read in zip(lanes, readings, strict=True))
        next_loads = even_loads(loads, steps, dry, again=False) if has_lanes else (1.0,) * len(steps)
        following = BufferStart(cursors, start.number + 1, next_loads, start.size)
        if not self._is_mix and ends_cycle(cursors[0], len(self._readers[0].units)):
            if not self._endless:
                return buffer, None
            number = following.number + has_rows  # the seeds of buffers leave one out between cycles
            following = replace(following, cursors=(Cursor(cursors[0].cycle + 1),), number=number)
        end_step, lost = (buffer.end_step, buffer.tokens_lost) if buffer else (start.first_step, 0)
        following = replace(following, first_step=end_step, tokens_lost=start.tokens_lost + lost)
        return buffer, self._for_these_ranks(following)

    def _for_these_ranks(self, start: BufferStart) -> BufferStart:
        if start.size is not None and len(start.loads) == self._world_size:
            return start
        return replace(start, loads=(1.0,) * self._world_size, size=self._full_size(self._world_size))

    def _lanes(self, start: BufferStart) -> list[Lanes]:
        ranks = len(start.loads)
        return [
            Lanes(cursor, len(reader.units), ranks, wraps=self._is_mix, most=ranks if self._stream.sharded else 1)
            for cursor, reader in zip(start.cursors, self._readers, strict=True)
        ]

    def _fill(self, start: BufferStart, ranks: Sequence[int] | None = None) -> Future[dict[int, Share]]:
        """The shares of some ranks. By default this rank's or, after a resume on other ranks, its part of theirs."""
        if ranks is None:
            ranks = range(*(len(start.loads) * each // self._world_size for each in (self._rank, self._rank + 1)))
        lanes = self._lanes(start)
        make = partial(Share, self._stream, self._readers, start, lanes)
        return self._thread.submit(lambda: {rank: make(rank) for rank in ranks})

    def _exchange(self, shares: Mapping[int, Share]) -> list[ShareReport]:
        mine = [share.report for share in shares.values()]
        if self._run.processes > self._world_size:
            everyone = self._run.gather_from_processes((self._rank, mine))
            for rank in range(self._world_size):
                refuse_differences([theirs for their_rank, theirs in everyone if their_rank == rank])
        return list(itertools.chain(*self._run.gather(mine)))

    def _lane_readings(self, lanes: Lanes, corpus: int, reports: Sequence[ShareReport]) -> list[LaneReading]:
        """What each lane has read of a corpus, which its ranks must agree on."""
        for ranks in lanes.ranks:
            refuse_differences([reports[rank].readings[corpus] for rank in ranks])
        readings = [reports[ranks[0]].readings[corpus] for ranks in lanes.ranks]
        for fields, name in dict(each.fields for each in readings if each.fields).items():
            self._stream.corpora[corpus].check_fields(fields, name)
        return readings

    def _plan(
        self, start: BufferStart, text_digest: str, shares: dict[int, Share], steps: int, first_step: int
    ) -> Buffer:
        mine = [_summary(share, steps, len(start.cursors)) for share in shares.values()]
        digests, by_corpus, weights, filtered, lost = zip(*itertools.chain(*self._run.gather(mine)), strict=True)
        # A stream that is not sharded hashes the plan of every process, also of those that share a rank.
        copies = 1 if self._stream.sharded else self._run.processes // self._world_size
        plans_digest = xxhash.xxh3_64_hexdigest("".join(each * copies for each in digests).encode())
        if start.plans_digest not in (None, plans_digest):
            refuse_other_batches("the stream", "the current buffer", text_may_differ=start.text_digest is None)
            start = replace(start, first_step=first_step, handovers=())
        start = replace(start, listing=self._listing, text_digest=text_digest, plans_digest=plans_digest)
        start = self._handed_over(start, max(first_step - start.first_step, 0))

        order = _even_order(np.sum(by_corpus, axis=0)) if self._is_mix else list(range(steps))
        if start.handovers:
            done, dealt = hand_over(np.sum(by_corpus, axis=2)[:, order] > 0, start.handovers)
            batches = self._taken_over(start, shares, order, dealt)
        else:
            table, plan = _planned(shares[self._rank], order)
            done, batches = 0, [(table, plan, step) for step in range(steps)]
        end_step = start.first_step + done + len(batches)
        return Buffer(start, batches, end_step, sum(weights), sum(filtered, Counter()), sum(lost))

    def _handed_over(self, start: BufferStart, step: int) -> BufferStart:
        """The start of a buffer on which these ranks go on from one of its steps."""
        start = replace(start, handovers=tuple(each for each in start.handovers if each.step <= step))
        if start.world_size == self._world_size:
            return start
        return replace(start, handovers=(*start.handovers, Handover(step, self._world_size)))

    def _taken_over(
        self, start: BufferStart, shares: dict[int, Share], order: list[int], dealt: Array
    ) -> list[tuple[ExampleTable, Plan, int]]:
        """This rank's batches among those that other ranks had planned. Filler takes the shape of a real batch."""
        own = dealt[self._rank]
        places = [
            divmod(each, len(order)) for each in np.where(own == FILLER, own.max(initial=0), own).clip(0).tolist()
        ]
        needed = {rank for rank, _ in places}
        with self._run.failing_together():
            shares = shares | self._fill(start, sorted(needed - shares.keys())).result()
        planned = {rank: _planned(shares[rank], order) for rank in needed}
        batches = [(*planned[rank], step) for rank, step in places]
        if FILLER in own:
            table, plan, step = batches[-1]
            batches[-1] = table, plan.keep(np.zeros(len(table), dtype=bool)), step
        return batches

    def _full_size(self, world_size: int) -> int:
        """A mix's buffer holds a small corpus only once if it can, as the copies of a row would share a batch."""
        stream = self._stream
        count = max(stream.buffer_size * world_size, len(stream.corpora))
        fewest = min(count, _SMALLEST_MIXED_BUFFER * world_size)
        for reader, proportion in zip(self._readers, stream.proportions, strict=True):
            quota = math.ceil(proportion * count)
            if self._is_mix and count > fewest and (rows := self._count_rows(reader, quota)) < quota:
                count = max(int(rows / proportion), fewest)
        return count

    def _count_rows(self, reader: StreamReader, most: int) -> int:
        cursor, found, ranks = Cursor(0), 0, self._world_size
        while found < most and not ends_cycle(cursor, len(reader.units)):
            lanes, reading = Lanes(cursor, len(reader.units), ranks, wraps=False, most=ranks), LaneReading()
            quota = math.ceil((most - found) / len(lanes.ranks))
            with self._run.failing_together():
                deque(reader.read(0, lanes.bookmarks(lanes.lane_of(self._rank)), quota, reading), 0)
            everyone = self._run.gather(reading)
            by_lane = [everyone[first] for first, *_ in lanes.ranks]
            cursor, found = (
                lanes.advance([each.progress for each in by_lane]),
                found + sum(each.rows for each in by_lane),
            )
        return found


def _summary(share: Share, steps: int, corpora: int) -> tuple[str, Array, float, Counter[str], int]:
    """A share's digest of its plan, its rows by step and corpus, its weight, and what the filters took."""
    selection, plan = share.selection, share.plan(steps)
    table, by_corpus = selection.table, np.zeros((steps, corpora), dtype=np.int32)
    step_of_row = np.repeat(np.arange(steps), plan.counts[:, 0])
    np.add.at(by_corpus, (step_of_row, table.columns["corpus"][selection.rows[plan.rows_from(0)]]), 1)
    return plan.digest, by_corpus, table.total_weight(selection.rows), selection.counts, selection.lost.total()


def _planned(share: Share, order: list[int]) -> tuple[ExampleTable, Plan]:
    return share.selection.table, share.plan(len(order)).renumber(share.selection.rows).reorder(order)


def _even_order(counts: Array, choices: int = 8) -> list[int]:
    """Reorder shuffled steps a little, so that the corpora are near their shares wherever an epoch ends."""
    shares = counts.sum(axis=0) / max(counts.sum(), 1)
    excess = counts - counts.sum(axis=1, keepdims=True) * shares
    waiting, order, drift = list(range(len(counts))), [], np.zeros(len(shares))
    while waiting:
        best = int(np.abs(drift + excess[waiting[:choices]]).sum(axis=1).argmin())
        order.append(waiting.pop(best))
        drift += excess[order[-1]]
    return order
