"""The highest learning rate at which a model keeps what it learned in pretraining."""

import math

from torch import nn

from lightning_text_buckets.callbacks.rates import Rates

FULL_CAP = 1e-4
LORA_CAP = 1e-3


def fine_tuning_cap(model: nn.Module, rates: Rates) -> float:
    """The cap on the rate of the fastest parameter group. It is infinite where no pretrained network is trained."""
    pretrained = _pretrained_parameters(model)
    adapters = {each for name, each in model.named_parameters() if "lora_" in name and each.requires_grad}
    share = rates.highest_share({each for each in pretrained if each.requires_grad} | adapters)
    if not (pretrained and share):
        return math.inf
    factor = getattr(getattr(model, "objective", None), "lr_factor", 1)
    return float(f"{factor * (LORA_CAP if adapters else FULL_CAP) / share:.3g}")


def _pretrained_parameters(model: nn.Module) -> set[nn.Parameter]:
    """``from_pretrained`` marks each weight that it loads, and the network. A copy keeps only the network's mark.

    The network's name would not do, as one that is built from a downloaded config has the name too.
    """
    found = {each for each in model.parameters() if getattr(each, "_is_hf_initialized", False)}
    for part in model.modules():
        if getattr(part, "is_pretrained", False) is True:
            found.update(part.parameters())
        elif "_weight_conversions" in vars(part):
            found.update(getattr(part, "base_model", part).parameters())
    return found
