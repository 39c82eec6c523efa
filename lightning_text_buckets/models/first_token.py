"""Spares an encoder's last layer the work that a classifier's head never reads."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from lightning_text_buckets.models.packed_inputs import replaced

# For classifiers whose head reads only the first token: their layers, and the part of one that follows attention.
_LIKE_BERT = "encoder.layer", "attention.output"
_PARTS = {
    "BertForSequenceClassification": _LIKE_BERT,
    "CamembertForSequenceClassification": _LIKE_BERT,
    "DistilBertForSequenceClassification": ("transformer.layer", "sa_layer_norm"),
    "ElectraForSequenceClassification": _LIKE_BERT,
    "MPNetForSequenceClassification": ("encoder.layer", "attention.LayerNorm"),
    "RobertaForSequenceClassification": _LIKE_BERT,
    "XLMRobertaForSequenceClassification": _LIKE_BERT,
}


def only_first_token(net: Any) -> AbstractContextManager[None]:
    """After the last attention no token affects another, so the rest of that layer can skip all but the first."""
    # A hook may read the other tokens.
    if type(net).__name__ not in _PARTS or any(
        part._forward_hooks or part._forward_pre_hooks for part in net.modules()
    ):
        return nullcontext()
    layers, name = _PARTS[type(net).__name__]
    layer = net.base_model.get_submodule(layers)[-1]
    # Checkpointing repeats the layer in the backward pass, after it has been restored. Chunks need a whole row.
    if getattr(layer, "gradient_checkpointing", False) or net.config.chunk_size_feed_forward:
        return nullcontext()
    part = layer.get_submodule(name)
    return replaced(net, part, _OnFirstToken(part))


class _OnFirstToken(nn.Module):
    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, *states: Tensor) -> Tensor:
        return self.part(*(each[:, :1] for each in states))
