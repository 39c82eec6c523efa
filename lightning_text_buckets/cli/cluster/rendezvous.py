"""Lets the ranks that torchrun has restarted find each other."""

import os
import time
import uuid

from lightning_fabric.plugins.environments.lightning import find_free_network_port
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.constants import default_pg_timeout


def leave_torchruns_store() -> None:
    """Make the ranks meet in a new store, which rank 0 will serve. Every rank must call this.

    The store of torchrun outlives a restart, so a quick rank would read there the address of a rank that has died.
    The number of restarts cannot tell the attempts apart, since each machine counts its own.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=default_pg_timeout)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    port = _ask_for_port(store, rank) if rank else _hand_out_port(store, world_size)
    os.environ.update(MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="False")


def _ask_for_port(store: TCPStore, rank: int) -> str:
    """The answer comes under a new random key, so it cannot be an old one."""
    key = uuid.uuid4().hex
    store.set(f"ltb/question/{rank}", key)
    attempt, port = store.get(key).decode().split()
    store.set(f"{attempt}/{rank}", "received")
    return port


def _hand_out_port(store: TCPStore, world_size: int) -> str:
    """A question may be an old one, so each rank is answered until it confirms."""
    attempt, port = uuid.uuid4().hex, str(find_free_network_port())
    deadline = time.monotonic() + default_pg_timeout.total_seconds()
    for rank in range(1, world_size):
        while not store.check([f"{attempt}/{rank}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {rank} has not started within {default_pg_timeout}.")
            store.set(store.get(f"ltb/question/{rank}").decode(), f"{attempt} {port}")
            time.sleep(0.001)
    return port
