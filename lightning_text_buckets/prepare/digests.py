"""Remembering the digests of a split's files, so that a warm start reads none of them.

A file is known by its inode, size and times. A program can set the time of modification back, but not the time of
the last change, which the system sets at every write.
"""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_text_buckets.common.verification import RECEIPT_SECONDS
from lightning_text_buckets.corpus import READER_VERSION
from lightning_text_buckets.corpus.sources.files import Stamp, StoredFile
from lightning_text_buckets.store.builder import Builder, Job, runs_of
from lightning_text_buckets.store.cache import Recipe
from lightning_text_buckets.store.writer import Writer

LEAST_BYTES = 1 << 20  # less is read as quickly as it is looked up
_ENTRY_BYTES = 16 << 20
_BYTES_PER_OPENING = 1 << 16
_SECOND = 10**9
_CLOCKS_DIFFER_SECONDS = 60


def recall_digests(files: Sequence[StoredFile], builder: Builder, title: str, corpus: str) -> None:
    """Tell each file its digest. Those that are not in the cache are found as the units of a split are built."""
    stamps = [file.stamp() for file in files]
    if sys.platform == "win32" or sum(stamp.size for stamp in stamps) < LEAST_BYTES:  # Windows has no such time
        return
    description, jobs = f"{title}: digests", list[Job]()
    runs = list(runs_of([stamp.size + _BYTES_PER_OPENING for stamp in stamps], _ENTRY_BYTES))
    for run in runs:
        known = [(files[number], stamps[number]) for number in run]
        key = {"what": "digests", "reader": READER_VERSION, "files": [_key(*each) for each in known]}
        recipe = Recipe(key, partial(_survey, known), description, corpus)
        jobs.append(Job(recipe, sum(stamp.size for _, stamp in known)))
    with suppress(OSError):  # the cache may be read-only, and then each file is read
        builder.build(jobs, description)
        for run, job in zip(runs, jobs, strict=True):
            for number, found in zip(run, builder.cache.open(job.recipe).meta, strict=True):
                files[number].trust(stamps[number], *found)


def _key(file: StoredFile, stamp: Stamp) -> list[Any]:
    """An image or a bucket may give the time of modification for both, in seconds. That holds for one launch only."""
    is_doubtful = stamp.changed == stamp.modified and not stamp.changed % _SECOND
    return [file.location, file.options.sha256, stamp, is_doubtful and time.time() // RECEIPT_SECONDS]


def _survey(known: Sequence[tuple[StoredFile, Stamp]], writer: Writer) -> list[tuple[str, bool]]:
    changed = max(stamp.changed for _, stamp in known)
    if time.time() - changed / _SECOND < _CLOCKS_DIFFER_SECONDS:
        # Within one tick of the file system's clock, a file could be written again and keep its times.
        time.sleep(0.02 if changed % _SECOND else 2)
    return [file.survey(stamp) for file, stamp in known]
