"""Keeps packed rows apart in the form that a network's attention kernel takes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from lightning_text_buckets.loading.batch import as_bias
from lightning_text_buckets.loading.host import on_host, to_device
from lightning_text_buckets.loading.packing import uses_flash

# Whether a query sees a key, from the numbers of their sequence and their places. It must broadcast.
Visibility = Callable[[Tensor, Tensor, Tensor], Tensor]


def same_row(query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Which keys each query may see in packed sequences, where each position 0 begins a row."""
    queries, keys = ((positions == 0).cumsum(1) for positions in (query_positions, key_positions))
    return queries[:, None, :, None] == keys[:, None, None, :]


def is_decoder(net: Any) -> bool:
    return any(getattr(part, "is_causal", False) for part in net.modules())


def is_causal(net: Any) -> bool:
    """Whether no token sees a later one, so that padding on the right needs no mask."""
    if net.config.is_encoder_decoder or not getattr(net.config.get_text_config(), "is_causal", True):
        return False
    flags = [part.is_causal for part in net.get_decoder().modules() if hasattr(part, "is_causal")]
    return bool(flags) and all(flags)


def uses_flex(net: Any) -> bool:
    return bool(net.config._attn_implementation == "flex_attention")


def rows_apart(net: Any, inputs: Mapping[str, Any], *, causal: bool) -> dict[str, Any]:
    """The further inputs that a stack of layers needs for packed rows."""
    positions, own = inputs["position_ids"], dict[str, Any]({"use_cache": False} if causal else {})
    if uses_flash(net):  # which would take a mask for one of padding, and looks for rows only in a single sequence
        return own if "cu_seq_lens_q" in inputs else own | _row_bounds(positions)
    if causal:  # with no cache, a decoder makes its masks from the positions, sliding windows included
        return own
    if not uses_flex(net):
        return {"attention_mask": as_bias(same_row(positions, positions), net.dtype)}
    rows = (positions == 0).cumsum(1)
    return {"attention_mask": block_mask(lambda line, query, key: rows[line, query] == rows[line, key], positions)}


def block_mask(sees: Visibility, positions: Tensor) -> BlockMask:
    """FlexAttention skips each block in which no query sees a key. Under a dense mask it would compute them all."""
    lines, width = positions.shape
    return create_block_mask(
        lambda line, _, query, key: sees(line, query, key), lines, None, width, width, positions.device
    )


def _row_bounds(positions: Tensor) -> dict[str, Any]:
    """For FlashAttention, which takes the sequences end to end. Each token of padding is a row."""
    bounds = np.append(np.flatnonzero(on_host(positions) == 0), positions.numel()).astype(np.int32)
    ends, longest = to_device(bounds, positions.device), int(np.diff(bounds).max())
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}
