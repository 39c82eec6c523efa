"""Low-rank adapters, through peft. They are put into the network itself, so it keeps its class and its methods."""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.models.experts import is_router

try:
    import peft
except ImportError as error:
    raise ImportError("lora= needs peft: pip install 'lightning-text-buckets[lora]'") from error

# Tests show that these export the logits that were trained. The others need calls or inputs of their own.
_OPTIONS = """r lora_alpha lora_dropout target_modules exclude_modules target_parameters layers_to_transform
    layers_pattern rank_pattern alpha_pattern bias lora_bias use_dora use_rslora init_lora_weights fan_in_fan_out
    trainable_token_indices ensure_weight_tying task_type"""
_STARTS = re.compile(r"True|False|gaussian|orthogonal|olora|pissa(_niter_\d+)?")


def checked_options(options: bool | Mapping[str, Any], *, is_new: bool) -> dict[str, Any]:
    """The options of ``LoraConfig``, as plain values. A run that has begun keeps any that import nothing."""
    if not isinstance(options, bool | Mapping):
        raise ValueError(
            f"lora must be True, or a mapping of LoraConfig's options such as {{'r': 16}}, got {options!r}"
        )
    options = plain(options) if isinstance(options, Mapping) else {}
    if options.get("modules_to_save"):
        raise ValueError("lora may not set modules_to_save: a head and the vectors of added tokens are trained anyway")
    defaults = peft.LoraConfig().to_dict()
    for name, value in options.items():
        if name not in defaults:
            raise ValueError(f"lora has {name!r}, which is no option of peft's LoraConfig")
        is_known = _STARTS.fullmatch(str(value)) if name == "init_lora_weights" else name in _OPTIONS.split()
        if not is_known and value != defaults[name] and (is_new or name.startswith("megatron")):
            raise ValueError(
                f"lora may not set {name}={value!r:.80}: the export might not be the model that was trained"
            )
    return options


def with_targets(net: Any, options: Mapping[str, Any], head: list[nn.Module], *, spares: bool) -> dict[str, Any]:
    """By default each linear layer below the head gets an adapter, and ``spares`` leaves out routers and towers."""
    skipped = {part for each in (*head, net.get_output_embeddings()) if each for part in each.modules()}
    layers = {name: part for name, part in net.named_modules() if isinstance(part, nn.Linear | Conv1D)}
    names, options = [name for name, layer in layers.items() if layer not in skipped], dict(options)
    if spares:
        towers = {part for tower in _towers(net) for part in tower.modules()}
        names = [name for name in names if layers[name] not in towers and not is_router(net, name)]
        if options.get("target_modules") == "all-linear":
            del options["target_modules"]
        if options.get("layers_to_transform") is not None:  # peft would take whole names from any layer
            names = sorted({name.rpartition(".")[2] for name in names})
    has_transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    return {"target_modules": names, "fan_in_fan_out": has_transposed} | options


def add_adapters(net: Any, options: Mapping[str, Any]) -> Any:
    """Freeze all but the new adapters. Returns peft's tuner, which can merge them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")  # which merge_adapters sees to
        return peft.LoraModel(net, peft.LoraConfig(**copy.deepcopy(options)), "default")


def remove_adapters(net: Any) -> None:
    for name, layer in reversed(_adapted(net).items()):
        net.set_submodule(name, layer.get_base_layer())
    del net.peft_config


def check_exportable(net: Any, outputs: nn.Module | None) -> None:
    """Raise for adapters that could not be merged. ``outputs`` is the layer that is matched to the data's classes."""
    uses = Counter(id(each) for part in net.modules() for each in part.parameters(recurse=False))
    can_untie = net.can_generate() and not net.config.is_encoder_decoder
    for name, layer in _adapted(net).items():
        if outputs in layer.modules():
            raise ValueError(f"lora may not target {name}, which is trained whole. Leave it out of target_modules.")
        if not can_untie and any(uses[id(each)] > 1 for each in layer.get_base_layer().parameters(recurse=False)):
            raise ValueError(
                f"lora may not target {name.removesuffix('.token_adapter')}: other layers of a {type(net).__name__} "
                "share its weights, and would change with them in the export."
            )


def merge_adapters(net: Any, options: Mapping[str, Any], weights: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Give a network without weights those of one with adapters, merged. ``weights`` stay as they are."""
    tuner = add_adapters(net, {**options, "init_lora_weights": True})
    net.load_state_dict(weights, assign=True)
    for layer in _adapted(net).values():
        for each in layer.get_base_layer().parameters(recurse=False):
            each.data = each.data.to(torch.promote_types(each.dtype, dtype), copy=True)
    was_tied = getattr(net.config, "tie_word_embeddings", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        tuner.merge_and_unload()
    if was_tied and not net.config.tie_word_embeddings:
        is_tied = torch.equal(net.get_input_embeddings().weight, net.get_output_embeddings().weight)
        net.config.tie_word_embeddings = net.config.get_text_config().tie_word_embeddings = is_tied


def _adapted(net: Any) -> dict[str, Any]:
    tuned = peft.tuners.tuners_utils.BaseTunerLayer
    return {name: part for name, part in net.named_modules() if isinstance(part, tuned)}


def _towers(net: Any) -> list[nn.Module]:
    """The parts that read images or sound, which a batch of text never reaches."""
    parts = (part for part in net.modules() if isinstance(part, PreTrainedModel) and part is not net)
    others = [getattr(net.config, name, None) for name in net.config.sub_configs if re.match("vision|audio", name)]
    return [part for part in parts if any(type(part.config) is type(config) for config in others)]
