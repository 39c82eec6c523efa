"""Batches of a corpus that is read as training goes."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lightning_text_buckets.batching import describe_policy, worst_batches
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.common.states import refuse_other_batches
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.buffers import Buffer, BufferStart, Stream, read_buffers
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.loading.feed import Feed, Position, Run
from lightning_text_buckets.loading.prefetch import prefetch_batches
from lightning_text_buckets.loading.stream_reader import Cursor
from lightning_text_buckets.store.table import describe_counts

log = logging.getLogger(__name__)

# A checkpoint is behind the reading by the batches of one optimizer step, which may span several small buffers.
_STARTS_KEPT = 64


class StreamedFeed(Feed):
    """An epoch is one pass over the stream or, with ``steps_per_epoch``, that many steps of an endless one.

    Attributes:
        tokens_lost: What the limits have cut off in one pass, or in as much of it as has been read.
    """

    def __init__(self, stream: Stream, collator: Collator, run: Run, *, steps_per_epoch: int | None) -> None:
        super().__init__(stream, run, training=True)
        self._stream, self._collator, self._steps_per_epoch = stream, collator, steps_per_epoch
        self._mean_weight: float | None = None
        self.tokens_lost = 0
        self._starts: tuple[BufferStart, ...] = ()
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
            yield from self._read(self._start_before(start), first)
            return
        if self._open is None or self._open[0] > first:
            self._open = first, self._read(self._start_before(start), first)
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
        for buffer in read_buffers(self._stream, self._start_of_cycle(0), self.run, endless=True):
            yield from self._gather(buffer, 0)

    def worst_batches(self) -> list[Batch]:
        """This rank's worst in the first buffer, which is all that a stream knows."""
        buffer = next(read_buffers(self._stream, self._start_of_cycle(0), self.run, endless=True))
        # Every rank takes the worst steps of all, since a model may make the ranks wait for each other.
        steps = set().union(*self.run.gather({step for step, _ in worst_batches(buffer.plan)}))
        mean_weight = self._first_mean_weight(buffer)
        return [self._collate(buffer, step, mean_weight) for step in sorted(steps)]

    def state_at(self, position: Position) -> dict[str, Any]:
        start = plain(asdict(self._start_before(position)))
        start["window"] = start.pop("number")  # as the stored format calls it
        state = {name: start.pop(name) for name in ("text_digest", "tokens_lost")}
        state |= {"mean_targets": self._mean_weight, "mark": start}
        return position._asdict() | {"settings": self._settings()} | state

    def restore(self, state: dict[str, Any]) -> Position:
        now, saved = self._settings(), state["settings"]
        if changes := [f"{name}={saved[name]} (now {now[name]})" for name in now if saved[name] != now[name]]:
            raise ValueError(
                f"A stream resumes only as it was saved, and this one had {', '.join(changes)}. Restore that, "
                "or load the weights alone (load_from_checkpoint) and start a new run."
            )
        mark = state["mark"]
        cursors = tuple(Cursor(*cursor) for cursor in mark["cursors"])
        start = BufferStart(mark["window"], cursors, mark["first_step"], mark["digest"], state.get("text_digest"))
        self._starts = (replace(start, tokens_lost=state.get("tokens_lost", 0)),)
        self._mean_weight = state["mean_targets"]
        self._open = None
        return Position(state["epoch"], state["step"])

    def _settings(self) -> dict[str, Any]:
        return {
            "world_size": self.run.world_size,
            "batching": describe_policy(self._stream.policy),
            "seed": self._stream.seed,
            "buffer_size": self._stream.buffer_size,
            "steps_per_epoch": self._steps_per_epoch,
        }

    def _stream_step(self, position: Position) -> int:
        return position.epoch * (self._steps_per_epoch or 0) + position.step

    def _start_of_cycle(self, cycle: int) -> BufferStart:
        return BufferStart(0, (Cursor(cycle, 0),) * len(self._stream.corpora))

    def _start_before(self, position: Position) -> BufferStart:
        endless = self._steps_per_epoch is not None
        for start in reversed(self._starts):
            same_pass = endless or start.cursors[0].cycle == position.epoch
            if same_pass and start.first_step <= self._stream_step(position):
                return start
        return self._start_of_cycle(0 if endless else position.epoch)

    def _read(self, start: BufferStart, first_step: int) -> Iterator[Batch]:
        step, filtered, lost = start.first_step, Counter[str](), start.tokens_lost
        is_first = True
        for buffer in read_buffers(self._stream, start, self.run, endless=self._steps_per_epoch is not None):
            if is_first and not _is_as_saved(buffer.start, start):
                step = first_step
            is_first = False
            self._starts = (*self._starts[-_STARTS_KEPT:], replace(buffer.start, first_step=step, tokens_lost=lost))
            filtered, lost = filtered + buffer.filtered, lost + buffer.tokens_lost
            self.tokens_lost = max(self.tokens_lost, lost)
            # After buffers 1, 2, 4, 8, ...: an endless stream has no last one after which to report.
            if buffer.filtered and (buffer.start.number + 1).bit_count() == 1:
                self._log(filtered)
            yield from self._gather(buffer, max(first_step - step, 0))
            step += buffer.plan.steps
        if is_first and start.digest is not None:  # the stream now ends before the saved buffer
            raise _stream_changed()
        if filtered:
            self._log(filtered)

    def _gather(self, buffer: Buffer, first_step: int) -> Iterator[Batch]:
        mean_weight, steps = self._first_mean_weight(buffer), range(first_step, buffer.plan.steps)
        return prefetch_batches((self._collate(buffer, step, mean_weight) for step in steps), pin=self.run.pins)

    def _collate(self, buffer: Buffer, step: int, mean_weight: float) -> Batch:
        """A row's epoch is the number of times that its corpus had been read when the buffer began."""
        cycles = np.array([cursor.cycle for cursor in buffer.start.cursors])
        return self._collator.collate(buffer.table, buffer.plan.batch(step, 0), mean_weight, cycles)

    def _first_mean_weight(self, buffer: Buffer) -> float:
        """The weight of an average batch of the first buffer. It never changes, so that all rows weigh the same."""
        if self._mean_weight is None:
            if not buffer.weight:
                reasons = describe_counts(buffer.filtered) or "train_fraction or weight= took all; raise buffer_size"
                raise ValueError(f"the filters leave none of the stream's first rows: {reasons}")
            self._mean_weight = buffer.weight / (buffer.plan.steps * self.run.world_size)
        return self._mean_weight

    def _log(self, filtered: Counter[str]) -> None:
        if self.run.rank == 0:
            log.warning("train, so far: %s", describe_counts(filtered))


def _is_as_saved(found: BufferStart, saved: BufferStart) -> bool:
    if saved.text_digest not in (None, found.text_digest):
        raise _stream_changed()
    if saved.digest not in (None, found.digest):
        refuse_other_batches("the stream", "the current buffer", text_may_differ=saved.text_digest is None)
        return False
    return True


def _stream_changed() -> ValueError:
    return ValueError(
        "The training stream has changed since this position in it was saved. Restore its files, or load "
        "the weights alone (load_from_checkpoint) and start a new run."
    )
