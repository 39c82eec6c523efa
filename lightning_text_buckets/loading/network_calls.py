"""Checks a user's own model of transformers on packed rows, with the very inputs that the user's step gives it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_text_buckets.loading.batch import Batch, as_bias, usage_of
from lightning_text_buckets.loading.generators import kept_generators
from lightning_text_buckets.loading.leaks import (
    compare_rows,
    covered,
    networks_in,
    other_tokens,
    sharing_reach,
    telling_rows,
    telling_segments,
    unchecked_networks,
)
from lightning_text_buckets.loading.packing import PackedBatch
from lightning_text_buckets.loading.shared import SharedBatch, is_shared
from lightning_text_buckets.loading.windows import attention_windows, refuse_dropped_window

_REMEDY = (
    "A decoder needs position_ids, use_cache=False and no attention_mask, and an encoder needs position_ids and a mask "
    "such as batch.block_mask(). Or use HuggingFaceModel, or a policy that pads, such as MaxTokens."
)
_REMEDY_FOR_SHARING = (
    "A decoder needs the batch's own position_ids and attention_mask, under SDPA or eager attention. Or use "
    "HuggingFaceModel, or leave out share_prefixes."
)
_PAD_EVALUATION = "give the DataModule eval_batching=MaxTokens()"
_NOT_FOR_A_ROW = ("attention_mask", "position_ids")


class CallGuard:
    """Checks the first packed batch, and each with a longer row, more tokens in a sequence or a first pair of rows."""

    def __init__(self) -> None:
        self._reach: Any = 0
        self._has_networks = True

    def networks_to_check(
        self, module: nn.Module, batch: Batch, on_any_rank: Callable[[bool], bool]
    ) -> list[nn.Module]:
        """The networks of transformers in a module, if this batch goes further than all before it."""
        if not self._has_networks:
            return []
        reach = _reach_of(batch)
        if not on_any_rank(bool((reach > self._reach).any())):
            return []
        networks = list(unchecked_networks(module, batch))
        if not any(map(attention_windows, networks)):
            reach = covered(reach, batch)
        self._reach, self._has_networks = np.maximum(self._reach, reach), bool(networks)
        return networks

    @contextmanager
    def checking(self, networks: list[nn.Module], batch: Batch) -> Iterator[None]:
        """Check the first call of each network before it is made, but for calls that generate from the prompts."""
        checked: set[nn.Module] = set()

        def check(net: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if net in checked:
                return
            given = dict(zip(inspect.signature(net.forward).parameters, args, strict=False)) | kwargs
            inputs = {key: value for key, value in given.items() if value is not None}
            if not _continues_prompts(inputs, batch):
                checked.update(net.modules())
                with kept_generators(batch.row_mask.device):
                    _check_call(net, inputs, batch)

        with ExitStack() as hooks:
            for net in networks:
                hooks.enter_context(net.register_forward_pre_hook(check, prepend=True, with_kwargs=True))
            yield


def _continues_prompts(inputs: dict[str, Any], batch: Batch) -> bool:
    tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
    return usage_of(batch).prompts and getattr(tokens, "shape", ())[:2] != batch.segment_ids.shape


@contextmanager
def explaining_memory(batch: Batch) -> Iterator[None]:
    """The budget counts a shared beginning once, but a step that generates has it in each of the prompts."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if not (isinstance(batch, SharedBatch) and usage_of(batch).prompts):
            raise
        raise torch.OutOfMemoryError(
            f"There is no memory to generate for {batch.num_rows:,} prompts, which fit in one batch only because they "
            f"share their beginnings. For fewer at a time, {_PAD_EVALUATION}."
        ) from error


def match_mask_type(batch: Any, module: nn.Module) -> None:
    """Give the mask of shared prefixes the type of the network, unless Lightning's precision has given it one.

    SDPA accepts a float32 mask beside any queries, but misreads it on a CPU if those are float64, and its fused CUDA
    kernels need one type.
    """
    if not isinstance(batch, SharedBatch) or not is_shared(batch.inputs):
        return
    mask, net = batch["attention_mask"], next(networks_in(module), None)
    if net is not None and mask.dtype == torch.float32 != net.dtype:
        batch["attention_mask"] = as_bias(mask == 0, net.dtype)


