"""Runs a pretrained model on a packed batch, and its output layer on the places that count."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch


def same_row(query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Which keys each query may see in packed sequences, where each position 0 begins a row."""
    queries, keys = ((positions == 0).cumsum(1) for positions in (query_positions, key_positions))
    return queries[:, None, :, None] == keys[:, None, None, :]


def is_decoder(net: Any) -> bool:
    return any(getattr(part, "is_causal", False) for part in net.modules())


def for_each_token(net: Any, inputs: Mapping[str, Any], first_position: int, *, causal: bool) -> dict[str, Any]:
    """What keeps rows apart in one stack of layers. A decoder finds them in ``position_ids``, if it has no cache."""
    positions = inputs["position_ids"]
    own = {"use_cache": False} if causal else {"attention_mask": _bias(net, same_row(positions, positions))}
    return {**inputs, **own, "position_ids": positions + first_position}


def read_places(net: Any, batch: Batch) -> Tensor:
    """The place that a classifier's head reads in each row: the first or, in a decoder, the last that is no pad."""
    ids = batch["input_ids"]
    places = batch.unpack(torch.arange(ids.numel(), device=ids.device).view_as(ids))
    if not is_decoder(net):
        return places[:, :1].contiguous()
    read = places * (ids.flatten()[places] != net.config.pad_token_id)
    return torch.maximum(read.max(1, keepdim=True).values, places[:, :1])


def classify(net: Any, inputs: Mapping[str, Any], places: Tensor) -> Tensor:
    """The layers get the packed inputs, and the head gets rows of one token: the one that it reads."""
    with replaced(net, net.base_model, _WithInputs(net.base_model, inputs, places)):
        return net(input_ids=inputs["input_ids"].flatten()[places], attention_mask=torch.ones_like(places)).logits


def translate(net: Any, inputs: Mapping[str, Any]) -> Tensor:
    """An encoder-decoder takes one mask for the encoder and for attending to it, and here the two differ."""
    source, target = inputs["position_ids"], inputs["decoder_position_ids"]
    if (previous := inputs.get("decoder_input_ids")) is None:
        previous = inputs["labels"].roll(1, 1)
        previous = previous.masked_fill(previous == IGNORED_LABEL, net.config.pad_token_id)
        previous = previous.masked_fill(target == 0, net.config.decoder_start_token_id)
    own = {"input_ids": inputs["input_ids"], "attention_mask": _bias(net, same_row(source, source))}
    with replaced(net, net.get_encoder(), _WithInputs(net.get_encoder(), own)):
        return net(
            input_ids=inputs["input_ids"],
            attention_mask=_bias(net, same_row(target, source)),
            decoder_input_ids=previous,
            decoder_attention_mask=_bias(net, same_row(target, target).tril()),
            use_cache=False,
        ).logits


def logits_at(net: Any, inputs: Mapping[str, Any], mask: Tensor) -> Tensor:
    """The output layer skips all other places. Over a large vocabulary, it is much of a small model's work."""
    places = mask.flatten().nonzero()[:, 0]
    torch._dynamo.maybe_mark_dynamic(places, 0)  # their number changes even where the batch's shape does not
    with replaced(net, net.get_output_embeddings(), _AtPlaces(net.get_output_embeddings(), places)):
        return net(**inputs).logits[0]


def _bias(net: Any, visible: Tensor) -> Tensor:
    """A mask as what is added to the scores. Eager attention would misread truth values."""
    return torch.zeros_like(visible, dtype=net.dtype).masked_fill_(~visible, torch.finfo(net.dtype).min)


@contextmanager
def replaced(net: Any, part: nn.Module, stand_in: nn.Module) -> Iterator[None]:
    """Unlike a hook that comes and goes, this is seen by ``torch.compile``."""
    name = next(name for name, each in net.named_modules() if each is part)
    net.set_submodule(name, stand_in)
    try:
        yield
    finally:
        net.set_submodule(name, part)


class _WithInputs(nn.Module):
    """Calls a stack of layers with these inputs, whatever it is given, and keeps the states at some places."""

    def __init__(self, stack: nn.Module, inputs: Mapping[str, Any], places: Tensor | None = None) -> None:
        super().__init__()
        self.stack, self.inputs, self.places = stack, dict(inputs), places

    def forward(self, *_: Any, **__: Any) -> Any:
        output = self.stack(**self.inputs)
        if self.places is not None:
            output["last_hidden_state"] = states = output.last_hidden_state.flatten(0, 1)[self.places]
            if (pooler := getattr(self.stack, "pooler", None)) is not None:
                output["pooler_output"] = pooler(states)
        return output


class _AtPlaces(nn.Module):
    def __init__(self, layer: Any, places: Tensor) -> None:
        super().__init__()
        self.layer, self.places = layer, places

    @property
    def weight(self) -> Tensor:
        return self.layer.weight  # some models ask for its type

    def forward(self, states: Tensor) -> Tensor:
        return self.layer(states.flatten(0, 1)[self.places][None])
