"""The cross-entropy of an output layer, a few labels at a time, so that the logits of all are never held at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_text_buckets.loading.batch import widened

CHUNK_LOGITS = 2**24  # 64 MiB in float32
LEAST_CHUNK_LABELS = 256  # with fewer, reading the layer's weights would take longer than multiplying by them
_MOST_CHUNK_LABELS = 1024
_TIMES_SMALLER_ON_CPU = 16  # a GPU pays for each kernel that it starts, and a CPU for memory beyond its cache
_PARTS_OF_PRODUCT = 4


class Targets(NamedTuple):
    """What some logits are scored against.

    Attributes:
        ids: The right token for each line of logits.
        smoothing: The share of its probability that is spread over all tokens.
        weights: With these, the result is the losses' weighted sum, whose gradient takes less work.
    """

    ids: Tensor
    smoothing: float = 0.0
    weights: Tensor | None = None

    def cross_entropy(self, logits: Tensor) -> Tensor:
        return self.reduce(F.cross_entropy(widened(logits), self.ids, reduction="none", label_smoothing=self.smoothing))

    def reduce(self, losses: Tensor) -> Tensor:
        return losses if self.weights is None else (torch.where(self.weights > 0, losses, 0) * self.weights).sum()


class LogitTransform(NamedTuple):
    """What a network does to its output layer's values: ``cap * tanh(values * scale / cap) + offset``."""

    scale: float = 1.0
    cap: float | None = None
    offset: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        if self.cap is not None:
            values = (values * (self.scale / self.cap)).tanh() * self.cap
        elif self.scale != 1:
            values = values * self.scale
        return values if self.offset is None else values + self.offset


_UNCHANGED = LogitTransform()


def chunk_size(vocabulary: int) -> int:
    return max(CHUNK_LOGITS // vocabulary, LEAST_CHUNK_LABELS)


def _linear_chunk_size(weight: Tensor) -> int:
    return chunk_size(len(weight) * (_TIMES_SMALLER_ON_CPU if weight.is_cpu else 1))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, transform: LogitTransform = _UNCHANGED
) -> Tensor:
    """The cross-entropy of ``transform(F.linear(states, weight, bias))``, for states of ``[labels, width]``."""
    if len(states) <= _linear_chunk_size(weight):
        return targets.cross_entropy(transform(widened(F.linear(states, weight, bias))))
    device = states.device.type
    is_autocast = torch.is_autocast_enabled(device) and weight.dtype is not torch.float64
    job = _Job(targets, transform, torch.get_autocast_dtype(device) if is_autocast else weight.dtype)
    if not torch.is_grad_enabled():
        return targets.reduce(job.run(states, weight, bias)[0])
    return _ChunkedLoss.apply(states, weight, bias, job)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def layer_cross_entropy(
    states: Tensor, layer: Callable[[Tensor], Tensor], vocabulary: int, targets: Targets, transform: LogitTransform
) -> Tensor:
    """For a layer of any kind, such as one with adapters. The backward pass calls it again for each chunk."""

    def losses_of(states: Tensor, ids: Tensor) -> Tensor:
        return Targets(ids, targets.smoothing).cross_entropy(transform(widened(layer(states))))

    size = chunk_size(vocabulary)
    chunks = zip(states.split(size), targets.ids.split(size), strict=True)
    return targets.reduce(torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks]))


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass where it can, since computing the logits again costs a third more.

    A state's gradient can be scaled afterwards. The layer's adds up all labels, and so needs their weights. In float16
    it also needs the GradScaler's factor, which only the backward pass brings.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, job: "_Job") -> Tensor:
        needed, weights = ctx.needs_input_grad[:3], job.targets.weights
        is_early = (weights is not None or not any(needed[1:])) and job.dtype is not torch.float16
        losses, gradients = job.run(states, weight, bias, needed if is_early else (False,) * 3, weights)
        ctx.save_for_backward(states, weight, bias)
        ctx.job, ctx.gradients = job, gradients if is_early else None
        return job.targets.reduce(losses)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weights = ctx.saved_tensors, ctx.job.targets.weights
        gradients, ctx.gradients = ctx.gradients, None  # they are scaled in place, so a second pass makes its own
        if gradients is None:
            factors = upstream if weights is None else upstream * weights
            gradients = ctx.job.run(*inputs, ctx.needs_input_grad[:3], factors)[1]
        else:
            factor = upstream if weights is not None else upstream[:, None]
            gradients = [None if each is None else each.mul_(factor) for each in gradients]
        return *gradients, None  # autograd casts each to its input's type


