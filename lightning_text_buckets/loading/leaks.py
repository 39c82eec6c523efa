"""Finds out whether a model keeps the rows of a packed batch apart."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.loading.host import on_host
from lightning_text_buckets.loading.packing import PackedBatch, PackingRefused, uses_flash, without_unused_bounds
from lightning_text_buckets.loading.shared import SharedBatch
from lightning_text_buckets.loading.windows import attention_windows, refuse_dropped_window

_LEAST_TOLERANCE = 2e-4  # of the largest output; rounding in float32 stays far below it
_ROUNDINGS = 16  # between two shapes of batch, whose sums are taken in other orders
_ROUNDINGS_AT_ONE_SHAPE = 4
_REMEDY = "Use a policy that pads, such as MaxTokens."
_passed: WeakSet[nn.Module] = WeakSet()
_passed_with_sharing: WeakSet[nn.Module] = WeakSet()


def check_packing(model: nn.Module, batch: Batch, run: Callable[[Batch], Any] | None = None) -> float:
    """Raise if a model gives rows of a packed batch other results than it gives them alone.

    Example::

        check_packing(net, next(iter(data.train_dataloader())))

    It runs the batch and a few of its rows, with no dropout, autocast or gradients, and leaves the model as it was.
    In half precision, it also gives their neighbours other tokens, which must change nothing.

    Args:
        model: The network to check.
        batch: A batch under ``Packed``, on the model's device, with two rows in one sequence.
        run: Gives the model's output for a batch, packed or not: a tensor, or something with ``logits``, that has
            a line for each row or a value for each token. By default it is ``model(**batch)``.

    Returns:
        The largest difference, as a share of the largest output.
    """
    if not isinstance(batch, PackedBatch) or not _has_neighbours(batch):
        raise ValueError(
            f"check_packing needs a batch under Packed, from a text DataModule, with two rows in one sequence; "
            f"got {batch!r}"
        )
    share = _compare(model, batch, run or (lambda batch: model(**without_unused_bounds(batch, model))))
    if math.isnan(share):
        raise ValueError("The model's output is not finite even for a row alone, so check_packing cannot tell")
    if not isinstance(batch, SharedBatch):
        _passed.update(model.modules())
    elif not any(map(attention_windows, networks_in(model))):  # a later row may outgrow a window
        _passed_with_sharing.update(model.modules())
    return share


class PackingGuard:
    """Checks the first packed batch, and each that goes further than all before it.

    One batch cannot tell. A model may go wrong only once a row outgrows a window, or lies far into its sequence.
    """

    def __init__(self) -> None:
        self._reach: Any = 0

    def is_new(self, batch: PackedBatch) -> bool:
        return bool((_reach_of(batch) > self._reach).any())

    def check(self, model: nn.Module, batch: PackedBatch, run: Callable[[Batch], Any], sharded: bool = True) -> None:
        """For a ``sharded`` model it takes as many passes on any batch, so that the ranks stay in step."""
        if not math.isnan(_compare(model, batch, run, sharded)):  # a model that has diverged tells nothing
            self._reach = np.maximum(self._reach, covered(_reach_of(batch), batch))


def unchecked_networks(module: nn.Module, batch: Batch) -> Iterator[nn.Module]:
    """The models of transformers in a module, outermost first, that have neither passed the check nor have a guard."""
    passed = _passed_with_sharing if isinstance(batch, SharedBatch) else _passed
    if module in passed or any(isinstance(each, PackingGuard) for each in vars(module).values()):
        return
    if _is_of_transformers(module):
        yield module
    for child in module.children():
        yield from unchecked_networks(child, batch)


def _is_of_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def networks_in(model: nn.Module) -> Iterator[Any]:
    """The models of transformers in a module, outermost first."""
    return filter(_is_of_transformers, model.modules())


def covered(reach: Any, batch: Batch) -> Any:
    """How far a check vouches for a model. With shared prefixes, that is up to the next power of two.

    Such a check costs about a step, of which an epoch has few, and a window is not left to it but read from the config.
    """
    return [size and 1 << int(size - 1).bit_length() for size in reach] if isinstance(batch, SharedBatch) else reach


def sharing_reach(batch: Batch) -> int:
    """Whether rows share a single token, or more. A model may lose a branch's beginning, and be right without any."""
    return min(batch._facts.shared, 1) + (batch._facts.shared > batch.num_rows)


