"""A stream as a series of windows: bounded buffers of tokenized rows, planned by all ranks together."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from lightning_text_buckets.batching import BatchingPolicy, Plan, PlannedBatch, Planner, RowTooLong
from lightning_text_buckets.corpus import Corpus
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.dealing import ROW_NUMBERS_PER_FILE, Cursor, Deck, Hand
from lightning_text_buckets.loading.examples import Array, Examples
from lightning_text_buckets.loading.feed import Run
from lightning_text_buckets.loading.prefetch import prefetch

_SMALLEST_MIXED_BUFFER = 1024


class Buffer(NamedTuple):
    """A rank's rows of one window, tokenized."""

    examples: Examples
    rows: Array  # those that passed the filters
    numbers: Array
    corpus_of: Array
    filtered: Counter[str]


@dataclass(frozen=True)
class Stream:
    """What to stream and how.

    ``tokenize`` turns hands into a buffer. ``buffer_size`` counts rows per rank. With several corpora, each
    window holds them in the given ``shares``.
    """

    corpora: Sequence[Corpus]
    shares: Sequence[float]
    tokenize: Callable[[Iterable[Hand]], Buffer]
    policy: BatchingPolicy
    seed: int
    buffer_size: int

    @property
    def shuffle(self) -> bool:
        return getattr(self.policy, "shuffle", True)


@dataclass(frozen=True)
class Mark:
    """Where a window begins, and what it turned out to hold. The same on all ranks."""

    window: int
    cursors: tuple[Cursor, ...]
    first_step: int = 0
    text_checksum: int | None = None
    digest: str | None = None


@dataclass(frozen=True)
class Window:
    """One rank's batches of a window. ``targets`` and ``filtered`` count over all ranks."""

    number: int
    cursors: tuple[Cursor, ...]
    text_checksum: int
    digest: str
    targets: int
    filtered: Counter[str]
    buffer: Buffer = field(repr=False)
    plan: Plan = field(repr=False)
    order: Sequence[int] = field(repr=False)

    def batch(self, step: int, mean_targets: float) -> Batch:
        rows, size, widths = self.plan.batch(self.order[step], 0)
        return self.buffer.examples.collate(PlannedBatch(self.buffer.rows[rows], size, widths), mean_targets)


class _Filled(NamedTuple):
    number: int
    cursors: tuple[Cursor, ...]
    text_checksum: int
    buffer: Buffer
    seed: int
    planner: Planner


def open_windows(stream: Stream, start: Mark, run: Run, *, endless: bool) -> Iterator[Window]:
    """Yield windows from ``start``. The next is tokenized on a thread while this one is trained on.

    The ranks speak only between windows, on the calling thread, where they are all at the same step.
    """
    ahead = prefetch(_fill(stream, start, run.rank, run.world_size, endless=endless), ahead=1)
    while True:
        with run.failing_together():
            filled = next(ahead, None)
        tally = None if filled is None else (filled.text_checksum, filled.planner.steps)
        tallies = run.gather(tally)
        if len({tally and tally[0] for tally in tallies}) > 1:
            raise ValueError(
                "the ranks read different training data: a stream must give the same rows in the same order "
                "on every rank, and is sharded here"
            )
        if filled is None:
            return
        yield _plan_together(stream, filled, max(tally[1] for tally in tallies if tally), run)


def _fill(stream: Stream, start: Mark, rank: int, world_size: int, *, endless: bool) -> Iterator[_Filled]:
    decks = [
        Deck(stream.corpora, number, cursor, seed=stream.seed, shuffle=stream.shuffle)
        for number, cursor in enumerate(start.cursors)
    ]
    per_window = np.multiply(stream.shares, _window_rows(stream, world_size))
    for number in itertools.count(start.window):
        cursors = tuple(deck.cursor for deck in decks)
        # Rounding the running totals lets no corpus fall behind its share.
        quotas = (np.rint(per_window * (number + 1)) - np.rint(per_window * number)).astype(int).tolist()
        deal = _Deal(decks, quotas, rank, world_size)
        if deal.is_empty:
            if not endless:
                return
            if len(decks) == 1:
                decks[0].next_cycle()
            continue
        buffer = stream.tokenize(deal)
        if not deal.rows_for_rank:
            buffer = buffer._replace(rows=buffer.rows[:0], filtered=Counter())
        entropy = np.random.SeedSequence(stream.seed, spawn_key=(cursors[0].cycle, number))
        seed = int(entropy.generate_state(1)[0])
        yield _Filled(number, cursors, deal.checksum, buffer, seed, _planner(stream, buffer, seed))


