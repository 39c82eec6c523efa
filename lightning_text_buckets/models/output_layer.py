"""Runs a pretrained network's output layer on only the places that count, and its loss in chunks.

Over a large vocabulary, that layer is much of a small model's work, and its logits are most of a step's memory.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_text_buckets.core.chunked_loss import (
    LogitTransform,
    Targets,
    chunk_size,
    layer_cross_entropy,
    linear_cross_entropy,
)
from lightning_text_buckets.loading.batch import Places
from lightning_text_buckets.loading.generators import read_generators, write_generators
from lightning_text_buckets.models.packed_inputs import replaced

# Powers of two, so that a scale and a cap can be read off what a network makes of them with no rounding.
_TINY, _HUGE = 2.0**-24, 2.0**24
_USUAL_RANGE = 64


def logits_at(net: Any, inputs: Mapping[str, Any], places: Places) -> Tensor:
    for each in places:
        torch._dynamo.maybe_mark_dynamic(each, 0)  # their number changes even where the batch's shape does not
    with replaced(net, net.get_output_embeddings(), _AtPlaces(net.get_output_embeddings(), places)):
        return net(**inputs).logits[0]


class ChunkedOutput:
    """Takes a network's cross-entropy from the states below its output layer.

    Networks scale or cap that layer's values under many names, so no config is read. In the first pass, the layer gives
    known values, and the network's logits show what it does to them. One that does anything else keeps whole logits.
    """

    def __init__(self) -> None:
        self._transform: LogitTransform | None = None
        self._is_unknown = False

    def cross_entropy(
        self, net: Any, inputs: Mapping[str, Any], places: Places, targets: Targets, *, sharded: bool
    ) -> Tensor | None:
        """None where whole logits are needed, or would be no larger than a chunk."""
        layer = net.get_output_embeddings()
        if self._is_unknown or "labels" in inputs or not _can_chunk(layer, sharded=sharded):
            return None
        if any(map(_is_users, net._forward_hooks.values())):  # such a hook would get the stand-in's values as logits
            return None
        if not sharded and len(targets.ids) <= chunk_size(layer.out_features):  # ranks must make the same passes
            return None
        generators = read_generators(net.device) if self._transform is None else None
        stand_in = _KeepsStates(layer, net.device)

        def score(net: Any, _: Any, output: Any) -> None:
            offset = getattr(net, "final_logits_bias", None)  # BART's, which a checkpoint may change
            if self._transform is None and stand_in.states is not None:
                self._transform = _transform_between(stand_in.values, output.logits, offset)
            if self._transform is None or output.logits.requires_grad:
                self._is_unknown = True
            else:
                states, transform = stand_in.states[places], self._transform._replace(offset=offset)
                output["logits"] = _cross_entropy(layer, states, targets, transform)

        # A sharded network has its weights only until its forward pass ends. Elsewhere a hook would upset the compiler.
        with (
            replaced(net, layer, stand_in),
            net.register_forward_hook(score, prepend=True) if sharded else nullcontext(),
        ):
            output = net(**inputs)
        if not sharded:
            score(net, None, output)
        if self._is_unknown and generators is not None:
            write_generators(generators, net.device)  # or a resumed run would draw other dropout
        return None if self._is_unknown else output.logits


def _can_chunk(layer: Any, *, sharded: bool) -> bool:
    """A hook may read the logits, or gather them from other ranks. Those of ``fully_shard`` only bring the weights."""
    if not hasattr(layer, "out_features") or (sharded and not _is_plain(layer)):
        return False
    return max(len(layer._forward_pre_hooks), len(layer._forward_hooks)) <= hasattr(layer, "unshard")


def _is_users(hook: Any) -> bool:
    """Our own hooks, and those that shard a network, read no logits."""
    return not str(getattr(hook, "__module__", "")).startswith(("lightning_text_buckets.", "torch.distributed."))


def _is_plain(layer: nn.Module) -> bool:
    return type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)


def _cross_entropy(layer: Any, states: Tensor, targets: Targets, transform: LogitTransform) -> Tensor:
    if not _is_plain(layer):
        return layer_cross_entropy(states, layer, layer.out_features, targets, transform)
    with _forward_of(layer, lambda states: linear_cross_entropy(states, layer.weight, layer.bias, targets, transform)):
        return layer(states)  # a layer that is sharded by itself gathers its weights when it is called


@contextmanager
def _forward_of(layer: nn.Module, forward: Any) -> Iterator[None]:
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _transform_between(values: Tensor, logits: Tensor, offset: Tensor | None) -> LogitTransform | None:
    """The transform that turns these values into these logits, if there is one."""
    if logits.shape != values.shape:
        return None
    if offset is not None:
        transform = LogitTransform()
    else:
        of_tiny, of_huge = logits[0, 0, :2].tolist()
        transform = LogitTransform(of_tiny / _TINY, of_huge if 0 < of_huge < of_tiny / _TINY * _HUGE / 2 else None)
    fits = torch.allclose(transform._replace(offset=offset)(values), logits.to(values), rtol=2e-6, atol=1e-6)
    return transform if fits else None


class _StandIn(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    @property
    def weight(self) -> Tensor:
        return self.layer.weight  # some models ask for its type


class _AtPlaces(_StandIn):
    def __init__(self, layer: Any, places: Places) -> None:
        super().__init__(layer)
        self.places = places

    def forward(self, states: Tensor) -> Tensor:
        return self.layer(states[self.places][None])


class _KeepsStates(_StandIn):
    """Gives known values for a single place, whatever the states are."""

    def __init__(self, layer: Any, device: torch.device) -> None:
        super().__init__(layer)
        dtype = torch.promote_types(layer.weight.dtype, torch.float32)
        values = torch.linspace(-_USUAL_RANGE, _USUAL_RANGE, layer.out_features, dtype=dtype, device=device)
        values[:1], values[1:2] = _TINY, _HUGE
        self.values = values[None, None]
        self.states: Any = None

    def forward(self, states: Tensor) -> Tensor:
        if states.ndim != 3:  # ProphetNet has several states for each place
            return self.layer(states)
        self.states = states
        return self.values.clone()
