"""Lets ranks wait for each other's set-up for as long as it takes, which a collective would not."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

_BEAT_SECONDS = 0.5
_SILENT_SECONDS = 20
_POLL_SECONDS = 0.02


@contextmanager
def waiting_for_all() -> Iterator[None]:
    """After the block, wait until every process has left it, or until none has been at work in it for a while.

    A rank with a warm cache may be hours ahead of one on another machine. A rank that has died is left for the
    collective that must follow. The signs of life go through the group's store, so no thread touches a device.
    """
    store = dist.PrefixStore("ltb/setup", dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]
    is_done = threading.Event()

    def beat() -> None:
        while not is_done.wait(_BEAT_SECONDS):
            store.add("beats", 1)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    except Exception:
        _leave(store, is_done, heart)
        raise
    else:
        _leave(store, is_done, heart)
    finally:
        is_done.set()


def _leave(store: Any, is_done: threading.Event, heart: threading.Thread) -> None:
    is_done.set()
    heart.join()
    left = store.add("left", 1)  # it counts on through each later set-up
    everyone = left + -left % dist.get_world_size()
    began = heard = time.monotonic()
    beats = store.add("beats", 0)
    while store.add("left", 0) < everyone and time.monotonic() - heard < _SILENT_SECONDS:
        time.sleep(min(_POLL_SECONDS + (time.monotonic() - began) / 10, 1))
        if beats != (beats := store.add("beats", 0)):
            heard = time.monotonic()
