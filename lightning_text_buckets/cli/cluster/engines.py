"""The processes that a command gives its units to."""

import io
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

from lightning_text_buckets.common.arguments import whole_number


class LocalEngine(Executor):
    """Processes on this machine: as many as ``workers``, or else one for each core.

    They are forked for each pass, so that they have what this process has imported and set up by then. A lone task
    runs here, where its tokenizer may use every core.
    """

    def __init__(self, workers: int | None = None) -> None:
        self._workers = _count(workers)

    def map(self, function: Callable[..., Any], tasks: Iterable[Any]) -> Iterator[Any]:  # type: ignore[override]
        if (workers := min(self._workers, len(tasks := list(tasks)))) == 1:
            yield from map(function, tasks)
            return
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        with ProcessPoolExecutor(workers, context, _keep_to_one_core) as pool:
            try:
                yield from pool.map(function, tasks)
            except BrokenProcessPool:
                raise OSError(
                    "A worker was killed, perhaps for lack of memory. The finished units are kept, so run the command "
                    "again, with fewer engine.workers if need be."
                ) from None


@contextmanager
def dask_engine(address: str | None = None, workers: int | None = None, retries: int = 2) -> Iterator[Executor]:
    """The Dask cluster whose scheduler is at ``address``, or else a new one that listens on loopback only."""
    try:
        from distributed import Client, LocalCluster
    except ImportError:
        raise ValueError("engine=dask needs Dask: pip install 'lightning-text-buckets[dask]'") from None
    if address is not None and workers is not None:
        raise ValueError("engine.workers sizes a cluster on this machine, so it does not go with engine.address")
    with ExitStack() as stack:
        cluster = address or stack.enter_context(
            LocalCluster(
                n_workers=_count(workers),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                # Without a dashboard, the scheduler would still answer HTTP on every interface.
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                worker_dashboard_address="127.0.0.1:0",
                env={"TOKENIZERS_PARALLELISM": "false"},
                local_directory=stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)),
            )
        )
        client = stack.enter_context(Client(cluster, set_as_default=False))
        yield client.get_executor(retries=whole_number("engine.retries", retries, 0), pure=False)


@contextmanager
def stand_ins(work: Callable[[], None], count: int) -> Iterator[None]:
    """During the block, have forked processes do ``work`` as ranks 1 to ``count`` would, but in silence."""

    def work_as(rank: int) -> None:
        os.environ["RANK"] = str(rank)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:  # the command's handlers speak for the run
            signal.signal(number, signal.SIG_DFL)
        with redirect_stderr(io.StringIO()):
            work()

    ranks = range(1, count + 1) if sys.platform == "linux" and not multiprocessing.current_process().daemon else ()
    processes = [multiprocessing.get_context("fork").Process(target=work_as, args=[rank]) for rank in ranks]
    with ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield


def _count(workers: int | None) -> int:
    if workers is not None:
        return whole_number("engine.workers", workers)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _keep_to_one_core() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    multiprocessing.current_process().daemon = True  # so that a tokenizer that is a function forks no further
