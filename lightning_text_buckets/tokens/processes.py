"""Run a user's function over many texts, on several processes where that pays."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from lightning_text_buckets.tokens.base import BadRow

_SHARES = 32
_WORTH_A_PROCESS_SECONDS = 0.15


def map_rows(job: Callable[[range], pa.Array | BadRow], count: int) -> list[pa.Array | BadRow]:
    """`job` of all rows, in shares. The first is timed, to see how many processes the rest are worth."""
    size = count // _SHARES + 1
    first, *rest = (range(count)[at : at + size] for at in range(0, count or 1, size))
    began = time.perf_counter()
    done = job(first)
    workers = min(_usable_cores(), len(rest), int((time.perf_counter() - began) * len(rest) / _WORTH_A_PROCESS_SECONDS))
    if workers < 2:
        return [done, *map(job, rest)]
    import torch

    # A fork has what the user set up in this process, such as a segmenter's dictionary. With a generator of its own,
    # the loader leaves the run's random numbers alone.
    options: Any = {"collate_fn": job, "multiprocessing_context": "fork", "generator": torch.Generator()}
    return [done, *torch.utils.data.DataLoader(rest, None, num_workers=workers, **options)]  # type: ignore[arg-type]


def _usable_cores() -> int:
    # A daemon may not fork, and only Linux's main thread can do so safely.
    may_fork = not multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" and may_fork else 1
