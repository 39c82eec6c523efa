"""Runs a function on real DDP ranks, forked from a server that has imported Lightning once."""

import multiprocessing
import os
import socket
import traceback
from contextlib import suppress

import pytorch_lightning as pl

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def backend():
    """Lightning has special cases for plain gloo. Two ranks avoid them, and so take the paths that NCCL would."""
    return "cpu:gloo" if os.environ.get("TEST_RANKS") == "2" else "gloo"


def make_trainer(package=pl, **options):
    """A quiet CPU Trainer for as many ranks as `on_ranks` has started."""
    world_size = int(os.environ.get("TEST_RANKS", 1))  # Lightning deletes WORLD_SIZE after each run
    strategy = "auto" if world_size == 1 else package.strategies.DDPStrategy(process_group_backend=backend())
    return package.Trainer(**{"accelerator": "cpu", "devices": world_size, "strategy": strategy, **QUIET, **options})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_ranks(world_size, function, *args, may_die=False, timeout=240):
    """Return what `function(*args)` returns on each rank. Return plain values or NumPy arrays, not tensors."""
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(world_size),
        "TEST_RANKS": str(world_size),
    }
    processes, results = [], []
    try:
        for rank in range(world_size):
            receiver, sender = _context.Pipe(duplex=False)
            own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = _context.Process(target=_run, args=(sender, own, function, args))
            process.start()
            sender.close()
            processes.append((process, receiver))
        for rank, (_, receiver) in enumerate(processes):
            assert receiver.poll(timeout), f"rank {rank} hangs"
            outcome = "it died", None
            with suppress(EOFError):
                outcome = receiver.recv()
            failure, result = outcome
            assert may_die or failure is None, f"rank {rank} failed: {failure}"
            results.append(result)
    finally:
        for process, _ in processes:
            process.kill()
            process.join()
    return results


def _run(sender, environment, function, args):
    os.environ.update(environment)
    pl.utilities.rank_zero_only.rank = int(environment["RANK"])
    try:
        sender.send((None, function(*args)))
    except BaseException:  # pytest's own failures too
        sender.send((traceback.format_exc(), None))
