"""From the states of a text's tokens to one vector, under the names that sentence-transformers gives each way."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_text_buckets.loading.host import on_host, to_device


def _sum(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights[..., None]).sum(1)


def _mean(states: Tensor, weights: Tensor) -> Tensor:
    return _sum(states, weights) / weights.sum(1, keepdim=True)


POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(~mask[..., None], -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda states, mask: _sum(states, mask) / mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: _mean(states, mask.cumsum(1) * mask),
    "lasttoken": lambda states, mask: states[torch.arange(len(mask), device=mask.device), mask.sum(1) - 1],
}


def pooled(states: Tensor, lengths: Tensor, modes: Sequence[str]) -> Tensor:
    """The vectors of several modes, end to end. ``states`` are ``[rows, positions, width]``, padded on the right."""
    mask = to_device(np.arange(states.shape[1]) < on_host(lengths).clip(1)[:, None], states.device)
    return torch.cat([POOLINGS[mode](states, mask) for mode in modes], 1)
