"""Batches whose rows lie end to end."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_text_buckets.loading.batch import (
    IGNORED_LABEL,
    Batch,
    LossScale,
    RowFacts,
    SideTensors,
    attention_bias,
)
from lightning_text_buckets.loading.host import to_device
from lightning_text_buckets.store.ragged import Array

_FOR_KERNELS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class PackingRefused(ValueError):
    """A network is known not to serve these packed rows. The check passes its message on as it is."""


class FieldKeys(NamedTuple):
    """The keys of a field: its ids, its positions, its mask in a padded batch, and all with a value for each token."""

    ids: str
    positions: str
    mask: str | None
    per_token: tuple[str, ...]
    pads: tuple[tuple[str, int], ...] = ()


@dataclass(eq=False, kw_only=True, repr=False)
class PackedBatch(Batch):
    """A batch under ``Packed``. Token inputs are ``[sequences, width]``, and all else still has a value for each row.

    It has ``position_ids``, which start again with each row, and no ``attention_mask``. Where there are several
    fields, its methods take the name of one; the default is that of ``input_ids``.
    """

    _keys: Mapping[str, FieldKeys]
    _is_flat: bool = False

    @property
    def packed(self) -> bool:
        return True

    @property
    def segment_ids(self) -> Tensor:
        return self.segment_ids_of(None)

    def segment_ids_of(self, field: str | None) -> Tensor:
        """``segment_ids`` for any field."""
        segments = self._side.tensors["segments"]
        return segments[next(iter(segments)) if field is None else field]

    def block_mask(
        self,
        causal: bool = False,
        *,
        dtype: torch.dtype = torch.float32,
        field: str | None = None,
        attends_to: str | None = None,
    ) -> Tensor:
        """What to add to attention scores so that a row sees only itself. ``attends_to`` is the field of the keys."""
        return attention_bias(self.segment_ids_of(field), self.segment_ids_of(attends_to or field), causal, dtype)

    def unpack(self, values: Tensor, field: str | None = None, *, fill: float = 0) -> Tensor:
        """From ``[sequences, width, ...]`` to ``[rows, positions, ...]``, padded on the right with ``fill``."""
        segments = self.segment_ids_of(field)
        if values.shape[:2] != segments.shape:
            raise ValueError(f"unpack takes values of shape {[*segments.shape, ...]}, got {list(values.shape)}")
        field = field or next(iter(self._facts.lengths))
        lengths = self._facts.lengths[field]
        steps = torch.arange(max(lengths.max(), 1), device=values.device)
        is_real = steps < to_device(lengths, values.device)[:, None]
        places = self._places(field, steps) * is_real
        return values.flatten(0, 1)[places].masked_fill(~is_real.view(*places.shape, *[1] * (values.ndim - 2)), fill)

    def places_of(self, row: int, field: str | None = None) -> Tensor:
        """A mask of one row's tokens. Unlike ``unpack``, it copies no values of other rows."""
        segments, field = self.segment_ids_of(field), field or next(iter(self._facts.lengths))
        places = self._places(field, torch.arange(self._facts.lengths[field][row], device=segments.device))[row]
        return torch.zeros_like(segments, dtype=torch.bool).flatten().index_fill_(0, places, True).view_as(segments)

    def side_by_row(self) -> dict[str, Any]:
        field_of = {key: name for name, keys in self._keys.items() for key in keys.per_token}
        pads = dict(pair for keys in self._keys.values() for pair in keys.pads)
        return {
            key: self.unpack(each, field_of[key], fill=pads.get(key, 0)) if key in field_of else each
            for key, each in self.side.items()
        }

    def alone(self, row: int) -> Batch:
        """One real row as a batch of its own that is not packed, to compare a model's results with."""
        inputs, main = dict[str, Any](), next(iter(self._keys))
        field_of = {key: name for name, keys in self._keys.items() for key in keys.per_token}

        def tokens(values: Tensor, field: str) -> Tensor:
            fill = IGNORED_LABEL if values is self.get("labels") else 0
            return self.unpack(values, field, fill=fill)[row : row + 1, : max(self._facts.lengths[field][row], 1)]

        of_layout = {key for keys in self._keys.values() for key in (keys.positions, keys.mask)} | set(_FOR_KERNELS)
        for key in self.keys() - of_layout:
            value, shape = self[key], getattr(self[key], "shape", ())
            if key in field_of or (shape[:2] == self.segment_ids.shape and not _is_label_by_class(key, value)):
                value = tokens(value, field_of.get(key, main))
            elif shape[:1] == self.row_mask.shape:
                value = value[row : row + 1]
            inputs[key] = value
        for name, keys in self._keys.items():
            if keys.mask is not None:
                inputs[keys.mask] = tokens(torch.ones_like(self[keys.ids]), name)
        lengths = {name: each[row : row + 1] for name, each in self._facts.lengths.items()}
        targets = int((inputs["labels"] != IGNORED_LABEL).sum()) if "labels" in field_of.keys() & inputs else 1
        places = sum(int(each[0]) for each in lengths.values())
        return Batch(
            _scale=LossScale(1.0),
            split=self.split,
            num_rows=1,
            num_targets=targets,
            inputs=inputs,
            row_mask=self.row_mask[row : row + 1],
            extras={name: values[row : row + 1] for name, values in self.extras.items()},
            _facts=RowFacts(self._facts.numbers[row : row + 1], lengths, places, targets, {}, self._facts.causal),
            _side=SideTensors({}),
        )

    def _places(self, field: str, steps: Tensor) -> Tensor:
        """The place of each row's token at each of these positions, with the sequences one after another."""
        return self._side.tensors["starts"][field][:, None] + steps

    def _at_each_label(self, by_row: Tensor, key: str) -> Tensor:
        field = next((name for name, keys in self._keys.items() if key in keys.per_token), None)
        return F.pad(by_row, (1, 0))[self.segment_ids_of(field)]


