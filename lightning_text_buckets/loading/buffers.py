"""A stream as a series of buffers: tables of a bounded size, for which all ranks agree on a number of steps."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from lightning_text_buckets.batching import BatchingPolicy, Plan, Planner, RowTooLong
from lightning_text_buckets.batching.policy import RowKeys, key_column_of
from lightning_text_buckets.corpus import Block, Corpus
from lightning_text_buckets.loading.feed import Run
from lightning_text_buckets.loading.prefetch import prefetch
from lightning_text_buckets.loading.stream_reader import ROW_NUMBERS_PER_FILE, Cursor, RankShare, StreamReader
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable, Selection

_SMALLEST_MIXED_BUFFER = 1024


@dataclass(frozen=True)
class Stream:
    """What to stream and how.

    Attributes:
        shares: The share of each buffer that each corpus gets.
        prepare: Tokenizes and filters a rank's rows of one buffer.
        buffer_size: The rows of a buffer, for each rank.
        find_keys: Gives the keys of a name for the rows of a table.
    """

    corpora: Sequence[Corpus]
    shares: Sequence[float]
    prepare: Callable[[Iterable[Block]], Selection]
    policy: BatchingPolicy
    seed: int
    buffer_size: int
    find_keys: Callable[[ExampleTable, str], RowKeys]


@dataclass(frozen=True)
class BufferStart:
    """Where a buffer begins and, once it has been read, the hashes of its text and plans. All ranks agree on it."""

    number: int
    cursors: tuple[Cursor, ...]
    first_step: int = 0
    digest: str | None = None
    text_digest: str | None = None
    tokens_lost: int = 0  # by the buffers before it


class Buffer(NamedTuple):
    """This rank's rows and batches. ``weight``, and the rows that were dropped or truncated, count over all ranks."""

    start: BufferStart
    table: ExampleTable
    plan: Plan
    weight: float
    filtered: Counter[str]
    tokens_lost: int


def read_buffers(stream: Stream, start: BufferStart, run: Run, *, endless: bool) -> Iterator[Buffer]:
    """Yield buffers from ``start``. The next is tokenized on a thread while this one is trained on.

    The ranks communicate only between buffers, on the calling thread, where they are all at the same step.
    """
    ahead = prefetch(_fill_buffers(stream, start, run.rank, run.world_size, endless=endless), ahead=1)
    while True:
        with run.failing_together():
            filled = next(ahead, None)
        mine = (None, 0) if filled is None else (filled[0].text_digest, filled[2].steps)
        digests, steps = zip(*run.gather_from_processes(mine), strict=True)
        if len(set(digests)) > 1:
            raise ValueError(
                "the ranks read different training data: a stream must give the same rows in the same order "
                "on every rank, and is sharded here"
            )
        if filled is None:
            return
        yield _plan_together(stream, *filled, max(steps), run)


def _fill_buffers(
    stream: Stream, start: BufferStart, rank: int, world_size: int, *, endless: bool
) -> Iterator[tuple[BufferStart, Selection, Planner]]:
    shuffle, is_mix = getattr(stream.policy, "shuffle", True), len(stream.corpora) > 1
    readers = [
        StreamReader(stream.corpora, number, cursor, seed=stream.seed, shuffle=shuffle)
        for number, cursor in enumerate(start.cursors)
    ]
    per_buffer = np.multiply(stream.shares, _rows_per_buffer(stream, world_size))
    for number in itertools.count(start.number):
        cursors = tuple(reader.cursor for reader in readers)
        # Rounding the running totals lets no corpus fall behind its share.
        quotas = (np.rint(per_buffer * (number + 1)) - np.rint(per_buffer * number)).astype(int).tolist()
        blocks = (block for each, quota in zip(readers, quotas, strict=True) for block in each.read(quota, wrap=is_mix))
        if (first := next(blocks, None)) is None:
            if not endless:
                return
            if not is_mix:
                readers[0].next_cycle()
            continue
        share = RankShare(itertools.chain([first], blocks), rank, world_size)
        selection = stream.prepare(share)
        if not share.count:
            selection = Selection(selection.table, selection.rows[:0])
        start = BufferStart(number, cursors, text_digest=share.digest.hexdigest())
        yield start, selection, _planner(stream, start, selection)


def _rows_per_buffer(stream: Stream, world_size: int) -> int:
    """A mix's buffer holds a small corpus only once if it can, as the copies of a row would share a batch."""
    count = max(stream.buffer_size * world_size, len(stream.corpora))
    if len(stream.corpora) == 1:
        return count
    fewest = min(count, _SMALLEST_MIXED_BUFFER * world_size)
    for number, share in enumerate(stream.shares):
        reader, quota = (
            StreamReader(stream.corpora, number, Cursor(0, 0), seed=0, shuffle=False),
            math.ceil(share * count),
        )
        if (size := sum(map(len, reader.read(quota, wrap=False)))) < quota:
            count = max(int(size / share), fewest)
    return count


def _planner(stream: Stream, start: BufferStart, selection: Selection, steps: int | None = None) -> Planner:
    table, rows = selection.table, selection.rows
    entropy = np.random.SeedSequence(stream.seed, spawn_key=(start.cursors[0].cycle, start.number))
    seed = int(entropy.generate_state(1)[0])
    keys = None if (name := key_column_of(stream.policy)) is None else stream.find_keys(table, name).take(rows)
    lengths, fields = table.lengths(rows), tuple(table.fields)
    try:
        return Planner(lengths, stream.policy, seed=seed, fields=fields, keep_all=True, steps=steps, keys=keys)
    except RowTooLong as error:
        corpus, number = (table.columns[name][rows[error.row]] for name in ("corpus", "row_numbers"))
        raise error.at(f"{stream.corpora[corpus].name}, row {number % ROW_NUMBERS_PER_FILE}") from None


def _plan_together(
    stream: Stream, start: BufferStart, selection: Selection, planner: Planner, steps: int, run: Run
) -> Buffer:
    table, rows = selection.table, selection.rows
    own = (planner if planner.steps == steps else _planner(stream, start, selection, steps)).plan(0)
    plan, by_corpus = own.renumber(rows), np.zeros((steps, len(stream.corpora)), dtype=np.int64)
    np.add.at(
        by_corpus, (np.repeat(np.arange(steps), plan.counts[:, 0]), table.columns["corpus"][plan.rows_from(0)]), 1
    )
    mine = table.total_weight(rows), selection.counts, selection.lost.total(), by_corpus
    weights, filtered, lost, all_by_corpus = zip(*run.gather(mine), strict=True)
    if len(stream.corpora) > 1:
        plan = plan.reorder(_even_order(np.sum(all_by_corpus, axis=0)))
    digests = run.gather_from_processes(own.digest)  # as checkpoints have it
    start = replace(start, digest=xxhash.xxh3_64_hexdigest("".join(digests).encode()))
    return Buffer(start, table, plan, sum(weights), sum(filtered, Counter()), sum(lost))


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
