"""Work done ahead of the training step, on threads.

A batch takes less time to gather than to receive from a worker process, so there are no workers.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torchdata.nodes import BaseNode, IterableWrapper, PinMemory, Prefetcher

T = TypeVar("T")

_BATCHES_AHEAD = 8


def prefetch(items: Iterable[T], *, ahead: int, pin: bool = False) -> Iterator[T]:
    """Yield ``items``, made up to ``ahead`` in advance on one thread and, with ``pin``, pinned on another."""
    # Positions are ours to keep, so the nodes take no snapshots.
    node: BaseNode[Any] = Prefetcher(IterableWrapper(_or_error(items)), ahead, snapshot_frequency=0)
    if pin:
        node = PinMemory(node, pin_memory_device="cuda", snapshot_frequency=0)
    for item in node:
        if isinstance(item, Exception):
            raise item
        yield item


def prefetch_batches(batches: Iterator[T], *, pin: bool) -> Iterator[T]:
    """Gather and pin ahead of a GPU. On a CPU a thread has no idle time to use, and adds to the cost of a batch."""
    return prefetch(batches, ahead=_BATCHES_AHEAD, pin=True) if pin else batches


def _or_error(items: Iterable[T]) -> Iterator[T | Exception]:
    # torchdata would raise a copy, with the thread's whole traceback for its message.
    try:
        yield from items
    except Exception as error:
        yield error
