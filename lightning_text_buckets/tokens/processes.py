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
from itertools import chain
from typing import Any

from lightning_text_buckets.tokens.base import BadRow

_TRIAL_SECONDS = 0.02
_WORTH_A_PROCESS_SECONDS = 0.15
_SHARES_PER_WORKER = 8  # an error or Ctrl-C waits for the shares that have begun

_job: tuple[Callable[[str], Any], list[str]]  # set in each worker


def map_texts(function: Callable[[str], Any], texts: list[str]) -> list[Any]:
    """`function` of each text. The first rows are timed, to see how many processes the rest are worth."""
    results: list[Any] = []
    began = time.perf_counter()
    while len(results) < len(texts) and time.perf_counter() - began < _TRIAL_SECONDS:
        results += _apply(function, texts, range(len(results), len(results) + 1))
    rest = range(len(results), len(texts))
    seconds = (time.perf_counter() - began) / max(len(results), 1) * len(rest)
    workers = min(_usable_cores(), int(seconds / _WORTH_A_PROCESS_SECONDS), len(rest))
    if workers < 2:
        return results + _apply(function, texts, rest)
    size = -(-len(rest) // (_SHARES_PER_WORKER * workers))
    shares = [rest[at : at + size] for at in range(0, len(rest), size)]
    forks = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, forks, _start_worker, (function, texts)) as pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        return [*results, *chain.from_iterable(pool.map(_apply_in_worker, shares))]


def _usable_cores() -> int:
    # A daemon may not fork, and only Linux's main thread can do so safely.
    may_fork = not multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" and may_fork else 1


def _apply(function: Callable[[str], Any], texts: list[str], rows: range) -> list[Any]:
    results = []
    for row in rows:
        try:
            results.append(function(texts[row]))
        except Exception as error:
            raise BadRow(f"the tokenizer raised {type(error).__name__}: {error}", row) from error
    return results


def _start_worker(function: Callable[[str], Any], texts: list[str]) -> None:
    global _job
    _job = function, texts
    parent: Any = multiprocessing.parent_process()
    # A worker would wait for tasks for ever if its parent were killed.
    threading.Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()


def _apply_in_worker(rows: range) -> list[Any]:
    return _apply(*_job, rows)