def _window_rows(stream: Stream, world_size: int) -> int:
    """A mix's window holds a small corpus only once if it can, as the copies of a row would share a batch."""
    rows = max(stream.buffer_size * world_size, len(stream.corpora))
    if len(stream.corpora) == 1:
        return rows
    fewest = min(rows, _SMALLEST_MIXED_BUFFER * world_size)
    for number, share in enumerate(stream.shares):
        deck, quota = Deck(stream.corpora, number, Cursor(0, 0), seed=0, shuffle=False), math.ceil(share * rows)
        if (size := sum(map(len, deck.draw(quota, wrap=False)))) < quota:
            rows = max(int(size / share), fewest)
    return rows


class _Deal:
    """One rank's hands of a window: every ``world_size``-th row. Blocks are let go as they pass."""

    def __init__(self, decks: Sequence[Deck], quotas: Sequence[int], rank: int, world_size: int) -> None:
        wrap = len(decks) > 1
        draws = (deck.draw(quota, wrap=wrap) for deck, quota in zip(decks, quotas, strict=True))
        self._hands = itertools.chain.from_iterable(draws)
        self._first = list(itertools.islice(self._hands, 1))
        self._rank, self._world_size = rank, world_size
        self.is_empty = not self._first
        self.rows_for_rank = self.checksum = 0

    def __iter__(self) -> Iterator[Hand]:
        dealt = 0
        for hand in itertools.chain(self._first, self._hands):
            self.checksum = hand.checksum(self.checksum)
            if mine := hand[(self._rank - dealt) % self._world_size :: self._world_size]:
                self.rows_for_rank += len(mine)
                yield mine
            dealt += len(hand)
        if not self.rows_for_rank:
            yield self._first[0][:1]  # to copy as filler


def _planner(stream: Stream, buffer: Buffer, seed: int, steps: int | None = None) -> Planner:
    lengths, fields = buffer.examples.lengths(buffer.rows), tuple(buffer.examples.fields)
    try:
        return Planner(lengths, stream.policy, seed=seed, fields=fields, keep_all=True, steps=steps)
    except RowTooLong as error:
        row = buffer.rows[error.row]
        corpus = stream.corpora[buffer.corpus_of[row]]
        raise error.at(f"{corpus.name}, row {buffer.numbers[row] % ROW_NUMBERS_PER_FILE}") from None


def _plan_together(stream: Stream, filled: _Filled, steps: int, run: Run) -> Window:
    buffer = filled.buffer
    planner = filled.planner if filled.planner.steps == steps else _planner(stream, buffer, filled.seed, steps)
    plan = planner.plan(0)
    counts = np.zeros((steps, len(stream.corpora)), dtype=np.int64)
    for step in range(steps):
        corpus_of = buffer.corpus_of[buffer.rows[plan.batch(step, 0).rows]]
        counts[step] = np.bincount(corpus_of, minlength=len(stream.corpora))
    mine = plan.digest, buffer.examples.count_targets(buffer.rows), buffer.filtered, counts
    digests, targets, filtered, all_counts = zip(*run.gather(mine), strict=True)
    return Window(
        number=filled.number,
        cursors=filled.cursors,
        text_checksum=filled.text_checksum,
        digest=xxhash.xxh3_64_hexdigest("".join(digests).encode()),
        targets=sum(targets),
        filtered=sum(filtered, Counter()),
        buffer=buffer,
        plan=plan,
        order=_even_order(np.sum(all_counts, axis=0)) if len(stream.corpora) > 1 else range(steps),
    )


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