def _reach_of(batch: PackedBatch) -> Any:
    """Each field's longest row and its width, whether any sequence holds two rows, and whether rows share."""
    sizes = [(lengths.max(), batch.segment_ids_of(name).shape[1]) for name, lengths in batch._facts.lengths.items()]
    return np.append(sizes, (_has_neighbours(batch), sharing_reach(batch)))


def _has_neighbours(batch: PackedBatch) -> bool:
    segments = on_host(batch.segment_ids)
    return bool((segments.max(1) > segments[:, 0]).any())


def telling_segments(segments: Tensor) -> list[int]:
    """Both ends of the sequence with most rows, the last row of that with most tokens, and the longest row."""
    first, last = segments[:, 0], segments.amax(1)
    crowded, fullest = (last - first).argmax(), (segments > 0).sum(1).argmax()
    longest = torch.bincount(segments.flatten(), minlength=2)[1:].argmax() + 1
    return [max(int(segment), 1) for segment in (first[crowded], last[crowded], last[fullest], longest)]


def telling_rows(batch: PackedBatch) -> list[int]:
    """The rows of ``telling_segments``, with the longest by its whole length, and the row that shares most."""
    rows = [segment - 1 for segment in telling_segments(batch.segment_ids)]
    if isinstance(batch, SharedBatch):
        rows[0], rows[-1] = int(batch.shared_lengths.argmax()), int(next(iter(batch.lengths.values())).argmax())
    return rows


def _compare(model: nn.Module, batch: PackedBatch, run: Callable[[Batch], Any], sharded: bool = True) -> float:
    rows = telling_rows(batch)
    rows += [int(lengths.argmax()) for lengths in list(batch._facts.lengths.values())[1:]]
    rows = rows if sharded else list(dict.fromkeys(rows))
    outputs: list[Tensor] = []

    def output_for(batch: Batch) -> Tensor:
        output = run(batch)
        return getattr(output, "logits", output)

    def alone() -> list[Tensor]:
        outputs.extend(output_for(batch.alone(row))[0] for row in rows)
        return outputs

    def together(given: PackedBatch = batch) -> list[Tensor]:
        packed = output_for(given)
        return [_part_of(packed, batch, row, each) for row, each in zip(rows, outputs, strict=True)]

    def among_others() -> list[Tensor]:
        passes = [together(_with_other_tokens(batch, rows, parity)) for parity in (0, 1)]
        return [passes[(row + 1) % 2][place] for place, row in enumerate(rows)]

    with ExitStack() as hooks:
        for net in networks_in(model) if isinstance(batch, SharedBatch) else ():
            hooks.enter_context(net.register_forward_pre_hook(refuse_dropped_window, with_kwargs=True))
        return compare_rows(
            model, batch.row_mask.device, alone, together, among_others, subject="The model", remedy=_REMEDY
        )


def other_tokens(values: Tensor, segments: Tensor, kept_parity: int, kept_rows: Iterable[Tensor]) -> Tensor:
    """Ids or embeddings, with every second row's mirrored within their range. So each kept row has new neighbours.

    ``kept_rows`` has the places of those that are compared, which keep the beginnings that they share too.
    """
    is_real = segments > 0 if values.is_floating_point() else (segments > 0) & (values != IGNORED_LABEL)
    if not is_real.any():
        return values
    real, is_changed, changed = values[is_real], is_real & (segments % 2 != kept_parity), values.clone()
    for places in kept_rows:
        is_changed &= ~places
    changed[is_changed] = real.max() + real.min() - values[is_changed]
    return changed


def _with_other_tokens(batch: PackedBatch, rows: list[int], kept_parity: int) -> PackedBatch:
    changed, kept = copy.copy(batch), [row for row in rows if (row + 1) % 2 == kept_parity]
    changed.inputs = batch.inputs | {
        keys.ids: other_tokens(
            batch[keys.ids], batch.segment_ids_of(field), kept_parity, [batch.places_of(row, field) for row in kept]
        )
        for field, keys in batch._keys.items()
        if keys.ids in batch
    }
    return changed


