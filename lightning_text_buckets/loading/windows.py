"""The sliding windows of transformers' decoders. A mask of four dimensions is used as given, and so drops them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_text_buckets.loading.packing import PackingRefused

SLIDING, CHUNKED = "sliding_attention", "chunked_attention"
_OPTIONS = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}


def layer_types(net: Any) -> set[str]:
    """The kinds of layer for which a network takes a mask each. It is empty where all layers take one mask."""
    return set(getattr(net.config.get_text_config(), "layer_types", None) or ())


def attention_windows(net: Any) -> dict[str, int]:
    """For each kind of layer that does not see all of a long row, the most tokens that it sees."""
    config, kinds = net.config.get_text_config(), layer_types(net)
    sizes = {kind: getattr(config, option, None) for kind, option in _OPTIONS.items() if kind in kinds or not kinds}
    return {kind: size for kind, size in sizes.items() if size}


def refuse_dropped_window(net: Any, args: Any, inputs: Mapping[str, Any]) -> None:
    """A forward pre-hook. Outputs cannot tell: a row just past the window differs by less than bfloat16 rounds."""
    mask, windows = inputs.get("attention_mask"), attention_windows(net)
    if not windows or not isinstance(mask, Tensor) or mask.ndim != 4:
        return
    seen = int((mask == 0 if mask.is_floating_point() else mask).sum(-1).max())
    if seen > (window := min(windows.values())):
        raise PackingRefused(
            f"Your {type(net).__name__} attends within a window of {window:,} tokens, which the mask of shared "
            f"prefixes would lift for a row of {seen:,}. Use HuggingFaceModel, which keeps the window, or give the "
            f"DataModule max_length={window}, or leave out share_prefixes."
        )
