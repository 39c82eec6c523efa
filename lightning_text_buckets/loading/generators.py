"""The global random generators of Python, NumPy and torch, and that of one device."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

_CPU = torch.device("cpu")


def read_generators(device: torch.device = _CPU) -> dict[str, Any]:
    """Their states, in values that load with ``weights_only=True``. On the CPU, this does not start CUDA."""
    algorithm, keys, *rest = np.random.get_state()  # noqa: NPY002
    states = {
        "python": random.getstate(),
        "numpy": (algorithm, torch.from_numpy(np.asarray(keys).view(np.int32)), *rest),
        "cpu": torch.get_rng_state(),
    }
    if (module := _module_of(device)) is not None:
        states[device.type] = module.get_rng_state(device)
    return states


def write_generators(states: Mapping[str, Any], device: torch.device = _CPU) -> None:
    """Take up what ``read_generators`` gave. The generator of another kind of device is left as it is."""
    algorithm, keys, *rest = states["numpy"]
    random.setstate(states["python"])
    np.random.set_state((algorithm, keys.numpy().view(np.uint32), *rest))  # noqa: NPY002
    torch.set_rng_state(states["cpu"])
    if (module := _module_of(device)) is not None and device.type in states:
        module.set_rng_state(states[device.type], device)


def seed_generators(key: str, device: torch.device = _CPU) -> None:
    """Seed them all from a text."""
    digest = xxhash.xxh3_128_intdigest(key.encode())
    # The first three are Mersenne Twisters, and would draw the same bits from one seed.
    random.seed(digest >> 64)
    np.random.seed(digest >> 32 & 0xFFFFFFFF)  # noqa: NPY002
    torch.default_generator.manual_seed(digest & 0xFFFFFFFF)
    if (module := _module_of(device)) is not None:
        module.manual_seed(digest >> 65)


@contextmanager
def kept_generators(device: torch.device = _CPU) -> Iterator[None]:
    """Leave the generators as they were."""
    states = read_generators(device)
    try:
        yield
    finally:
        write_generators(states, device)


def _module_of(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None
