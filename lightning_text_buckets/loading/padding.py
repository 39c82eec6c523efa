"""A padding ``collate_fn`` for datasets of one's own."""

import functools
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from lightning_text_buckets.common.arguments import whole_number


class PadCollate:
    """Pads the sequences of some examples on the right, and stacks their scalars.

    Examples are dicts, tuples or bare sequences, and the batch has the same form. Text, and lists of
    text, stay lists.

    Args:
        pad_values: One number for all sequences, or one for each: a mapping by key or position, or a
            sequence by position. Scalars need none.
        width_multiple: Pad up to a multiple of this. Give the policy the same, so that its budget counts it.
    """

    def __init__(
        self, pad_values: float | Mapping[Any, float] | Sequence[float | None] = 0, *, width_multiple: int = 1
    ) -> None:
        self.width_multiple = whole_number("width_multiple", width_multiple)
        self.pad_values = dict(enumerate(pad_values)) if isinstance(pad_values, Sequence) else pad_values

    def __call__(self, examples: Sequence[Any]) -> Any:
        first = examples[0]
        if isinstance(first, Mapping):
            return {key: self._column(key, [example[key] for example in examples]) for key in first}
        if isinstance(first, tuple):
            columns = [self._column(*column) for column in enumerate(zip(*examples, strict=True))]
            return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
        return self._column(0, examples)

    def _column(self, key: Any, values: Sequence[Any]) -> Any:
        if not all(map(_is_numeric, values)):
            return list(values)
        tensors = [torch.tensor(value) if isinstance(value, np.ndarray) else torch.as_tensor(value) for value in values]
        # An empty list has no type of its own, and torch would make it float.
        dtypes = {tensor.dtype for tensor in tensors if tensor.numel()} or {torch.int64}
        dtype = functools.reduce(torch.promote_types, dtypes)
        tensors = [tensor.to(dtype) for tensor in tensors]
        if tensors[0].ndim == 0:
            return torch.stack(tensors)
        pad = self.pad_values.get(key) if isinstance(self.pad_values, Mapping) else self.pad_values
        if pad is not None:
            padded = pad_sequence(tensors, batch_first=True, padding_value=pad)
            extra = -padded.shape[1] % self.width_multiple
            return F.pad(padded, (0, 0) * (padded.ndim - 2) + (0, extra), value=pad) if extra else padded
        if len({tensor.shape for tensor in tensors}) > 1:
            raise ValueError(f"the examples' {key!r} differ in length, and pad_values has no value for it")
        return torch.stack(tensors)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or _is_numeric(value[0])
    return isinstance(value, Number | torch.Tensor | np.ndarray | np.bool_)
