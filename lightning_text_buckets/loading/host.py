"""Reads a batch's tensors, and sends it further ones, without waiting for its device.

A step that waits cannot queue kernels meanwhile, so the device then waits for the step.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# For each tensor on a device: the tensor that it was copied from, and the versions of both at that time.
_originals: Any = WeakIdKeyDictionary()


def moved(tensor: Tensor, device: torch.device | str | int, non_blocking: bool) -> Tensor:
    """``tensor.to(device)``, which ``on_host`` can read."""
    copy = tensor.to(device, non_blocking=non_blocking)
    if tensor.is_cpu and not (copy.is_cpu or copy.is_inference() or tensor.is_inference()):  # those have no version
        _originals[copy] = tensor, (tensor._version, copy._version)
    return copy


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_host(tensor: Tensor) -> NDArray[Any]:
    """A tensor's values, to read only. It waits for one that ``Batch.to`` did not move, or that has changed since."""
    original, versions = _originals.get(tensor, (None, None))
    is_current = original is not None and versions == (original._version, tensor._version)
    return (original if is_current else tensor).numpy(force=True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Only a copy from page-locked memory is sure not to wait for the kernels that are queued."""
    tensor, is_cuda = torch.from_numpy(values), device.type == "cuda"
    return moved(tensor.pin_memory() if is_cuda else tensor, device, non_blocking=is_cuda)


def on_all_ranks(condition: bool) -> bool:
    """Whether the condition holds on every rank. All must ask, and their hosts answer."""
    flag = np.array([condition], np.int64)
    dist.all_reduce(torch.from_numpy(flag), dist.ReduceOp.MIN, _group_of_hosts(dist.group.WORLD))
    return bool(flag[0])


@lru_cache(maxsize=1)
def _group_of_hosts(world: Any) -> Any:
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")


class Readout:
    """Shows a number of each step. From CUDA, that is the last to have arrived, which may be a step or two old."""

    def __init__(self) -> None:
        self._number: Tensor | None = None

    def latest(self, value: Tensor) -> float:
        if self._number is None:
            self._number = torch.empty((), dtype=torch.float32, device="cpu", pin_memory=value.is_cuda)
            self._number.copy_(value.detach())
        return float(self._number.copy_(value.detach(), non_blocking=value.is_cuda).numpy())
