"""Runs slow loading on worker processes, in order.

The processes are a ``DataLoader``'s. Those of torchdata's ``ParallelMapper`` are not watched, so one that was killed
for its memory would leave training waiting for ever.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_text_buckets.loading.prefetch import prefetch

T = TypeVar("T")
R = TypeVar("R")

# Batches differ in their number of rows, so with fewer a worker would often wait for the slow batch of another.
_AHEAD_PER_WORKER = 4


def map_on_workers(function: Callable[[T], R], items: Iterable[T], workers: int, *, pin: bool = False) -> Iterator[R]:
    """Yield ``function`` of each item. Threads receive the results ahead of their use and, with ``pin``, pin them."""
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=items,
        num_workers=workers,
        prefetch_factor=_AHEAD_PER_WORKER,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # or it would draw from the one that the model uses
    )
    results: Any = iter(loader)  # starts the processes, which is not safe from another thread
    try:
        yield from prefetch(results, ahead=1, pin=pin)
    except Exception:
        results._shutdown_workers()  # or they would live for as long as the traceback does
        raise


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        return self._function(item)


def _unchanged(value: T) -> T:
    return value
