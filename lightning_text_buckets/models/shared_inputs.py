"""Gives a pretrained decoder the masks for rows that share their beginnings."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_text_buckets.loading.batch import as_bias
from lightning_text_buckets.loading.packing import PackingRefused
from lightning_text_buckets.loading.shared import subtree_ends
from lightning_text_buckets.loading.windows import CHUNKED, SLIDING, attention_windows, layer_types
from lightning_text_buckets.models.attention import block_mask, is_causal, uses_flex
from lightning_text_buckets.models.branch_attention import by_branch

_KERNELS = ("sdpa", "eager", "flex_attention")
_WIDEST = 8192  # the mask still takes the square of it


def sharing_width(net: Any) -> int | None:
    """Long branches are worth one wide sequence only where attention skips what they do not see."""
    if (kernel := net.config._attn_implementation) not in _KERNELS or not is_causal(net):
        return None
    return _WIDEST if uses_flex(net) or (kernel == "sdpa" and not attention_windows(net)) else 1


def with_tree_masks(net: Any, inputs: Mapping[str, Any], first_position: int) -> dict[str, Any]:
    """The batch's mask in the kernel's form. A layer with a window gets it by positions, not by places."""
    if (kernel := net.config._attn_implementation) not in _KERNELS:
        raise PackingRefused(
            f"Under {kernel}, a row cannot see a beginning that it shares with another. Give the model "
            "attn_implementation='flex_attention' or 'sdpa', or pack without share_prefixes."
        )
    positions, windows = inputs["position_ids"], attention_windows(net)

    def mask_for(kind: str | None) -> Any:
        if uses_flex(net):
            return _block_mask(kind, windows.get(kind or ""), positions)
        mask = inputs["attention_mask"]
        if kind not in windows and mask.dtype == net.dtype:
            return mask
        within = _within(kind, windows.get(kind or ""), positions[:, None, :, None], positions[:, None, None, :])
        return as_bias((mask == 0) & within, net.dtype)

    masks = {kind: mask_for(kind) for kind in ({*(layer_types(net) or windows)} if windows else [None])}
    mask: Any = masks if len(masks) > 1 else masks.popitem()[1]
    mask = by_branch(mask, positions) if kernel == "sdpa" and not windows else mask
    return {**inputs, "attention_mask": mask, "position_ids": positions + first_position, "use_cache": False}


def _block_mask(kind: str | None, window: int | None, positions: Tensor) -> Any:
    ends = subtree_ends(positions)

    def sees(line: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= query) & (query < ends[line, key])
        return is_ancestor & _within(kind, window, positions[line, query], positions[line, key])

    return block_mask(sees, positions)


def _within(kind: str | None, window: int | None, queries: Tensor, keys: Tensor) -> Tensor | bool:
    if window and kind == SLIDING:
        return keys > queries - window
    return keys // window == queries // window if window and kind == CHUNKED else True
