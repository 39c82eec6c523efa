"""Runs a pretrained model on a packed batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, as_bias
from lightning_text_buckets.loading.packing import PackingRefused, uses_flash
from lightning_text_buckets.models.attention import is_decoder, rows_apart, same_row


def for_each_token(net: Any, inputs: Mapping[str, Any], first_position: int, *, causal: bool) -> dict[str, Any]:
    """The inputs of one stack of layers, with what keeps rows apart."""
    return {**inputs, **rows_apart(net, inputs, causal=causal), "position_ids": inputs["position_ids"] + first_position}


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


@contextmanager
def translating(net: Any, inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives an encoder-decoder's inputs. It takes one mask for the encoder and for attending to it, which differ."""
    if uses_flash(net):
        raise PackingRefused(
            f"Under {net.config._attn_implementation}, an encoder-decoder cannot keep packed rows apart. Give the "
            "model attn_implementation='sdpa', or use a policy that pads, such as MaxTokens."
        )
    source, target = inputs["position_ids"], inputs["decoder_position_ids"]
    if (previous := inputs.get("decoder_input_ids")) is None:
        previous = inputs["labels"].roll(1, 1)
        previous = previous.masked_fill(previous == IGNORED_LABEL, net.config.pad_token_id)
        previous = previous.masked_fill(target == 0, net.config.decoder_start_token_id)
    own = {"input_ids": inputs["input_ids"], "attention_mask": as_bias(same_row(source, source), net.dtype)}
    with replaced(net, net.get_encoder(), _WithInputs(net.get_encoder(), own)):
        yield {
            "input_ids": inputs["input_ids"],
            "attention_mask": as_bias(same_row(target, source), net.dtype),
            "decoder_input_ids": previous,
            "decoder_attention_mask": as_bias(same_row(target, target).tril(), net.dtype),
            "use_cache": False,
        }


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
