"""Batches in which the rows of a sequence hold their common beginning once.

A sequence is the trie of its rows, laid out depth first, and a token's position is its depth. Rows share only text
that none of them learns, and that predicts no label. So each label has a place of its own, right after the place that
predicts it, and any loss that is right for packed rows is right here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.loading.batch import as_bias
from lightning_text_buckets.loading.packing import PackedBatch


@dataclass(eq=False, kw_only=True, repr=False)
class SharedBatch(PackedBatch):
    """A batch under ``Packed(share_prefixes=True)``.

    Its ``attention_mask`` is ``block_mask(causal=True)``, since positions alone would cut a branch off from its
    beginning. ``segment_ids`` gives a shared token to the first of its rows, and ``unpack`` gives it to all of them.
    """

    @property
    def shared_lengths(self) -> Tensor:
        """For each row, how many of its first tokens it takes from the row before."""
        return self._side.tensors["shared"]

    @property
    def subtree_ends(self) -> Tensor:
        """For each place, the first later place of its sequence that does not see it."""
        return self._side.tensors["subtree_ends"]

    def block_mask(
        self,
        causal: bool = False,
        *,
        dtype: torch.dtype = torch.float32,
        field: str | None = None,
        attends_to: str | None = None,
    ) -> Tensor:
        """What to add to attention scores so that a token sees only its own row, up to itself."""
        if not causal:
            raise ValueError("A token that rows share cannot see what follows it, so call block_mask(causal=True)")
        return as_bias(ancestors(self.subtree_ends), dtype)

    def _places(self, field: str, steps: Tensor) -> Tensor:
        """At each position, a row has the token of the last row so far that does not share that position."""
        shared = self.shared_lengths
        rows = torch.arange(len(shared), device=shared.device)[:, None]
        owners = (rows * (steps >= shared[:, None])).cummax(0).values
        return (self._side.tensors["starts"][field] - shared)[owners] + steps


def is_shared(inputs: Mapping[str, Any]) -> bool:
    """Whether a model's inputs are those of a ``SharedBatch``."""
    return "position_ids" in inputs and getattr(inputs.get("attention_mask"), "ndim", 0) == 4


def subtree_ends(positions: Tensor) -> Tensor:
    """For each place of ``[sequences, width]``, the next place whose position is no greater, or else the width."""
    spans, least = [1], [F.pad(positions, (0, 1))]  # the least position among a span of places, from each place on
    while 2 * (span := spans[-1]) < positions.shape[1]:
        least.append(torch.minimum(least[-1], F.pad(least[-1][:, span:], (0, span))))
        spans.append(2 * span)
    ends = torch.arange(1, positions.shape[1] + 1, device=positions.device).expand_as(positions)
    for span, ahead in zip(spans[::-1], least[::-1], strict=True):
        ends = ends + span * (ahead.gather(1, ends) > positions)
    return ends


def ancestors(ends: Tensor) -> Tensor:
    """Which keys each query sees, as ``[sequences, 1, queries, keys]``, from ``subtree_ends``."""
    queries = torch.arange(ends.shape[1], device=ends.device)[:, None]
    return (queries < ends[:, None, None]).tril_()