def compare_rows(
    model: nn.Module,
    device: torch.device,
    alone: Callable[[], list[Tensor]],
    together: Callable[[], list[Tensor]],
    among_others: Callable[[], list[Tensor]] | None = None,
    *,
    subject: str,
    remedy: str,
) -> float:
    """Raise unless some rows have the same outputs alone and packed together.

    Half precision rounds a row alone so differently that a leak could hide. The rows are then also run
    ``among_others``: in the same places of the same batch, between neighbours that have ``other_tokens``.

    Returns:
        The largest difference as a share of the largest output, or NaN if the rows alone give no finite output.
    """
    with _exactly(model, device) as rounding:
        expected = alone()
        try:
            packed = together()
            difference = _largest_difference(packed, expected)
            is_coarse = _ROUNDINGS * rounding > _LEAST_TOLERANCE
            leak = _largest_difference(among_others(), packed) if among_others and is_coarse else 0
        except PackingRefused:
            raise
        except (TypeError, ValueError, IndexError, AttributeError, AssertionError, RuntimeError) as error:
            if "memory" in str(error) or "ALLOC" in str(error):
                raise
            raise PackingRefused(f"{subject} cannot take a packed batch ({error!r:.300}). {remedy}") from error
    largest = float(torch.stack([each.abs().max() for each in expected]).max())
    if not math.isfinite(largest):
        return math.nan
    share = difference / (largest or 1)
    if not share <= max(_LEAST_TOLERANCE, _ROUNDINGS * rounding):
        raise PackingRefused(
            f"{subject} gives a packed row other results than it gives the row alone: they differ by up to "
            f"{difference:.2g}. Its rows see each other, as in a recurrent model, or get other positions. {remedy}"
        )
    if not leak <= largest * max(_LEAST_TOLERANCE, _ROUNDINGS_AT_ONE_SHAPE * rounding * _rounds_rows_together(model)):
        raise PackingRefused(
            f"{subject} gives a packed row other results, by up to {leak:.2g}, when its neighbours have other tokens. "
            f"Its rows see each other. {remedy}"
        )
    return share


def _largest_difference(found: list[Tensor], expected: list[Tensor]) -> float:
    return float(torch.stack([(one - other).abs().max() for one, other in zip(found, expected, strict=True)]).max())


def _rounds_rows_together(model: nn.Module) -> bool:
    """The number of tokens that an expert gets, and the scales of a quantized layer, depend on the whole batch."""
    return any("expert" in name for name, _ in model.named_modules()) or any(
        getattr(part, "is_quantized", False) is True for part in model.modules()
    )


def _part_of(output: Tensor, batch: PackedBatch, row: int, alone: Tensor) -> Tensor:
    """A row's part of the output. Where there are several fields, a value for each token is one for each label."""
    if alone.ndim < 2 and output.shape == (len(batch.row_mask), *alone.shape):
        return output[row]
    places = batch.places_of(row, next((name for name, keys in batch._keys.items() if keys.ids == "labels"), None))
    if output.shape[:2] != places.shape:
        raise ValueError(f"its output has the shape {list(output.shape)}, which fits neither the rows nor the tokens")
    own = output[places]  # unpacking every row's logits would take many times the batch's memory
    return own if len(own) else alone


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for the block. Each module then gets its own mode back, which one ``train()`` would not do."""
    modes = [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for part, training in modes:
            if part.training != training:
                part.train(training)  # which may do more than set the flag: transformers chooses kernels in it
        for part, training in modes:  # a module with two parents has the mode of the later one by now
            part.training = training


@contextmanager
def _exactly(model: nn.Module, device: torch.device) -> Iterator[float]:
    """Compute as exactly as the model can, and give the size of a rounding error."""
    kinds = {each.dtype for each in model.parameters() if each.is_floating_point()}
    keeps_autocast = torch.is_autocast_enabled(device.type) and any(map(uses_flash, model.modules()))
    if keeps_autocast:
        kinds.add(torch.get_autocast_dtype(device.type))
    autocast = nullcontext() if keeps_autocast else torch.autocast(device.type, enabled=False)
    with evaluating(model), torch.no_grad(), _without_tf32(), autocast:
        yield max((torch.finfo(kind).eps for kind in kinds), default=0)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has two settings for it, and refuses to read the older once the newer has been set."""
    with ExitStack() as restore:
        try:
            if (precision := torch.get_float32_matmul_precision()) != "highest":  # setting it would pin the newer too
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:
            backends: Any = torch.backends
            for matmul in backends.cuda.matmul, backends.mkldnn.matmul:
                own = "none" if matmul.fp32_precision == backends.fp32_precision else matmul.fp32_precision
                restore.callback(setattr, matmul, "fp32_precision", own)  # "none" follows the switch of all backends
                matmul.fp32_precision = "ieee"
        yield
