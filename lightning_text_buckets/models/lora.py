"""Low-rank adapters, through peft. They are put into the network itself, so it keeps its class and its methods."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

try:
    import peft
except ImportError as error:
    raise ImportError("lora= needs peft: pip install 'lightning-text-buckets[lora]'") from error


def add_adapters(net: Any, options: bool | Mapping[str, Any], *, trains_head: bool) -> None:
    """Freeze all but the adapters and a classifier's head. By default, every linear layer below the head gets one."""
    if not isinstance(options, bool | Mapping):
        raise ValueError(
            f"lora must be True, or a mapping of LoraConfig's options such as {{'r': 16}}, got {options!r}"
        )
    options = dict(options) if isinstance(options, Mapping) else {}
    if "modules_to_save" in options:
        raise ValueError("lora may not set modules_to_save: the head is trained anyway, and all weights are saved")
    head = _head(net) if trains_head else [net.get_output_embeddings()]
    in_head = {part for each in head for part in each.modules()}
    layers = {name: part for name, part in net.named_modules() if isinstance(part, nn.Linear | Conv1D)}
    found: dict[str, Any] = {
        "target_modules": [name for name, layer in layers.items() if layer not in in_head],
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
    }
    peft.inject_adapter_in_model(peft.LoraConfig(**found | options), net)
    for part in head if trains_head else ():
        part.requires_grad_(True)


def merge_adapters(net: Any) -> None:
    """Add each adapter to its layer's weights, and take it out."""
    for name, layer in list(net.named_modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
            net.set_submodule(name, layer.get_base_layer())
    del net.peft_config


def _head(net: Any) -> list[nn.Module]:
    parts = [part for part in net.children() if part is not net.base_model]
    return [*parts, pooler] if (pooler := getattr(net.base_model, "pooler", None)) is not None else parts
