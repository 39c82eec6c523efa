"""Keeps in float32 what half precision would spoil, while the rest of a network is in bfloat16 or float16."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_HALF = (torch.bfloat16, torch.float16)
# Small updates to an adapter would be rounded away, and rounded frequencies give far positions other angles.
_DELICATE = re.compile(r"\.(lora_|trainable_tokens_delta)|inv_freq$")


@contextmanager
def keeping_float32(net: nn.Module, head: Collection[nn.Module]) -> Iterator[None]:
    """Whatever the block casts or adds, adapters, RoPE's frequencies and a trained ``head`` end in float32 at least."""
    before = {name: each.data for name, each in _delicate(net, head).items()}
    yield
    for name, each in _delicate(net, head).items():
        if each.dtype in _HALF:
            each.grad, each.data = None, before.get(name, each.data).to(each.device, torch.float32)
    if any(each.dtype in _HALF for each in net.parameters()):
        for layer in (layer for part in head for layer in part.modules() if layer._parameters):
            if cast_inputs not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(cast_inputs)


def cast_for_export(net: Any, dtype: torch.dtype) -> None:
    """Weights that transformers loads in float32 under this ``dtype``, such as some routers' biases, stay so."""
    spared = [*(net._keep_in_fp32_modules_strict or ())]
    spared += net._keep_in_fp32_modules or () if dtype is torch.float16 else ()
    for name, each in net.named_parameters():
        if each.is_floating_point() and not any(part in name for part in spared):
            each.data = each.data.to(dtype)


def _delicate(net: nn.Module, head: Collection[nn.Module]) -> dict[str, Tensor]:
    trained = {each for part in head for each in part.parameters()}
    tensors = (*net.named_parameters(), *net.named_buffers())
    return {name: each for name, each in tensors if each in trained or _DELICATE.search(name)}


def cast_inputs(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = next(layer.parameters()).dtype
    return tuple(each.to(dtype) if isinstance(each, Tensor) and each.is_floating_point() else each for each in inputs)
