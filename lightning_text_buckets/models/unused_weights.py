"""Tells DDP to look for weights that a step leaves without a gradient, where a network can have any."""

from typing import Any

import torch
from torch import Tensor

from lightning_text_buckets.models.experts import has_experts
from lightning_text_buckets.models.running import sharing_weights
from lightning_text_buckets.models.token_ids import count_embeddings

_PROBE_TOKENS = 4


def allow_unused_weights(trainer: Any, net: Any) -> None:
    """Call it before the strategy wraps the model. The search costs time in each step, and the user's choice holds."""
    options = getattr(trainer.strategy, "_ddp_kwargs", None)
    if options is not None and not options.keys() & {"find_unused_parameters", "static_graph"} and _may_skip(net):
        options["find_unused_parameters"] = True


def _may_skip(net: Any) -> bool:
    if has_experts(net) or any(getattr(part, "layerdrop", 0) for part in net.modules()):
        return True
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        ids = torch.arange(5, 5 + _PROBE_TOKENS, device=net.device)[None] % count_embeddings(net.config)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        try:
            output = sharing_weights(net)(
                **inputs | ({"decoder_input_ids": ids} if net.config.is_encoder_decoder else {})
            )
        except Exception:  # a kernel may need a GPU, or a head its end token; to search is always right
            return True
    reached = _weights_behind(output[0])
    return any(each.requires_grad and each not in reached for each in net.parameters())


def _weights_behind(output: Tensor) -> set[Tensor]:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
