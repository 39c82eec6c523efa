"""Deals the batches that are left of a stream's buffer out to another number of ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_text_buckets.store.ragged import Array

FILLER = -1


class Handover(NamedTuple):
    """From this step of a buffer on, there are so many ranks."""

    step: int
    world_size: int


def hand_over(has_rows: Array, handovers: Sequence[Handover]) -> tuple[int, Array]:
    """The step of the last handover, and each rank's batches from there on, as ``[ranks, steps]``.

    ``has_rows[share, step]`` describes the batches as they were planned, and a batch is its flat index in that. The
    batches stay as they are, and a rank takes a run of them, so that it needs few of the shares.
    """
    first, batches = 0, np.where(has_rows, np.arange(has_rows.size).reshape(has_rows.shape), FILLER)
    for step, world_size in handovers:
        done = min(step - first, batches.shape[1])
        left = batches[:, done:][batches[:, done:] != FILLER]
        first, batches = first + done, np.full((world_size, -(-len(left) // world_size)), FILLER)
        for rank, own in enumerate(np.array_split(left, world_size)):
            batches[rank, : len(own)] = own
    return first, batches
