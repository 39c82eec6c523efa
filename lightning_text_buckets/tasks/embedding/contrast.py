"""Sets each anchor against the candidates of all ranks: the positives and the hard negatives of a step."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.loading.host import to_device
from lightning_text_buckets.store.ragged import Array


class Encoded(NamedTuple):
    """Some rows as unit vectors, with the key of each text. The first candidates are the positives, row by row."""

    anchors: Tensor
    candidates: Tensor
    anchor_keys: Array
    candidate_keys: Array

    @property
    def pairs(self) -> Array:
        """The keys of each row's anchor and positive, as ``[rows, 2]``."""
        return np.stack([self.anchor_keys, self.candidate_keys[: len(self.anchor_keys)]], 1)


def contrastive_loss(own: Encoded, scale: float, *, gather: bool) -> Tensor:
    """For each anchor, the cross-entropy of its positive among the candidates that are no match for it."""
    candidates, keys, pairs, first = own.candidates, own.candidate_keys, own.pairs, 0
    if gather and dist.is_available() and dist.is_initialized():
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, (keys, pairs))
        sizes = [len(each) for each, _ in by_rank]
        keys, pairs = map(np.concatenate, zip(*by_rank, strict=True))
        candidates, first = _Gather.apply(candidates, sizes), sum(sizes[: dist.get_rank()])
    is_masked, rows, device = matches(own.anchor_keys, pairs, keys), np.arange(len(own.anchors)), candidates.device
    is_masked[rows, first + rows] = False
    logits = (similarities(own.anchors, candidates) * scale).masked_fill(to_device(is_masked, device), -torch.inf)
    return F.cross_entropy(logits, to_device(first + rows, device), reduction="none")


def similarities(anchors: Tensor, candidates: Tensor) -> Tensor:
    """In full precision, since bfloat16 has only 128 values between a cosine of 0.5 and of 1."""
    with torch.autocast(anchors.device.type, enabled=False):
        return anchors @ candidates.T


def matches(anchors: Array, pairs: Array, candidates: Array) -> Array:
    """From keys, ``[anchors, candidates]``: whether a candidate is the anchor's text, or its positive in any pair."""
    distinct, numbers = np.unique(np.append(pairs[:, 1], candidates), return_inverse=True)
    found = anchors[:, None] == distinct
    rows, known = (anchors[:, None] == pairs[:, 0]).nonzero()
    found[rows, numbers[known]] = True
    return found.take(numbers[len(pairs) :], axis=1)


class _Gather(torch.autograd.Function):
    """The rows of all ranks, which may differ in number. A row's gradient is the sum of every rank's for it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes: list[int]) -> Tensor:
        first = sum(sizes[: dist.get_rank()])
        ctx.own = slice(first, first + len(rows))
        gathered = rows.new_zeros(sum(sizes), rows.shape[1])
        gathered[ctx.own] = rows
        dist.all_reduce(gathered)
        return gathered

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        summed = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed)
        return summed[ctx.own], None
