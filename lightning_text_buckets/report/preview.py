"""A few rows of a loader in words."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import Tensor

from lightning_text_buckets.core.context import Context
from lightning_text_buckets.loading.batch import Batch, exact_extras
from lightning_text_buckets.loading.collator import padded_inputs
from lightning_text_buckets.loading.loader import TextLoader
from lightning_text_buckets.report.showing import LEGEND, printable, show_row


def preview(loader: TextLoader, count: int, context: Context, data: Any) -> str:
    """The first ``count`` rows of a DataModule's loader, after the transform if that returns a batch."""
    return "\n\n".join([*islice(_rows(loader, context, data), count), LEGEND])


def _rows(loader: TextLoader, context: Context, data: Any) -> Iterator[str]:
    inputs = context.task.inputs(context)
    for original in loader.sampler.batches(loader.sampler.start()):
        batch = given if isinstance(given := loader.apply_transform(original), Batch) else original
        padded = padded_inputs(batch, inputs)
        for row, number in enumerate(batch.indices.tolist()):
            arrays = {
                key: value[row].numpy() for key, value in padded.items() if isinstance(value, Tensor) and value.ndim
            }
            lines = show_row(arrays, inputs, context, data)
            others = {str(name): values[row] for name, values in exact_extras(batch).items()}
            if (batch.weights[: batch.num_rows] != 1).any():
                others["weight"] = round(batch.weights[row].item(), 4)
            if batch.references:
                others["references"] = batch.references[row]
            lines |= {printable(name): printable(repr(value)) for name, value in others.items() if name not in lines}
            width = max(map(len, lines))
            yield "\n".join([f"{batch.split}, row {number}", *(f"  {key:<{width}}  {lines[key]}" for key in lines)])
