"""Beam search, for the reference models that generate. One beam is greedy decoding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.loading.batch import IGNORED_LABEL, widened
from lightning_text_buckets.loading.host import on_all_ranks

# From some hypotheses' newest tokens and their state, to the logits of their next token and their next state.
Step = Callable[[Tensor, Any], tuple[Tensor, Any]]


def check_search(max_new_tokens: int | None, num_beams: int, length_penalty: float) -> None:
    if max_new_tokens is not None:
        whole_number("max_new_tokens", max_new_tokens, 0)
    whole_number("num_beams", num_beams)
    if isinstance(length_penalty, bool) or not isinstance(length_penalty, int | float):
        raise ValueError(f"length_penalty must be a number, got {length_penalty!r}")


def count_unended(ids: Tensor, end_ids: Sequence[int], limits: Tensor | int) -> int:
    """How many rows have as many tokens as their limit, with no end token among them."""
    if ids.ndim != 2 or ids.is_floating_point():  # an objective may have a decoder predict scores
        return 0
    stops = torch.isin(ids, ids.new_tensor([*end_ids, IGNORED_LABEL]))
    return int(((stops.cumsum(1) == 0).sum(1) >= limits).sum())


def beam_search(
    step: Step,
    tokens: Tensor,
    state: Any,
    *,
    end_ids: Sequence[int],
    max_new_tokens: int,
    num_beams: int,
    length_penalty: float,
    sharded: bool,
) -> Tensor:
    """Each row's best ids, up to an end token and then -100.

    A hypothesis ranks by its log-probability over ``length ** length_penalty``. One that has ended keeps its place
    until better ones push it out, and is no longer computed on, so that one long row costs little.

    Args:
        tokens: What each row starts from, as ``[rows, positions]``.
        state: Nested lists of tensors, each with a line for every row, or of None.
        sharded: Whether to go on calling ``step`` while other ranks need this one's share of the parameters.
    """
    shape, device = (len(tokens), num_beams), tokens.device
    rows, ends = torch.arange(len(tokens), device=device)[:, None], torch.tensor(end_ids, device=device)
    live = (torch.arange(num_beams, device=device) == 0).expand(shape)
    lengths = torch.zeros(shape, dtype=torch.float32, device=device)  # the default may be bfloat16, which ends at 256
    scores = lengths.masked_fill(~live, -torch.inf)
    output, finished = tokens.new_empty(*shape, 0), False
    for _ in range(max_new_tokens):
        logits, following = step(tokens, state)
        if not finished:
            best, best_tokens = widened(logits).log_softmax(1).topk(min(num_beams, logits.shape[1]))
            # Each hypothesis has a line of candidates. The only one of a hypothesis that has ended is itself.
            gains = best.new_full((*shape, best.shape[1]), -torch.inf)
            candidates = torch.full_like(gains, IGNORED_LABEL, dtype=torch.long)
            gains[..., 0] = 0
            gains[live], candidates[live], lengths = best, best_tokens, lengths + live
            totals = scores[..., None] + gains
            chosen = (totals / lengths.clamp(min=1)[..., None] ** length_penalty).flatten(1).topk(num_beams).indices
            parents, added = chosen // best.shape[1], candidates.flatten(1)[rows, chosen]
            scores, lengths = totals.flatten(1)[rows, chosen], lengths[rows, parents]
            output = torch.cat([output[rows, parents], added[..., None]], dim=2)
            lines = (live.flatten().cumsum(0) - 1).view(shape)[rows, parents]  # of the parents, in the state
            live = (added != IGNORED_LABEL) & ~torch.isin(added, ends) & scores.isfinite()
            if not (finished := not live.any()):
                is_same = num_beams == 1 and live.sum() == len(tokens)
                tokens, state = added[live][:, None], following if is_same else _take(following, lines[live])
        if on_all_ranks(finished) if sharded else finished:
            break
    return output[:, 0, : int(lengths[:, 0].max())]


def _take(state: Any, lines: Tensor) -> Any:
    return tree_map(lambda part: part[lines], state)
