"""Batches of a corpus that is read as training goes."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_text_buckets.batching import describe_policy, worst_batches
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.buffers import Buffer, Buffers
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.loading.feed import Feed, Position, Run
from lightning_text_buckets.loading.lanes import Cursor
from lightning_text_buckets.loading.prefetch import prefetch_batches
from lightning_text_buckets.loading.shares import BufferStart, Stream
from lightning_text_buckets.store.table import describe_counts

log = logging.getLogger(__name__)

# A checkpoint is behind the reading by the batches of one optimizer step, which may span several small buffers.
_STARTS_KEPT = 64
_STEPS_BACK = 64  # a bare loader saves where it is, and is then taken back to the last optimizer step


class StreamedFeed(Feed):
    """An epoch is one pass over the stream or, with ``steps_per_epoch``, that many steps of an endless one.

    Attributes:
        tokens_lost: What the limits have cut off in one pass, or in as much of it as has been read.
    """

    def __init__(
        self,
        stream: Stream,
        collator: Collator,
        run: Run,
        *,
        steps_per_epoch: int | None,
        migrate: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> None:
        """``migrate`` translates a state of any release, which a bare loader is given without its DataModule."""
        super().__init__(stream, run, training=True)
        self._stream, self._collator, self._steps_per_epoch, self._migrate = stream, collator, steps_per_epoch, migrate
        self._mean_weight: float | None = None
        self.tokens_lost = 0
        self._starts: tuple[BufferStart, ...] = ()
        self._world_sizes: frozenset[int] = frozenset()  # all that the stream has been read with
        # An endless stream stays open between epochs: the next step, and the batches from there on.
        self._open: tuple[int, Iterator[Batch]] | None = None

    def __len__(self) -> int:
        if self._steps_per_epoch is None:
            raise TypeError("a stream has no length unless steps_per_epoch is given")
        return self._steps_per_epoch

    def __bool__(self) -> bool:
        return True

    def batches(self, start: Position) -> Iterator[Batch]:
        first = self._stream_step(start)
        if self._steps_per_epoch is None:
            yield from self._read(start)
            return
        if self._open is None or self._open[0] > first:
            self._open = first, self._read(start)
        stream_step, batches = self._open
        for wanted, step in enumerate(range(start.step, self._steps_per_epoch), first):
            try:
                batch = next(itertools.islice(batches, wanted - stream_step, None))
            except BaseException:
                # An error ends the generator, so the next pass opens the stream again at this very step.
                self._open, self.next = None, Position(start.epoch, step)
                raise
            stream_step = wanted + 1
            self._open = stream_step, batches
            yield batch

    def transform_key(self, position: Position) -> str | None:
        """Lightning reads a loader of unknown length a batch ahead, so a resume would draw in another order."""
        return (
            None if self._steps_per_epoch else f"{self._stream.seed} {self.run.rank} {position.epoch} {position.step}"
        )

    def trial_batches(self) -> Iterator[Batch]:
        for buffer in self._from_the_start():
            yield from self._gather(buffer, 0)

    def worst_batches(self) -> list[Batch]:
        """This rank's worst in the first buffer, which is all that a stream knows."""
        buffer = next(self._from_the_start())
        mean_weight, (_, plan, _) = self._first_mean_weight(buffer), buffer.batches[0]
        # Every rank takes the worst steps of all, since a model may make the ranks wait for each other.
        steps = set().union(*self.run.gather({step for step, _ in worst_batches(plan)}))
        return [self._collate(buffer, step, mean_weight) for step in sorted(steps)]

    def state_at(self, position: Position) -> dict[str, Any]:
        starts, earliest = self._starts_before(position), self._stream_step(position) - _STEPS_BACK
        first = max((at for at, start in enumerate(starts) if start.first_step <= earliest), default=0)
        return position._asdict() | {
            "settings": self._settings(),
            "sharded": self._stream.sharded,
            "world_sizes": sorted(self._world_sizes),
            "mean_weight": self._mean_weight,
            "buffers": [plain(vars(start)) for start in starts[first:]],
        }

    def restore(self, state: dict[str, Any]) -> Position:
        state = self._migrate(state)
        now, saved = self._settings(), state["settings"]
        if changes := [f"{name}={saved[name]} (now {now[name]})" for name in now if saved[name] != now[name]]:
            raise ValueError(
                f"A stream resumes only as it was saved, and this one had {', '.join(changes)}. Restore that, "
                "or load the weights alone (load_from_checkpoint) and start a new run."
            )
        self._stream = replace(self._stream, sharded=state["sharded"])
        self._starts = tuple(map(BufferStart.from_state, state["buffers"]))
        self._world_sizes, self._mean_weight = frozenset(state["world_sizes"]), state["mean_weight"]
        self._open = None
        return Position(state["epoch"], state["step"])

    def _settings(self) -> dict[str, Any]:
        return {
            "batching": describe_policy(self._stream.policy),
            "seed": self._stream.seed,
            "buffer_size": self._stream.buffer_size,
            "steps_per_epoch": self._steps_per_epoch,
        }

    def _stream_step(self, position: Position) -> int:
        return position.epoch * (self._steps_per_epoch or 0) + position.step

    def _start_of_cycle(self, cycle: int) -> BufferStart:
        return BufferStart((Cursor(cycle),) * len(self._stream.corpora))

    def _from_the_start(self) -> Iterator[Buffer]:
        return Buffers(self._stream, self.run, endless=True).read(self._start_of_cycle(0), 0)

    def _starts_before(self, position: Position) -> list[BufferStart]:
        """The buffers of its pass that are known to begin no later. A pass that has not begun may have other files."""
        endless, step = self._steps_per_epoch is not None, self._stream_step(position)
        same_pass = (start for start in self._starts if endless or start.cursors[0].cycle == position.epoch)
        return [start for start in same_pass if start.first_step <= step and step]

    def _read(self, position: Position) -> Iterator[Batch]:
        endless, first_step = self._steps_per_epoch is not None, self._stream_step(position)
        starts, self._world_sizes = self._starts_before(position), self._world_sizes | {self.run.world_size}
        if position.step and not starts and len(self._world_sizes) > 1:
            raise ValueError(
                f"The stream has been read on different numbers of ranks, so it cannot go back to batch "
                f"{position.step} of epoch {position.epoch}. Resume with the ranks that saved it, or pass the "
                "DataModule itself in the run that saves and in the one that resumes: trainer.fit(model, data, ...)."
            )
        start, filtered = (
            starts[-1] if starts else self._start_of_cycle(0 if endless else position.epoch),
            Counter[str](),
        )
        for buffer in Buffers(self._stream, self.run, endless=endless).read(start, first_step):
            starts = [each for each in starts[-_STARTS_KEPT:] if each.first_step < buffer.start.first_step]
            starts.append(buffer.start)
            self._starts, filtered = tuple(starts), filtered + buffer.filtered
            self.tokens_lost = max(self.tokens_lost, buffer.start.tokens_lost + buffer.tokens_lost)
            # After buffers 1, 2, 4, 8, ...: an endless stream has no last one after which to report.
            if buffer.filtered and (buffer.start.number + 1).bit_count() == 1:
                self._log(filtered)
            yield from self._gather(buffer, first_step)
        if filtered:
            self._log(filtered)

    def _gather(self, buffer: Buffer, first_step: int) -> Iterator[Batch]:
        mean_weight = self._first_mean_weight(buffer)
        steps = range(max(first_step, buffer.end_step - len(buffer.batches)), buffer.end_step)
        return prefetch_batches((self._collate(buffer, step, mean_weight) for step in steps), pin=self.run.pins)

    def _collate(self, buffer: Buffer, step: int, mean_weight: float) -> Batch:
        """A row's epoch is the number of times that its corpus had been read when the buffer began."""
        cycles = np.array([cursor.cycle for cursor in buffer.start.cursors])
        return self._collator.collate(*buffer.batch(step), mean_weight, cycles)

    def _first_mean_weight(self, buffer: Buffer) -> float:
        """The weight of an average batch of the first buffer. It never changes, so that all rows weigh the same."""
        if self._mean_weight is None:
            if not buffer.weight:
                reasons = describe_counts(buffer.filtered) or "train_fraction or weight= took all; raise buffer_size"
                raise ValueError(f"the filters leave none of the stream's first rows: {reasons}")
            self._mean_weight = buffer.weight / (len(buffer.batches) * self.run.world_size)
        return self._mean_weight

    def _log(self, filtered: Counter[str]) -> None:
        if self.run.rank == 0:
            log.warning("train, so far: %s", describe_counts(filtered))
