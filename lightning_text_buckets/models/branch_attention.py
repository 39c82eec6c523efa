"""SDPA on each branch of a trie by itself. Under one dense mask, its kernel would score every pair of places."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right

from lightning_text_buckets.loading.host import on_host

_LEAST_MEAN_LENGTH = 128  # shorter branches are not worth a kernel each


class Branch(NamedTuple):
    """A run of places with consecutive positions.

    Attributes:
        ancestors: The earlier branches that it sees, each with the number of tokens that it sees of it. None is for
            the padding that ends a sequence, where each place sees only itself.
    """

    length: int
    ancestors: list[tuple[int, int]] | None


class BranchMask(Tensor):
    """A dense mask to all but ``scaled_dot_product_attention``, which it answers branch by branch."""

    branches: list[Branch]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            mask = kwargs.get("attn_mask") if function is F.scaled_dot_product_attention and len(args) == 3 else None
            if not (isinstance(mask, cls) and all(each.shape[::2] == mask.shape[::2] for each in args)):
                return function(*args, **kwargs)
        options = {name: each for name, each in kwargs.items() if name not in ("attn_mask", "is_causal")}
        return _attend(mask.branches, *args, **options)


def by_branch(mask: Tensor, positions: Tensor) -> Tensor:
    """The mask of a trie with these positions, as a ``BranchMask`` where that saves work."""
    if torch.compiler.is_compiling():
        return mask
    branches: list[Branch] = []
    for sequence in on_host(positions):
        _add_branches(branches, sequence)
    if positions.numel() < _LEAST_MEAN_LENGTH * len(branches):
        return mask
    mask = mask.as_subclass(BranchMask)
    mask.branches = branches
    return mask


def _add_branches(branches: list[Branch], positions: Any) -> None:
    end = len(np.trim_zeros(positions, "b"))
    starts = np.flatnonzero(np.diff(positions[:end], prepend=-2) != 1).tolist()
    path: list[tuple[int, int]] = []  # each branch from the root on, with its first position
    for start, stop in zip(starts, [*starts[1:], end], strict=False):
        depth = int(positions[start])
        path = [*((number, first) for number, first in path if first < depth), (len(branches), depth)]
        seen = [(number, following - first) for (number, first), (_, following) in pairwise(path)]
        branches.append(Branch(stop - start, seen))
    if end < len(positions):
        branches.append(Branch(len(positions) - end, None))


def _attend(branches: list[Branch], *tensors: Tensor, **options: Any) -> Tensor:
    """The tensors are ``[sequences, heads, places, width]``. One ``split`` has a cheaper gradient than many slices."""
    if torch.is_autocast_enabled(device := tensors[0].device.type):  # causal_lower_right checks types before autocast
        tensors = tuple(each.to(torch.get_autocast_dtype(device)) for each in tensors)
    lengths, outputs = [branch.length for branch in branches], []
    queries, keys, values = (each.transpose(1, 2).flatten(0, 1).split(lengths) for each in tensors)
    for number, (length, ancestors) in enumerate(branches):
        seen = [
            torch.cat([*(each[at][:count] for at, count in ancestors), each[number]]) if ancestors else each[number]
            for each in (keys, values)
        ]
        if ancestors is None:
            mask: Any = {"attn_mask": torch.eye(length, dtype=torch.bool, device=seen[0].device)}
        else:
            mask = {"attn_mask": causal_lower_right(length, len(seen[0]))} if ancestors else {"is_causal": True}
        query, key, value = (each[None].transpose(1, 2) for each in (queries[number], *seen))
        outputs.append(F.scaled_dot_product_attention(query, key, value, **mask, **options).transpose(1, 2)[0])
    return torch.cat(outputs).unflatten(0, (len(tensors[0]), -1)).transpose(1, 2)