class _Job(NamedTuple):
    """The loss of one call. Matrices are multiplied in ``dtype``, and all else is in float32 at least."""

    targets: Targets
    transform: LogitTransform
    dtype: torch.dtype

    def run(
        self,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        needed: Sequence[bool] = (False, False, False),
        factors: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The losses, and the ``needed`` gradients of their sum, in which each has its factor."""
        wide, size = torch.promote_types(self.dtype, torch.float32), _linear_chunk_size(weight)
        shapes = states.shape, weight.shape, weight.shape[:1]
        gradients = [
            states.new_zeros(shape, dtype=wide) if need else None for shape, need in zip(shapes, needed, strict=True)
        ]
        of_states, of_weight, of_bias = gradients
        if of_weight is not None:  # each chunk rewrites that gradient, beside which a larger one is still small
            size = max(size, min(states.shape[1] // 2, _MOST_CHUNK_LABELS))
        losses = states.new_empty(len(states), dtype=wide)
        factors = torch.ones_like(losses) if factors is None else factors
        states, weight, bias = (
            states.to(self.dtype),
            weight.to(self.dtype),
            None if bias is None else bias.to(self.dtype),
        )
        # Every chunk uses this memory. A CPU would have new memory mapped and cleared each time.
        buffer = states.new_empty(size, len(weight))
        wide_buffer = buffer if wide is self.dtype else torch.empty_like(buffer, dtype=wide)
        with torch.autocast(states.device.type, enabled=False):
            for start in range(0, len(states), size):
                chunk = slice(start, start + size)
                part = states[chunk]
                narrow, values = buffer[: len(part)], wide_buffer[: len(part)]
                torch.mm(part, weight.T, out=narrow) if bias is None else torch.addmm(bias, part, weight.T, out=narrow)
                losses[chunk] = self._score(values.copy_(narrow), chunk, factors[chunk] if any(needed) else None)
                if of_bias is not None:
                    of_bias += values.sum(0)
                if of_states is not None or of_weight is not None:
                    narrow.copy_(values)
                if of_states is not None:
                    of_states[chunk] = narrow @ weight
                if of_weight is not None:
                    _add_product(of_weight, narrow.T, part)
        return losses, gradients

    def _score(self, values: Tensor, chunk: slice, factors: Tensor | None) -> Tensor:
        """The losses of a chunk. With ``factors``, the layer's ``values`` are overwritten by their gradient."""
        ids, smoothing, (scale, cap, offset) = self.targets.ids[chunk, None], self.targets.smoothing, self.transform
        if cap is not None:
            slopes = values.mul_(scale / cap).tanh_().square().neg_().add_(1)
        if (multiplier := scale if cap is None else cap) != 1:
            values *= multiplier
        if offset is not None:
            values += offset
        values -= values.amax(1, keepdim=True)
        expected = values.gather(1, ids)[:, 0]
        if smoothing:
            expected = expected.lerp(values.mean(1), smoothing)
        totals = values.exp_().sum(1)
        if factors is not None:
            factors = factors[:, None].to(values.dtype) * scale
            values *= factors / totals[:, None]
            values.scatter_add_(1, ids, factors * (smoothing - 1))
            if smoothing:
                values -= factors * (smoothing / values.shape[1])
            if cap is not None:
                values *= slopes
        return totals.log() - expected


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """In half precision the product needs memory of its own, so it is taken in parts."""
    if total.dtype is left.dtype:
        total.addmm_(left, right)
        return
    for sums, lines in zip(total.chunk(_PARTS_OF_PRODUCT), left.chunk(_PARTS_OF_PRODUCT), strict=True):
        sums += lines @ right
