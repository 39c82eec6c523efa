"""Gives a pretrained decoder the masks for rows that share their beginnings."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_text_buckets.loading.batch import as_bias
from lightning_text_buckets.loading.windows import CHUNKED, SLIDING, attention_windows, layer_types


def with_tree_masks(net: Any, inputs: Mapping[str, Any], first_position: int) -> dict[str, Any]:
    """The batch's mask in the network's type. A layer with a window gets it by positions, not by places."""
    if (kernel := net.config._attn_implementation) not in ("sdpa", "eager"):
        raise ValueError(f'Shared prefixes need attn_implementation="sdpa" or "eager", got {kernel!r}')
    positions, mask = inputs["position_ids"], inputs["attention_mask"]
    if windows := attention_windows(net):
        masks = {
            kind: as_bias((mask == 0) & _within(kind, windows.get(kind), positions), net.dtype)
            for kind in layer_types(net) or windows
        }
        mask = masks if len(masks) > 1 else masks.popitem()[1]
    elif mask.dtype != net.dtype:
        mask = as_bias(mask == 0, net.dtype)
    return {**inputs, "attention_mask": mask, "position_ids": positions + first_position, "use_cache": False}


def _within(kind: str, window: int | None, positions: Tensor) -> Tensor | bool:
    queries, keys = positions[:, None, :, None], positions[:, None, None, :]
    if window and kind == SLIDING:
        return keys > queries - window
    return keys // window == queries // window if window and kind == CHUNKED else True
