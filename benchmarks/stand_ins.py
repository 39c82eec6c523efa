"""What shows on a CPU how a GPU would run a step: a count of waits, and FlashAttention's kernels in plain torch."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn import functional as F
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, modeling_flash_attention_utils as flash
from transformers.integrations import flex_attention as flex

import lightning_text_buckets

_PACKAGE, _TORCH = (Path(each.__file__).parent for each in (lightning_text_buckets, torch))
_ON_HOST = str(_PACKAGE / "loading" / "host.py"), str(_TORCH / "optim"), __file__
_READS = "item tolist numpy cpu __array__ __bool__ __int__ __float__ __index__ __format__ __contains__ equal allclose"
_OF_UNKNOWN_SHAPE = "nonzero argwhere masked_select masked_scatter unique unique_consecutive bincount"
_WAITS = {*_READS.split(), *_OF_UNKNOWN_SHAPE.split()}


class Waits(TorchFunctionMode):
    """Counts by its line each call that would wait for a GPU: a read, a shape that values decide, a blocking copy.

    On a CPU no tensor shows where it would lie, so all count but those of `loading.host`, the optimizer's
    counters and the kernels below.
    """

    def __init__(self):
        super().__init__()
        self.lines = Counter()

    @property
    def ours(self):
        return {line: count for line, count in self.lines.items() if line.startswith(str(_PACKAGE))}

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if _would_wait(name := getattr(function, "__name__", ""), args, kwargs or {}):
            frame = sys._getframe(1)
            while frame.f_code.co_filename.startswith(str(_TORCH)) and not frame.f_code.co_filename.startswith(
                _ON_HOST
            ):
                frame = frame.f_back
            if not frame.f_code.co_filename.startswith(_ON_HOST):
                self.lines[f"{frame.f_code.co_filename}:{frame.f_lineno} {name}"] += 1
        return function(*args, **kwargs or {})


def _would_wait(name, args, kwargs):
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else args[1:2]
        return any(getattr(each, "dtype", None) is torch.bool or isinstance(each, list) for each in index)
    if name in ("tensor", "as_tensor"):
        return kwargs.get("device") is not None and not torch.is_tensor(args[0])
    if name == "to":
        return any(isinstance(each, torch.device) for each in args) and not kwargs.get("non_blocking")
    if name == "repeat_interleave":
        return "output_size" not in kwargs and torch.is_tensor(args[min(len(args) - 1, 1)])
    return name in _WAITS or (name == "where" and len(args) == 1) or name == "new_tensor"


def _flash(query, key, value, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    distances = torch.arange(query.shape[1])[:, None] + key.shape[1] - query.shape[1] - torch.arange(key.shape[1])
    before, after = (size if size >= 0 else torch.inf for size in window_size)
    visible = (distances <= before) & (-distances <= (0 if causal else after))
    heads_first = (each.transpose(1, 2) for each in (query, key, value))
    output = F.scaled_dot_product_attention(*heads_first, visible, dropout_p, scale=softmax_scale, enable_gqa=True)
    return output.transpose(1, 2)


def _flash_by_row(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    for bounds, longest, tokens in (cu_seqlens_q, max_seqlen_q, query), (cu_seqlens_k, max_seqlen_k, key):
        assert (bounds.dtype, bounds[0], bounds[-1]) == (torch.int32, 0, len(tokens))
        assert 0 <= bounds.diff().min() <= bounds.diff().max() <= longest
    rows = zip(
        *([slice(*row) for row in pairwise(each.tolist())] for each in (cu_seqlens_q, cu_seqlens_k)), strict=True
    )
    options = dropout_p, softmax_scale, causal, window_size
    return torch.cat(
        [_flash(query[None, q], key[None, k], value[None, k], *options)[0] for q, k in rows if q.start < q.stop]
    )


def _flex(query, key, value, *, block_mask, scale, enable_gqa, **_):
    """As the kernel does, it skips the blocks that are not listed, and asks ``mask_mod`` only about partial ones."""
    assert isinstance(block_mask, flex_attention.BlockMask), "a dense mask would skip no block"
    queries, keys, size = query.shape[2], key.shape[2], block_mask.BLOCK_SIZE
    partial = flex_attention.BlockMask.from_kv_blocks(block_mask.kv_num_blocks, block_mask.kv_indices)
    listed, is_partial = (
        each.to_dense().bool().repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)[..., :queries, :keys]
        for each in (block_mask, partial)
    )
    asked = flex_attention.create_mask(block_mask.mask_mod, len(query), 1, queries, keys, query.device)
    visible = listed & (asked | ~is_partial)
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=enable_gqa)


@contextmanager
def kernels_in_plain_torch():
    """Lets a CPU train under ``flash_attention_2`` and ``flex_attention``. All else is transformers' own."""
    kernels, make_mask = (
        (_flash, _flash_by_row, None, flash._pad_input, flash._unpad_input),
        flex_attention.create_block_mask,
    )
    with ExitStack() as stack:
        for replacement in (
            patch.object(
                PreTrainedModel, "_check_and_adjust_attn_implementation", lambda _, name, *__, **___: name or "sdpa"
            ),
            patch.multiple(flash, _lazy_imports=lambda *_, **__: kernels, _loaded_implementation=None),
            patch.object(flex, "compile_friendly_flex_attention", _flex),
            patch("transformers.masking_utils.create_block_mask", lambda _compile, **options: make_mask(**options)),
        ):
            stack.enter_context(replacement)
        yield
