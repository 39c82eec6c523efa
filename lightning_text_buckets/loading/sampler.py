"""Length-aware batches for any map-style dataset, without Lightning."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike
from torch.serialization import add_safe_globals
from torch.utils.data import Sampler

from lightning_text_buckets.batching import BatchingPolicy, Packed, PackedLayout, Plan, Planner, describe_policy
from lightning_text_buckets.batching.description import BUILT_IN
from lightning_text_buckets.common.states import check_version, refuse_other_batches
from lightning_text_buckets.loading.feed import Run

STATE_VERSION = 1

add_safe_globals(list(BUILT_IN.values()))  # a model may keep its sampler's policy as a hyperparameter


class LengthBatchSampler(Sampler[list[int]]):
    """A ``batch_sampler`` that yields one rank's batches as lists of row numbers.

    Every rank takes the same number of steps in every epoch, and together they see each row once. Call
    :meth:`set_epoch` before each epoch for new batches.

    Where rows are too few to give this rank a batch, it is given the shortest row as filler;
    :meth:`is_filler` tells. Static shapes need the masks of a DataModule, and are not filled here.

    Under ``Packed``, a batch lists its rows sequence by sequence. The collate function must lay them end to end, as
    ``layout.split(lengths)`` says. Padding each row instead would exceed the budget.

    Args:
        lengths: ``[rows]`` or ``[rows, fields]``.
        batching: The policy, such as ``MaxTokens(4096)``. It names fields by position.
        rank, world_size: This process, and the number that share the rows. By default they are those of the
            process group, even one that starts later, or else 0 and 1.
        seed: With the epoch, decides the batches. It must be the same on every rank.
        shuffle: If false, every epoch has the same batches in the same order.

    Attributes:
        layout: Under ``Packed``, the width and the most sequences of a batch. Otherwise None.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batching: BatchingPolicy,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        self._rank, self._world_size = rank, world_size
        self._lengths, self._batching, self._seed, self._shuffle = np.asarray(lengths), batching, seed, shuffle
        self._last_planner: Planner | None = None
        self._planned: tuple[int, Planner, Plan] | None = None
        self._iterator = _EpochIterator(self, epoch=0, step=0)
        len(self)  # a row that cannot fit is found now
        if rank is not None and world_size is not None:
            _check_rank(rank, world_size)
        self.layout: PackedLayout | None = batching.layout(self._lengths) if isinstance(batching, Packed) else None
        self._lengths_digest = xxhash.xxh3_64_hexdigest(np.ascontiguousarray(self._lengths, dtype=np.int32).data)

    @property
    def world_size(self) -> int:
        return Run().world_size if self._world_size is None else self._world_size

    @property
    def rank(self) -> int:
        if self._rank is not None:
            return _check_rank(self._rank, self.world_size)
        if self.world_size not in (1, Run().world_size) and Run().world_size > 1:
            raise ValueError(f"world_size={self.world_size} is not the process group's size, so pass rank= too")
        return Run().rank if self.world_size > 1 else 0

    @property
    def epoch(self) -> int:
        return self._iterator.epoch

    @property
    def sampler(self) -> "LengthBatchSampler":
        """Itself. This is where a Trainer looks for ``set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. A restored position survives the choice of its own epoch."""
        if self._iterator.started:
            self._iterator = _EpochIterator(self, epoch=int(epoch), step=0)
        elif epoch != self.epoch:  # in place, since Lightning calls iter() first
            self._iterator.epoch, self._iterator.step = int(epoch), 0
        self._iterator.chosen = True

    def is_filler(self, step: int) -> bool:
        """Whether this rank's batch at ``step`` of the current epoch is filler, whose loss must count 0."""
        return not len(self._plan(self.epoch).batch(step, self.rank).rows)

    def __len__(self) -> int:
        return self._planner.steps

    def __iter__(self) -> Iterator[list[int]]:
        if self._iterator.started:
            self._iterator = _EpochIterator(self, epoch=self.epoch, step=0)
        return self._iterator

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, in plain values that are the same on all ranks."""
        epoch, step = self._iterator.epoch, self._iterator.step
        position = {"epoch": epoch, "step": step, "digest": self._plan(epoch).digest}
        return {"version": STATE_VERSION, **self._settings, **position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        check_version(state_dict, STATE_VERSION, "sampler state")
        if changed := [name for name, value in self._settings.items() if state_dict[name] != value]:
            raise ValueError(
                f"the sampler's state was saved with other {' and '.join(changed)}: build the sampler as "
                f"it was, or skip the state and call set_epoch({state_dict['epoch']}) to start that epoch again"
            )
        epoch, step = state_dict["epoch"], state_dict["step"]
        if self._iterator.chosen and not self._iterator.started and self.epoch > epoch and step == len(self):
            # StatefulDataLoader restores inside iter(), after the loop has chosen the epoch to follow.
            self._iterator = _EpochIterator(self, epoch=self.epoch, step=0)
            return
        if 0 < step < len(self) and self._plan(epoch).digest != state_dict["digest"]:
            refuse_other_batches(f"epoch {epoch}", "that epoch")
            step = 0
        self._iterator = _EpochIterator(self, epoch=epoch, step=step)

    @property
    def _settings(self) -> dict[str, Any]:
        return {
            "lengths": self._lengths_digest,
            "batching": describe_policy(self._batching),
            "world_size": self.world_size,
            "seed": int(self._seed),
            "shuffle": self._shuffle,
        }

    @property
    def _planner(self) -> Planner:
        if self._last_planner is None or self._last_planner.world_size != self.world_size:
            options: dict[str, Any] = {"world_size": self.world_size, "seed": self._seed, "shuffle": self._shuffle}
            self._last_planner = Planner(self._lengths, self._batching, **options)
        return self._last_planner

    def _plan(self, epoch: int) -> Plan:
        planner = self._planner
        if self._planned is None or self._planned[0] != epoch or self._planned[1] is not planner:
            self._planned = epoch, planner, planner.plan(epoch)
        return self._planned[2]

    def _batch(self, epoch: int, step: int) -> list[int]:
        rows = self._plan(epoch).batch(step, self.rank).rows
        if len(rows):
            return rows.tolist()
        return [int(self._lengths.reshape(len(self._lengths), -1).max(axis=1).argmin())]


def _check_rank(rank: int, world_size: int) -> int:
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1 = {world_size - 1}, got {rank}")
    return rank


class _EpochIterator(Iterator[list[int]]):
    """A pass over one epoch. Making one consumes nothing, as loaders call ``iter()`` more than once."""

    def __init__(self, sampler: LengthBatchSampler, *, epoch: int, step: int) -> None:
        self._sampler = sampler
        self.epoch = epoch
        self.step = step
        self.started = False
        self.chosen = False

    def __next__(self) -> list[int]:
        self.started = True
        if self.step >= len(self._sampler):
            raise StopIteration
        self.step += 1
        return self._sampler._batch(self.epoch, self.step - 1)