def _reach_of(batch: Batch) -> Any:
    """Widths count by their powers of two, since flat batches of a dataset all differ a little."""
    lines, width = next((each.shape[:2] for each in batch.values() if getattr(each, "ndim", 0) > 1), (0, 0))
    longest = max(lengths.max() for lengths in batch._facts.lengths.values())
    width = width if isinstance(batch, PackedBatch) else width.bit_length()
    return np.array([longest, width, batch.num_rows > lines, sharing_reach(batch)])


def _check_call(net: Any, inputs: dict[str, Any], batch: Batch) -> None:
    subject, remedy = f"Your {type(net).__name__}", _REMEDY_FOR_SHARING if isinstance(batch, SharedBatch) else _REMEDY
    if "prompts" in batch.side:
        remedy += f" To generate, use batch.prompts, or {_PAD_EVALUATION}."
    main = inputs.get(net.main_input_name, inputs.get("inputs_embeds"))
    if not isinstance(main, Tensor) or main.ndim < 2 or "encoder_hidden_states" in inputs:
        return  # the step has run an encoder itself, and so has given each stack its own mask
    segments = _segments_of(main, inputs, batch)
    is_crowded = len(main) < batch.num_rows
    if segments is None:
        if is_crowded and getattr(inputs.get("attention_mask"), "ndim", 0) < 3:
            raise ValueError(f"{subject} is given packed rows, and nothing that keeps them apart. {remedy}")
        return
    if hasattr(net, "get_encoder") and net.config.is_encoder_decoder and {"labels", "decoder_input_ids"} & set(inputs):
        raise ValueError(
            f"{subject} takes one mask for its encoder and for attending to it, so packed rows would see each other. "
            "Use HuggingFaceModel, or a policy that pads, such as MaxTokens."
        )
    inputs = {key: value for key, value in inputs.items() if key not in ("labels", "past_key_values", "logits_to_keep")}
    by_token = {key: value for key, value in inputs.items() if getattr(value, "shape", ())[:2] == segments.shape}

    def output_for(given: dict[str, Any]) -> Tensor:
        return net(**given)[0]

    def alone(segment: int) -> Tensor:
        own = places[segment]
        return output_for({key: each[own][None] for key, each in by_token.items() if key not in _NOT_FOR_A_ROW})[0]

    def together(given: dict[str, Any] = inputs) -> list[Tensor]:
        output = output_for(given)
        if output.shape[:2] != segments.shape or output.ndim < 3:
            raise ValueError(f"its output has the shape {list(output.shape)}, and not a value for each token")
        return [output[places[segment]] for segment in rows]

    def among_others() -> list[Tensor]:
        key = next(key for key, value in inputs.items() if value is main)
        kept = [[own for segment, own in places.items() if segment % 2 == parity] for parity in (0, 1)]
        passes = [together(inputs | {key: other_tokens(main, segments, parity, kept[parity])}) for parity in (0, 1)]
        return [passes[segment % 2][place] for place, segment in enumerate(rows)]

    if isinstance(batch, SharedBatch):
        refuse_dropped_window(net, (), inputs)
        rows = [row + 1 for row in telling_rows(batch)]
        places = {segment: batch.places_of(segment - 1).to(main.device) for segment in rows}
    else:
        rows = telling_segments(segments)
        places = {segment: segments == segment for segment in rows}
    compare_rows(
        net, main.device, lambda: list(map(alone, rows)), together, among_others, subject=subject, remedy=remedy
    )


def _segments_of(main: Tensor, inputs: dict[str, Any], batch: Batch) -> Tensor | None:
    """The number of each place's row, or None if that is unknown or the step has unpacked the rows."""
    if isinstance(batch, PackedBatch):
        return batch.segment_ids.to(main.device) if batch.segment_ids.shape == main.shape[:2] else None
    positions = inputs.get("position_ids")
    if not isinstance(positions, Tensor) or positions.shape != main.shape[:2]:
        return None
    starts = positions.diff(prepend=positions[:, :1]) != 1
    segments = starts.flatten().cumsum(0).view_as(positions)
    # Padding has positions that do not count up, or else goes on from a row's, where it does no harm.
    is_single = torch.bincount(segments.flatten())[segments] == 1
    return segments.masked_fill(is_single & ~starts.cumsum(1).eq(1), 0)
