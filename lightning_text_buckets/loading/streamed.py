"""Batches of a corpus that is read as training goes."""

import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lightning_text_buckets.batching import describe_policy, worst_batches
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.dealing import Cursor
from lightning_text_buckets.loading.feed import Feed, Position, Run
from lightning_text_buckets.loading.prefetch import prefetch_batches
from lightning_text_buckets.loading.windows import Mark, Stream, Window, open_windows

log = logging.getLogger(__name__)

# A checkpoint lags the reading by the batches of one optimizer step, which may span several small windows.
MARKS_KEPT = 64


class StreamedFeed(Feed):
    """An epoch is one pass over the stream or, with ``steps_per_epoch``, that many steps of an endless one."""

    def __init__(self, stream: Stream, run: Run, *, steps_per_epoch: int | None) -> None:
        super().__init__(run, training=True)
        self._stream = stream
        self._steps_per_epoch = steps_per_epoch
        self._mean_targets: float | None = None
        self._marks: tuple[Mark, ...] = ()
        # An endless stream stays open between epochs: the next step, and the batches from there on.
        self._open: tuple[int, Iterator[Batch]] | None = None

    @property
    def rows(self) -> Stream:
        return self._stream

    def __len__(self) -> int:
        if self._steps_per_epoch is None:
            raise TypeError("a stream has no length unless steps_per_epoch is given")
        return self._steps_per_epoch

    def __bool__(self) -> bool:
        return True

    def batches(self, start: Position) -> Iterator[Batch]:
        first = self._stream_step(start)
        if self._steps_per_epoch is None:
            yield from self._read(self._mark_before(start), first)
            return
        if self._open is None or self._open[0] > first:
            self._open = first, self._read(self._mark_before(start), first)
        step, batches = self._open
        end = first - start.step + self._steps_per_epoch
        for batch in itertools.islice(batches, first - step, end - step):
            first += 1
            self._open = first, batches
            yield batch

    def rehearsal(self) -> Iterator[Batch]:
        for window in open_windows(self._stream, self._origin(0), self.run, endless=True):
            yield from self._gather(window, 0)

    def worst_batches(self) -> list[Batch]:
        """This rank's worst in the first window, which is all that a stream knows."""
        window = next(open_windows(self._stream, self._origin(0), self.run, endless=True))
        steps = {step for step, _ in worst_batches(window.plan)}
        # Every rank runs as many as the others, in case the model makes them meet.
        steps = set().union(*self.run.gather(steps))
        return [window.batch(window.order.index(step), self._divisor(window)) for step in sorted(steps)]

    def state_at(self, position: Position) -> dict[str, Any]:
        mark = self._mark_before(position)
        return {
            "epoch": position.epoch,
            "step": position.step,
            "settings": self._settings(),
            "mean_targets": self._mean_targets,
            "mark": asdict(mark) | {"cursors": [list(cursor) for cursor in mark.cursors]},
        }

    def restore(self, state: dict[str, Any]) -> Position:
        now, saved = self._settings(), state["settings"]
        if changes := [f"{name}={saved[name]} (now {now[name]})" for name in now if saved[name] != now[name]]:
            raise ValueError(
                f"A stream resumes only as it was saved, and this one had {', '.join(changes)}. Restore that, "
                "or load the weights alone (load_from_checkpoint) and start a new run."
            )
        cursors = tuple(Cursor(*cursor) for cursor in state["mark"]["cursors"])
        self._marks = (Mark(**state["mark"] | {"cursors": cursors}),)
        self._mean_targets = state["mean_targets"]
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

    def _origin(self, cycle: int) -> Mark:
        return Mark(window=0, cursors=(Cursor(cycle, 0),) * len(self._stream.corpora))

    def _mark_before(self, position: Position) -> Mark:
        endless = self._steps_per_epoch is not None
        for mark in reversed(self._marks):
            same_pass = endless or mark.cursors[0].cycle == position.epoch
            if same_pass and mark.first_step <= self._stream_step(position):
                return mark
        return self._origin(0 if endless else position.epoch)

    def _read(self, start: Mark, first_step: int) -> Iterator[Batch]:
        step, filtered = start.first_step, Counter[str]()
        for window in open_windows(self._stream, start, self.run, endless=self._steps_per_epoch is not None):
            if window.number == start.window and not _is_as_saved(window, start):
                step = first_step
            mark = Mark(window.number, window.cursors, step, window.text_checksum, window.digest)
            self._marks = (*self._marks[-MARKS_KEPT:], mark)
            filtered += window.filtered
            # Windows 1, 2, 4, 8, ...: an endless stream has no last one after which to report.
            if window.filtered and (window.number + 1).bit_count() == 1:
                self._log(filtered)
            yield from self._gather(window, max(first_step - step, 0))
            step += len(window.order)
        if filtered:
            self._log(filtered)

    def _gather(self, window: Window, skip: int) -> Iterator[Batch]:
        mean_targets = self._divisor(window)
        batches = (window.batch(step, mean_targets) for step in range(skip, len(window.order)))
        return prefetch_batches(batches, pin=self.run.pins)

    def _divisor(self, window: Window) -> float:
        """The first window's mean targets per batch, kept for good so that all rows weigh the same."""
        if self._mean_targets is None:
            if not window.targets:
                raise ValueError(f"the filters leave none of the stream's first rows: {_counts(window.filtered)}")
            self._mean_targets = window.targets / (len(window.order) * self.run.world_size)
        return self._mean_targets

    def _log(self, filtered: Counter[str]) -> None:
        if self.run.rank == 0:
            log.warning("train, so far: %s", _counts(filtered))


def _counts(filtered: Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in filtered.items())


def _is_as_saved(window: Window, mark: Mark) -> bool:
    if mark.text_checksum not in (None, window.text_checksum):
        raise ValueError(
            "The training stream has changed since this position in it was saved. Restore its files, or load "
            "the weights alone (load_from_checkpoint) and start a new run."
        )
    if mark.digest not in (None, window.digest):
        warnings.warn(
            "The stream's batches are not those that the checkpoint was saved with (another release of "
            "lightning-text-buckets or NumPy plans differently), so the current buffer starts again.",
            stacklevel=2,
        )
        return False
    return True
