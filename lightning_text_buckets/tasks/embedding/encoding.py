"""Encodes the texts of a batch in parts: with little padding, and with the activations of few tokens held at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_text_buckets.batching import MaxTokens, Packed, PlannedBatch, Planner
from lightning_text_buckets.batching.arrays import round_up
from lightning_text_buckets.batching.default_budget import with_budget
from lightning_text_buckets.loading.batch import Batch, note_computed
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.loading.host import to_device
from lightning_text_buckets.loading.inputs import Tokens
from lightning_text_buckets.loading.packing import Packing
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable

_USUAL_BUDGET = 16_384
# The tokens that take as long as one more pass through a network. That of a GPU is a guess.
_PASS_ON_A_CPU, _PASS_ELSEWHERE = 64, 2048


@dataclass(frozen=True)
class Encoding:
    """How the texts of a batch, of whichever field, become parts.

    Attributes:
        policy: Groups or packs the texts. Its ``max_tokens`` is also the most whose activations are held.
    """

    policy: MaxTokens | Packed
    pad_id: int

    def vectors(self, texts: Ragged, embed: Callable[[Batch], Tensor], whole: Batch) -> Tensor:
        """``embed`` of each text, in order. The texts are those of the batch ``whole``.

        The parts that go beyond the budget are computed again in the backward pass, one at a time, with the same
        dropout and autocast. They come first, so that the others have freed their activations by then.
        """
        policy, device = self._policy_for(texts.lengths), whole.row_mask.device
        parts = sorted(_plan(policy, texts.lengths, device), key=_places)
        held = np.cumsum([_places(part) for part in parts][::-1])[::-1]
        note_computed(whole, len(texts.values) if whole.num_rows else 0, int(held[0]))
        packing = Packing(flat=policy.width is None, static_rows=None) if isinstance(policy, Packed) else None
        collator = Collator({"input_ids": Tokens("text", self.pad_id)}, packing=packing)
        table, vectors = _table(texts), []
        for part, tokens in zip(parts, held, strict=True):
            batch = collator.collate(table, part, 1.0).to(device)
            if tokens > policy.max_tokens and torch.is_grad_enabled():
                # The unused tensor tells checkpoint() the device, whose generator it must keep.
                found = checkpoint(lambda batch, _: embed(batch), batch, batch.row_mask, use_reentrant=False)
            else:
                found = embed(batch)
            vectors.append(found[: batch.num_rows])
        return torch.cat(vectors)[to_device(np.concatenate([part.rows for part in parts]).argsort(), device)]

    def _policy_for(self, lengths: Array) -> Any:
        """A text that is longer than the budget is a part by itself."""
        return with_budget(replace(self.policy, max_tokens=None), lengths, self.policy.max_tokens or _USUAL_BUDGET)


def _plan(policy: Any, lengths: Array, device: torch.device) -> Iterator[PlannedBatch]:
    plan = Planner(lengths, policy, shuffle=False, keep_all=True).plan(0)
    for step in range(plan.steps):
        part = plan.batch(step, 0)
        if plan.packed:
            yield part
            continue
        widths = round_up(np.maximum(lengths[part.rows], 1), policy.width_multiple)
        for group in groups_by_length(widths, _PASS_ON_A_CPU if device.type == "cpu" else _PASS_ELSEWHERE):
            yield PlannedBatch(part.rows[group], len(group), (int(widths[group].max()),))


def groups_by_length(lengths: Array, pass_cost: int) -> Iterator[Array]:
    """The groups with the fewest tokens, padding included, where each group costs ``pass_cost`` more."""
    widths, counts = np.unique(lengths, return_counts=True)
    before = np.append(0, counts.cumsum())
    # The least cost of the texts under each width, and the width at which the last of their groups begins.
    least, starts = np.zeros(len(before), np.int64), np.zeros(len(before), np.int64)
    for end, width in enumerate(widths.tolist(), 1):
        costs = least[:end] + (before[end] - before[:end]) * width
        starts[end] = costs.argmin()
        least[end] = costs[starts[end]] + pass_cost
    order, end = lengths.argsort(kind="stable"), len(widths)
    while end:
        yield order[before[starts[end]] : before[end]]
        end = starts[end]


def _places(part: PlannedBatch) -> int:
    return part.size * part.widths[0]


def _table(texts: Ragged) -> ExampleTable:
    return ExampleTable({"text": TokenColumn.uncut(texts)}, np.ones(len(texts.lengths), np.int8), {}, str)
