"""Run a user's function over many texts, on several processes where that pays.

The workers are forks. joblib's start afresh, without what the user has set up in this process, such as a dictionary
loaded into a word segmenter, and would then give other tokens in silence.
"""

import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pyarrow as pa

Job = Callable[[range], pa.Array]

_SHARES = 32
_WORTH_A_PROCESS_SECONDS = 0.15

_job: Job  # set in each worker


def map_rows(job: Job, count: int) -> pa.Array:
    """`job` of all rows, in shares. The first is timed, to see how many processes the rest are worth."""
    size = count // _SHARES + 1
    first, *rest = (range(count)[at : at + size] for at in range(0, count or 1, size))
    began = time.perf_counter()
    done = job(first)
    workers = min(_usable_cores(), len(rest), int((time.perf_counter() - began) * len(rest) / _WORTH_A_PROCESS_SECONDS))
    if workers < 2:
        return pa.concat_arrays([done, *map(job, rest)])
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (job,))
    with pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        return pa.concat_arrays([done, *pool.map(_run_in_worker, rest)])


def _usable_cores() -> int:
    # A daemon may not fork, and only Linux's main thread can do so safely.
    may_fork = not multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" and may_fork else 1


def _start_worker(job: Job) -> None:
    global _job
    _job = job
    parent: Any = multiprocessing.parent_process()
    # A worker would wait for tasks for ever if its parent were killed.
    threading.Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()


def _run_in_worker(rows: range) -> pa.Array:
    return _job(rows)
