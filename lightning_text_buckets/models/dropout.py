"""Turns a network's dropout off. Evaluation mode would also turn off gradient checkpointing."""

import copy
import inspect
import re
from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd


def remove_dropout(net: nn.Module) -> None:
    """Many layers keep their rate as a number, such as ``attention_dropout``. The config stays, for exports."""
    for part in net.modules():
        if isinstance(part, _DropoutNd):
            part.p = 0.0
        vars(part).update(_zero_rates(part))
        if (rates := _zero_rates(config := vars(part).get("config"))) and _is_layer_that_reads_config(part):
            vars(part)["config"] = own = copy.copy(config)
            vars(own).update(rates)


def _zero_rates(holder: Any) -> dict[str, float]:
    found = getattr(holder, "__dict__", {}).items()
    return {name: 0.0 for name, rate in found if "drop" in name and type(rate) is float and rate}


def _is_layer_that_reads_config(part: nn.Module) -> bool:
    """Falcon's layers look their rate up in each pass. All others keep the one config, and so follow its changes."""
    if hasattr(part, "save_pretrained") or not type(part).forward.__module__.startswith("transformers"):
        return False
    return bool(re.search(r"self\.config\.\w*drop", inspect.getsource(type(part).forward)))
