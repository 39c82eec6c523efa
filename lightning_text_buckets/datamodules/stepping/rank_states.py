"""Keeps each rank's random generators and logged sums in a checkpoint, as they were at the place where it resumes."""

import io
import logging
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from lightning_text_buckets.datamodules.lightning_state import Progress, TrainerRun
from lightning_text_buckets.datamodules.stepping.logged_means import EpochMeans, to_plain
from lightning_text_buckets.loading.generators import read_generators, seed_generators, write_generators

log = logging.getLogger(__name__)

_PATIENCE = timedelta(seconds=10)

# The state of each process, or None for one that did not save.
Saved = list[dict[str, Any] | None]


class RankStates:
    """A resume runs some things again, so the state is marked before each of those.

    They are an epoch's first hooks, the batches of an optimizer step, and a validation. A mark goes by the number of
    batches before it.
    """

    def __init__(self, run: TrainerRun, means: EpochMeans) -> None:
        self._run, self._means = run, means
        self._marks: dict[int, dict[str, Any]] = {}
        self._before_validation: dict[str, Any] | None = None

    def mark(self, batches: int) -> None:
        self._marks = {batches: self._read()}

    def mark_validation(self, batches: int) -> None:
        self._before_validation = self._read()
        self._marks.pop(batches, None)

    def mark_end(self, batches: int) -> None:
        """What a program draws between ``fit`` and ``save_checkpoint`` is no part of the run."""
        self._marks.setdefault(batches, self._read())

    def restore(self, saved: Saved, batches: int, *, in_epoch: bool) -> None:
        """Give each process its own generators back, or else new ones that no other rank has or had."""
        run, device = self._run, self._run.trainer.strategy.root_device
        own = saved[run.trainer.global_rank] if len(saved) == run.processes else None
        origin = next(filter(None, saved), None) or self._read()
        digest = xxhash.xxh3_64_hexdigest(origin["cpu"].numpy().tobytes())
        seed_generators(f"{digest} {batches} {run.rank} {run.world_size}", device)
        if own is not None:
            write_generators(own, device)
        self._means.resume(each["means"] for each in saved if each and in_epoch)

    def collect(self, progress: Progress) -> Saved:
        """The states of all processes, on the first, which writes the checkpoint."""
        if progress.validation_pending and self._run.trainer.validating:
            own = self._before_validation
        else:
            own = self._marks.get(progress.batches)
        own = own or self._read()
        own = own | {"means": to_plain(own["means"])}
        if self._run.processes == 1 or not dist.is_initialized():
            return [own]
        return _send_to_first(own, progress.batches)

    def _read(self) -> dict[str, Any]:
        return read_generators(self._run.trainer.strategy.root_device) | {"means": self._means.of_training()}


def _send_to_first(own: dict[str, Any], batches: int) -> Saved:
    """Through the group's store. A collective would never end where one rank saves alone, as after an error."""
    store = dist.distributed_c10d._get_default_store()
    keys = [f"ltb_rank_states/{batches}/{rank}" for rank in range(dist.get_world_size())]
    saved: Saved = [None] * len(keys)
    saved[dist.get_rank()] = own
    try:
        if dist.get_rank():
            torch.save(own, file := io.BytesIO())
            store.set(keys[dist.get_rank()], file.getvalue())  # type: ignore[arg-type]
            return saved
        store.wait(keys[1:], _PATIENCE)
        for rank, key in enumerate(keys[1:], 1):
            saved[rank] = torch.load(io.BytesIO(store.get(key)), weights_only=True)
            store.delete_key(key)
    except RuntimeError:
        log.warning("Not all ranks are saving this checkpoint, so on resume the others get new random generators.")
    return saved
