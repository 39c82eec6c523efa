"""Finds out whether a model keeps the rows of a packed batch apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.packing import PackedBatch

_LEAST_TOLERANCE = 2e-4  # of the largest output; rounding in float32 stays far below it
_ROUNDINGS = 8
_REMEDY = "Use a policy that pads, such as MaxTokens."


def check_packing(model: nn.Module, batch: Batch, run: Callable[[Batch], Any] | None = None) -> float:
    """Raise if a model gives rows of a packed batch other results than it gives them alone.

    Example::

        check_packing(net, next(iter(data.train_dataloader())))

    It takes three forward passes, with no dropout, autocast or gradients, and leaves the model as it was.

    Args:
        model: The network to check.
        batch: A batch under ``Packed``, on the model's device, with two rows in one sequence.
        run: Gives the model's output for a batch, packed or not: a tensor, or something with ``logits``, that has
            a line for each row or a value for each token. By default it is ``model(**batch)``.

    Returns:
        The largest difference, as a share of the largest output.
    """
    if not isinstance(batch, PackedBatch) or (neighbours := rows_side_by_side(batch)) is None:
        raise ValueError(f"check_packing needs a batch under Packed with two rows in one sequence, got {batch!r}")

    def output_for(batch: Batch) -> Tensor:
        output = model(**batch) if run is None else run(batch)
        return getattr(output, "logits", output)

    with _exactly(model, batch.row_mask.device):
        alone = [output_for(batch.alone(row))[0] for row in neighbours]
        try:
            packed = _by_row(output_for(batch), batch, alone[0])
            together = [
                packed[row][: len(each)] if each.ndim else packed[row]
                for row, each in zip(neighbours, alone, strict=True)
            ]
            difference = max(float((one - other).abs().max()) for one, other in zip(alone, together, strict=True))
        except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
            if "memory" in str(error) or "ALLOC" in str(error):
                raise
            raise ValueError(f"The model cannot take a packed batch ({error!s:.300}). {_REMEDY}") from error
    share = difference / (max(float(each.abs().max()) for each in alone) or 1)
    roundings = (torch.finfo(each.dtype).eps for each in model.parameters() if each.is_floating_point())
    if not share <= max(_LEAST_TOLERANCE, _ROUNDINGS * max(roundings, default=0)):
        raise ValueError(
            f"The model gives a packed row other results than it gives the row alone: they differ by up to "
            f"{difference:.2g}. Its rows see each other, as in a recurrent model, or get other positions. {_REMEDY}"
        )
    return share


def rows_side_by_side(batch: Batch) -> tuple[int, int] | None:
    """The first and the last row of the sequence that has most rows, if it has two."""
    last = batch.segment_ids.max(1).values
    first = batch.segment_ids[:, 0]
    sequence = (last - first).argmax()
    return (int(first[sequence]) - 1, int(last[sequence]) - 1) if last[sequence] > first[sequence] else None


def _by_row(output: Tensor, batch: PackedBatch, alone: Tensor) -> Tensor:
    """Where there are several fields, a value for each token is one for each label."""
    if alone.ndim < 2 and output.shape == (len(batch.row_mask), *alone.shape):
        return output
    return batch.unpack(output, next((name for name, keys in batch._keys.items() if keys.ids == "labels"), None))


@contextmanager
def _exactly(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes, precision = [(part, part.training) for part in model.modules()], torch.get_float32_matmul_precision()
    model.eval()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        for part, training in modes:
            part.training = training
