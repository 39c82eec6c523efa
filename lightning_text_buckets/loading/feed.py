"""What a loader draws its batches from, and what that needs to know about the run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_text_buckets.loading.batch import Batch

T = TypeVar("T")


class OtherRankFailed(RuntimeError):
    """Raised on the ranks that could read their data, when one could not."""


class Position(NamedTuple):
    """The next batch to train on."""

    epoch: int
    step: int


class Run:
    """The process that consumes a loader: its rank, its peers and its device.

    This one serves plain PyTorch; the DataModules have another that asks the Trainer. Every answer is
    given when it is needed, since a loader may be made before the process group is.

    A rank is one share of the data. Under tensor parallelism, several processes have the same rank.
    """

    @property
    def rank(self) -> int:
        return dist.get_rank() if _in_group() else 0

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if _in_group() else 1

    @property
    def processes(self) -> int:
        return self.world_size

    @property
    def pins(self) -> bool:
        # Pinning starts CUDA, and so does asking if it is available. A process that is forked later could not use it.
        return torch.cuda.is_initialized()

    def gather(self, value: T) -> list[T]:
        """Exchange a small value with all other ranks, and return one for each rank."""
        if self.world_size == 1:
            return [value]
        by_rank = dict(reversed(self.gather_from_processes((self.rank, value))))
        return [by_rank[rank] for rank in sorted(by_rank)]

    def gather_from_processes(self, value: T) -> list[T]:
        """Exchange a small value with all other processes, and return one for each."""
        if self.processes == 1:
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    @contextmanager
    def failing_together(self, task: str = "read its data") -> Iterator[None]:
        """Raise in every process if the block raises on any, so that none is left waiting for it."""
        try:
            yield
        except Exception as error:
            self.gather_from_processes(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather_from_processes("")):
            if failure:
                raise OtherRankFailed(f"rank {rank} could not {task}: {failure}")

    def start(self) -> Position | None:
        """Where the next pass over the training data begins, or None to let the loader count."""
        return None

    def on_iter(self, loader: Any) -> None:
        """Called by ``iter()`` of a loader."""

    def adapt(self, batch: Batch) -> Batch:
        """The batch with the keys that its consumer needs, where that is known."""
        return batch

    def on_epoch_start(self) -> None:
        """Called through ``set_epoch`` of the training loader's sampler."""

    def on_next_batch(self) -> None:
        """Called whenever the training loader is asked for a further batch."""


class LoneRun(Run):
    """A process that takes all the rows, even if it is one of a group."""

    rank = 0
    world_size = 1


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Feed(DistributedSampler[Any], SequentialSampler, ABC):
    """One rank's batches, for any epoch and from any step. It is its loader's ``sampler``.

    Nothing of the two base classes is used. They are there for Lightning, which would shard any other sampler a
    second time, and replace it under ``overfit_batches``.

    Attributes:
        dataset: The loader's ``dataset``. Its length, where it has one, is that of an epoch in rows.
        next: Where the next pass begins.
        reached: The position after the last batch that its loader handed out, until another position is chosen.
    """

    def __init__(self, dataset: Any, run: Run, *, training: bool) -> None:
        self.dataset = dataset
        self.run = run
        self.training = training
        self.next = Position(0, 0)
        self.reached: Position | None = None
        self.epoch_is_set = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. A loader on which this is never called goes on to the next by itself."""
        self.epoch_is_set, self.reached = True, None
        if self.training:
            self.run.on_epoch_start()
            if epoch != self.next.epoch:
                self.next = Position(epoch, 0)

    def start(self) -> Position:
        """Where a pass that starts now begins."""
        return (self.run.start() or self.next) if self.training else Position(0, 0)

    def __iter__(self) -> Iterator[list[int]]:  # type: ignore[override]
        return (batch.indices.tolist() for batch in self.batches(self.start()))

    @abstractmethod
    def __len__(self) -> int:
        """Steps in an epoch, the same for every rank and epoch. Raises ``TypeError`` where unknown."""

    @abstractmethod
    def batches(self, start: Position) -> Iterator[Batch]:
        """Yield this rank's batches from ``start`` to the end of that epoch."""

    @abstractmethod
    def trial_batches(self) -> Iterator[Batch]:
        """Yield batches without end from the start of training, without changing the feed's position."""

    @abstractmethod
    def worst_batches(self) -> list[Batch]:
        """The batches, of any rank, most likely to run out of memory."""

    @abstractmethod
    def state_at(self, position: Position) -> dict[str, Any]:
        """Plain values, the same on all ranks, from which :meth:`restore` goes on at ``position``."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> Position:
        """Make ready to go on from a saved state, and return the position under today's settings."""

    def transform_key(self, position: Position) -> str | None:
        """What to seed a transform from, if it cannot draw from the generators that the model draws from."""
        return None

    def earliest_step(self, epoch: int) -> int:
        """The first step of ``epoch`` that this feed can go back to."""
        return 0
