"""Building many cache entries: here, beside any other process that needs them too, or on an executor's workers."""

import hashlib
import os
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from tqdm.auto import tqdm

from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.cache import Cache, Recipe, progress_bar

_TASK_BYTES = 4 << 20
_FEWEST_TASKS = 64


class Job(NamedTuple):
    """An entry to build, with the bytes that it reads, or 0 if they are not known. One `in_memory` is sent nowhere."""

    recipe: Recipe
    nbytes: int
    in_memory: bool = False


class Builder:
    """Sees to it that entries are in a cache."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._executor: Executor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_executor": None}

    @contextmanager
    def using(self, executor: Executor | None) -> Iterator[None]:
        """Within the block, give the jobs to an executor, whose workers must see the same files and cache."""
        self._executor = executor
        try:
            yield
        finally:
            self._executor = None

    def build(self, jobs: Sequence[Job], description: str) -> None:
        """Return once every job has its entry. If several fail, the error is that of the first."""
        if not (missing := [job for job in jobs if not self.cache.holds(job.recipe.key)]):
            return
        self.cache.clear_up()
        if self._executor and (sent := [job for job in missing if not job.in_memory]):
            _send(self._executor, self.cache, sent, description)
            missing = [job for job in missing if job.in_memory]
        if missing:
            _share(self.cache, [job.recipe for job in missing], description)


def runs_of(sizes: Sequence[int], total: float) -> Iterator[range]:
    """Consecutive items in runs, each of which ends as soon as its sizes reach `total`."""
    start = so_far = 0
    for stop, size in enumerate(sizes, 1):
        if (so_far := so_far + size) >= total or stop == len(sizes):
            yield range(start, stop)
            start, so_far = stop, 0


def _share(cache: Cache, recipes: Sequence[Recipe], description: str) -> None:
    """Build whatever no other process has begun, and then wait for the rest. The ranks exchange nothing.

    Each rank goes in an order of its own, so that machines which do not see each other's locks seldom meet.
    """
    order = list(range(len(recipes)))
    if rank := _rank():
        random.Random(rank).shuffle(order)
    done = set[int]()
    with progress_bar(description) as bar:
        with suppress(CorpusError) if rank else nullcontext():  # the pass below comes to the first fault
            for number in order:
                if cache.publish(recipes[number], bar.update, wait=False):
                    done.add(number)
                    bar.set_postfix_str(f"{len(done):,} of {len(recipes):,} units", refresh=False)
        for number in sorted(set(order) - done):
            cache.publish(recipes[number], bar.update, wait=True)


def _rank() -> int:
    """Any number will do that few other ranks have. A process group need not have begun."""
    names = "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "NODE_RANK", "LOCAL_RANK"
    return int("0" + "".join(filter(str.isdigit, (os.environ.get(name, "") for name in names))))


def _send(executor: Executor, cache: Cache, jobs: Sequence[Job], description: str) -> None:
    """The recipes go through a file, since a tokenizer of megabytes would otherwise be sent with every task."""
    sizes = [job.nbytes or _TASK_BYTES for job in jobs]
    tasks = list(runs_of(sizes, min(_TASK_BYTES, sum(sizes) / _FEWEST_TASKS)))
    try:
        pickled = cloudpickle.dumps((cache, [job.recipe for job in jobs]))
    except Exception as error:
        raise ValueError(
            f"The task and the tokenizer must be pickled for the workers, and cannot be: {error}. Prepare in this "
            "process instead, without an executor or with engine.workers=1."
        ) from error
    with cache.scratch_file(pickled) as path, tqdm(desc=description, total=len(jobs), unit=" units") as bar:
        for task in executor.map(partial(_work, path, hashlib.sha256(pickled).hexdigest()), tasks):
            bar.update(len(task))


def _work(path: Path, sha256: str, task: range) -> range:
    cache, recipes = _received(path, sha256)
    for number in task:
        cache.publish(recipes[number], lambda rows: None, wait=True)
    return task


@lru_cache(1)  # so that a worker loads a tokenizer once
def _received(path: Path, sha256: str) -> tuple[Cache, list[Recipe]]:
    """Others may be able to write to the cache, so nothing is unpickled that the sender did not name."""
    if not path.is_file() or hashlib.sha256(pickled := path.read_bytes()).hexdigest() != sha256:
        raise ValueError(
            f"A worker does not see the cache in {path.parents[1]}. Name a folder that all machines share, with "
            "cache_dir= or LTB_CACHE_DIR."
        )
    return cloudpickle.loads(pickled)
