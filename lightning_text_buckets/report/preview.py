"""A few rows of a loader in words."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from torch import Tensor

from lightning_text_buckets.core.showing import LEGEND, printable
from lightning_text_buckets.loading.batch import Batch, exact_extras
from lightning_text_buckets.loading.collator import Padding, padded_inputs
from lightning_text_buckets.loading.loader import TextLoader
from lightning_text_buckets.store.ragged import Array

Show = Callable[[Mapping[str, Array], Mapping[str, Padding]], dict[str, str]]


def preview(loader: TextLoader, count: int, paddings: Mapping[str, Padding], show: Show) -> str:
    """The first ``count`` rows, after the transform if that returns a batch. ``show`` words one row's inputs."""
    return "\n\n".join([*islice(_rows(loader, paddings, show), count), LEGEND])


def _rows(loader: TextLoader, paddings: Mapping[str, Padding], show: Show) -> Iterator[str]:
    for original in loader.sampler.batches(loader.sampler.start()):
        batch = given if isinstance(given := loader.apply_transform(original), Batch) else original
        padded = padded_inputs(batch, paddings)
        for row, number in enumerate(batch.indices.tolist()):
            inputs = {
                key: value[row].numpy() for key, value in padded.items() if isinstance(value, Tensor) and value.ndim
            }
            lines = show(inputs, paddings)
            others = {str(name): values[row] for name, values in exact_extras(batch).items()}
            if (batch.weights[: batch.num_rows] != 1).any():
                others["weight"] = round(batch.weights[row].item(), 4)
            if batch.references:
                others["references"] = batch.references[row]
            lines |= {printable(name): printable(repr(value)) for name, value in others.items() if name not in lines}
            width = max(map(len, lines))
            yield "\n".join([f"{batch.split}, row {number}", *(f"  {key:<{width}}  {lines[key]}" for key in lines)])
