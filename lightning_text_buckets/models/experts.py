"""The routers of a mixture of experts, and the loss that keeps them from sending every token to a few."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_ROUTER = re.compile(r"(^|\.)(gate|wg|shared_expert_gate|\w*router\w*)(\.|$)")
# The losses of transformers' outputs, and the options of a config that weigh them.
_COEFFICIENTS = {"aux_loss": ("router_aux_loss_coef", "aux_loss_coef"), "z_loss": ("router_z_loss_coef", "z_loss_coef")}


def has_experts(net: Any) -> bool:
    return any("expert" in name for name, _ in net.named_modules())


def is_router(net: Any, name: str) -> bool:
    return bool(_ROUTER.search(name)) and has_experts(net)


@contextmanager
def balancing_losses(net: Any, withheld_mask: Callable[[], Tensor | None]) -> Iterator[list[Tensor]]:
    """Gathers the weighted loss of each pass that trains. transformers adds it only to a loss of its own.

    ``withheld_mask`` gives the mask of padding for a pass in which the network gets none.
    """
    losses: list[Tensor] = []
    config = net.config.get_text_config()
    weights = {loss: sum(getattr(config, name, 0) or 0 for name in names) for loss, names in _COEFFICIENTS.items()}

    def ask(net: Any, args: Any, inputs: dict[str, Any]) -> Any:
        return args, inputs | {"output_router_logits": net.training and torch.is_grad_enabled()}

    def keep(net: Any, args: Any, inputs: dict[str, Any], output: Any) -> None:
        ids = args[0] if args else inputs["input_ids"]
        if not inputs["output_router_logits"]:
            return
        real = _real_tokens(
            ids, {"attention_mask": withheld_mask()} | {k: v for k, v in inputs.items() if v is not None}
        )
        found = dict(output)
        is_balanced = "aux_loss" in found or ("router_logits" in found and not net.can_generate())
        if is_balanced and (chosen := getattr(config, "num_experts_per_tok", None)):
            found["aux_loss"] = _imbalance(output.router_logits, real.flatten(), chosen)
        parts = [weight * each for key, each in found.items() for loss, weight in weights.items() if key.endswith(loss)]
        if parts:
            losses.append(sum(parts[1:], parts[0]) * real.any())

    with ExitStack() as hooks:
        if any(weights.values()):
            part = net if net.can_generate() else net.base_model  # no other head reports its routers
            hooks.enter_context(part.register_forward_pre_hook(ask, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(keep, with_kwargs=True))
        yield losses


def _real_tokens(ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    """Filler and the padding of packed rows look like rows of one token, from which a decoder learns nothing."""
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask.bool() & (mask.sum(1, keepdim=True) > 1)
    if (positions := inputs.get("position_ids")) is None:
        return torch.ones_like(ids, dtype=torch.bool)
    goes_on = positions.diff() == 1
    return F.pad(goes_on, (1, 0)) | F.pad(goes_on, (0, 1))


def _imbalance(router_logits: tuple[Tensor, ...], real: Tensor, chosen: int) -> Tensor:
    """The loss of Switch Transformers over all layers, as transformers takes it, which would count packed padding."""
    probabilities = torch.stack([each.flatten(0, -2) for each in router_logits]).float().softmax(-1)
    # To select the real tokens would wait for the device.
    weights = real[:, None] / (real.sum().clamp(min=1) * len(router_logits))
    choices = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(chosen).indices, 1)
    shares, means = ((each * weights).sum((0, 1)) for each in (choices, probabilities))
    return len(shares) * (shares * means).sum()
