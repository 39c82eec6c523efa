"""Turns a network's dropout off. Evaluation mode would also turn off gradient checkpointing."""

from torch import nn
from torch.nn.modules.dropout import _DropoutNd


def remove_dropout(net: nn.Module) -> None:
    """Many layers keep their rate as a number, such as ``attention_dropout``. The config stays, for exports."""
    for part in net.modules():
        if isinstance(part, _DropoutNd):
            part.p = 0.0
        vars(part).update({name: 0.0 for name, rate in vars(part).items() if "drop" in name and type(rate) is float})
