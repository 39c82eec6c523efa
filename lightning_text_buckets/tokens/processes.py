"""Run a user's function over many texts, on several processes where that pays."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from lightning_text_buckets.tokens.base import BadRow

_TRIAL_SECONDS = 0.02
_WORTH_A_PROCESS_SECONDS = 0.15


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
    shares = [rest[len(rest) * at // workers : len(rest) * (at + 1) // workers] for at in range(workers)]
    return results + _in_forks(function, texts, shares)


def _usable_cores() -> int:
    # Only a fork can run a lambda. A daemon may not fork, and only Linux's main thread can do so safely.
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


def _in_forks(function: Callable[[str], Any], texts: list[str], shares: list[range]) -> list[Any]:
    context = multiprocessing.get_context("fork")
    receivers: list[Connection] = []
    children = []

    def work(rows: range, sender: Connection) -> None:
        for receiver in receivers:  # so that sending fails, and this process ends, if the parent is killed
            receiver.close()
        try:
            sender.send(_apply(function, texts, rows))
        finally:
            os._exit(0)  # in silence: the parent repeats a share that failed, and gets the real traceback

    try:
        for rows in shares[1:]:
            receiver, sender = context.Pipe(duplex=False)
            receivers.append(receiver)
            child = context.Process(target=work, args=(rows, sender), daemon=True)
            with sender, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
                child.start()
            children.append(child)
        results = _apply(function, texts, shares[0])
        for rows, receiver in zip(shares[1:], receivers, strict=True):
            try:
                results += receiver.recv()
            except (EOFError, OSError):
                results += _apply(function, texts, rows)
        return results
    finally:
        for child in children:
            child.kill()
            child.join()
        for receiver in receivers:
            receiver.close()