def uses_flash(net: Any) -> bool:
    """Whether it is a network of transformers under FlashAttention, or under a kernel such as the Hub's flash-attn2."""
    return "flash" in str(getattr(getattr(net, "config", None), "_attn_implementation", ""))


def without_unused_bounds(batch: Batch, module: nn.Module) -> Batch:
    """Sequences of a fixed width have the bounds of their rows only for FlashAttention. A ``forward`` may take none."""
    has_bounds = isinstance(batch, PackedBatch) and not batch._is_flat and _FOR_KERNELS[0] in batch
    if not has_bounds or any(map(uses_flash, module.modules())):
        return batch
    without = copy.copy(batch)
    without.inputs = {key: value for key, value in batch.items() if key not in _FOR_KERNELS}
    return without


def _is_label_by_class(key: str, value: Tensor) -> bool:
    """Multi-label rows of 0 and 1 could have the tokens' shape by chance."""
    return key == "labels" and value.is_floating_point()


class Placement:
    """Where the rows of a batch lie in one field.

    Args:
        lengths: The lengths of the rows, in order.
        bounds: Sequence ``i`` holds the rows from ``bounds[i]`` up to ``bounds[i + 1]``.
        shape: The number of sequences, and their width.
        shared: How many of its first tokens each row takes from the row before, if rows share prefixes.

    Attributes:
        lengths: How many places each row adds.
        starts: The first of those places, with the sequences one after another.
        positions: Each token's position in its row.
    """

    def __init__(self, lengths: Array, bounds: Array, shape: tuple[int, int], shared: Array | None = None) -> None:
        lengths = lengths if shared is None else lengths - shared
        self.lengths, self.shape = lengths, shape
        self._ends = lengths.cumsum()
        self.starts = before = self._ends - lengths
        self.positions = np.arange(self._ends[-1])
        self.positions -= before.repeat(lengths)
        self._places: Array | slice = slice(len(self.positions))
        if len(bounds) > 2:
            gaps = np.arange(len(bounds) - 1) * shape[1] - before[bounds[:-1]]
            self.starts = before + gaps.repeat(bounds[1:] - bounds[:-1])
            self._places = self.from_each(self.starts)
        if shared is not None:
            self.positions += shared.repeat(lengths)

    def from_each(self, starts: Array) -> Array:
        """Where each token is, if the rows begin at ``starts``."""
        return self.positions + starts.repeat(self.lengths)

    def lay_out(self, values: Array, pad: int) -> Array:
        """One value for each token of the rows, in the batch's shape. It may be a view of ``values``."""
        dtype = np.float32 if values.dtype.kind == "f" else np.int64
        if len(values) == self.shape[0] * self.shape[1]:
            return values.astype(dtype, copy=False).reshape(self.shape)
        out = np.full(self.shape, pad, dtype)
        out.ravel()[self._places] = values
        return out

    def segment_ids(self) -> Array:
        return self.lay_out(np.arange(1, len(self.lengths) + 1).repeat(self.lengths), 0)

    def variable_length_inputs(self, rows: int, *, static: bool) -> dict[str, Any]:
        """What FlashAttention takes, with the sequences end to end. The padding of each is one more row."""
        (sequences, width), ends = self.shape, self.starts + self.lengths
        of_padding = {*range(width, (sequences + 1) * width, width)}.difference(ends.tolist())
        of_filler = [sequences * width] * (rows + sequences - len(ends) - len(of_padding)) * static
        ends = np.sort(np.concatenate([[0, *of_padding, *of_filler], ends])).astype(np.int32)
        longest = width if static else int(np.diff(ends).max())
        return dict(zip(_FOR_KERNELS, (ends, ends, longest, longest), strict=True))


@dataclass(frozen=True)
class Packing:
    """What a collator needs to know of ``Packed``.

    Attributes:
        flat: Whether a batch is one sequence.
        static_rows: Under ``static_shapes``, the number of rows that every batch is filled up to.
        shares_prefixes: Whether the rows of a sequence hold their common beginning once.
        makes_mask: Whether rows that share get their mask at once. Its caller may make it faster, on the device.
    """

    flat: bool
    static_rows: int | None
    shares_prefixes: bool = False
    makes_mask: bool = True
