"""Turns some rows of a table into a padded or packed batch, with one vectorised gather for each column."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_text_buckets.batching import PlannedBatch
from lightning_text_buckets.loading.batch import IGNORED_LABEL, NO_WORD, Batch, LossScale, RowFacts, SideTensors
from lightning_text_buckets.loading.packing import FieldKeys, PackedBatch, Packing, Placement
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.store.values import Values
from lightning_text_buckets.tokens import FieldEncoder

# A batch's inputs, the lengths of its fields, and the tensors that are no inputs.
_Gathered = tuple[dict[str, Any], dict[str, Array], dict[str, Any]]


@dataclass(frozen=True)
class Padding:
    """How a batch shows one field: the keys of its ids and its mask, and what it is padded with on which side."""

    ids_key: str
    mask_key: str | None
    pad_id: int
    left: bool = False
    has_type_ids: bool = False
    positions_key: str = "position_ids"

    @classmethod
    def of_input(cls, encoder: FieldEncoder) -> "Padding":
        """The padding of a model's main input, under Hugging Face's names."""
        left = encoder.tokenizer.padding_side == "left"
        return cls("input_ids", "attention_mask", encoder.tokenizer.pad_id, left, encoder.has_type_ids)

    def real(self, inputs: Mapping[str, Any]) -> Any:
        """Which places of a batch's inputs hold tokens of this field."""
        return inputs[self.ids_key] != self.pad_id if self.mask_key is None else inputs[self.mask_key] != 0

    def gather(self, column: TokenColumn, rows: Array, lengths: Array, width: int) -> dict[str, Array]:
        """Pad ``rows`` to ``width``. The mask comes from the lengths, so a real token may equal the pad."""
        starts = column.starts.take(rows)
        shortest = lengths[lengths.argmin()]  # on few values, three times as fast as min()
        # In a large corpus most batches have rows of one length, and nothing to mask.
        padding = None if shortest == width else np.arange(width, dtype=lengths.dtype) >= lengths[:, None]
        if self.left and padding is not None:
            starts, padding = starts - (width - lengths), padding[:, ::-1]

        def padded(flat: Array | None, pad: int) -> Array:
            if flat is None or not flat.size:
                return np.full((len(rows), width), pad, dtype=np.int64)
            out = _slices(flat, starts, width).astype(np.int64)
            if padding is not None:
                np.putmask(out, padding, pad)
            return out

        inputs = {self.ids_key: padded(column.ids, self.pad_id)}
        if column.labels is not None:
            inputs["labels"] = padded(column.labels, IGNORED_LABEL)
        if column.word_ids is not None:
            inputs["word_ids"] = padded(column.word_ids, NO_WORD)
        if self.has_type_ids or column.has_type_ids:
            inputs["token_type_ids"] = padded(column.type_ids, 0)
        if self.mask_key is not None:
            inputs[self.mask_key] = padded(None, 1) if padding is None else (~padding).astype(np.int64)
        return inputs

    def gather_packed(self, column: TokenColumn, rows: Array, placement: Placement, *, causal: bool) -> dict[str, Any]:
        """Lay ``rows`` end to end. Padding is at position 0 throughout, so that it is past no model's positions."""
        places = placement.from_each(column.starts.take(rows))
        inputs = {self.ids_key: placement.lay_out(column.ids.take(places), self.pad_id)}
        if column.labels is not None:
            labels = column.labels.take(places)
            if causal:  # or the last token of one row would be asked for the first of the next
                labels[placement.positions == 0] = IGNORED_LABEL
            inputs["labels"] = placement.lay_out(labels, IGNORED_LABEL)
        if column.word_ids is not None:
            inputs["word_ids"] = placement.lay_out(column.word_ids.take(places), NO_WORD)
        if self.has_type_ids or column.has_type_ids:
            type_ids = np.zeros(len(places)) if column.type_ids is None else column.type_ids.take(places)
            inputs["token_type_ids"] = placement.lay_out(type_ids, 0)
        return inputs | {self.positions_key: placement.lay_out(placement.positions, 0)}


def _zero_extended(values: Array, count: int) -> Array:
    return values if len(values) == count else np.append(values, np.zeros(count - len(values), values.dtype))


def _slices(flat: Array, starts: Array, width: int) -> Array:
    """``width`` values from each start. Those past a row's end are its neighbours', and get masked."""
    last_start = len(flat) - width
    # Seen as unsigned, a negative start is the largest.
    if not 0 <= starts[starts.view(np.uint64).argmax()] <= last_start:
        return flat.take(starts[:, None] + np.arange(width), mode="clip")
    # A view in which item `n` is the `width` values from `n` on, so that each row is one copy.
    windows = np.ndarray(last_start + 1, f"V{width * flat.itemsize}", buffer=flat, strides=flat.strides)
    return windows[starts].view(flat.dtype).reshape(-1, width)


@dataclass(frozen=True)
class Collator:
    """Makes the batches of one split.

    Some names have a meaning here, as they do in ``Batch``. An input called ``labels`` is set to -100 for filler, if it
    holds integers. Columns called ``references`` and ``weights`` become the batch's attributes of those names.

    Attributes:
        paddings: How to show each field of the table.
        more_inputs: Given the table, a batch's rows and its padded fields, returns the model's other inputs.
        causal: Whether each label is predicted from the place before it. A column called ``prompts`` then becomes
            the batch's attribute.
        packing: How rows are packed, or None if they are padded.
        split: The name of the split.
        extras: The table's column for each of the user's extras.
        corpus_names: The names of the corpora, for a ``Mix`` or ``NamedSets``.
        class_weights: The weight of each class. Where a row has several labels, the column ``weights`` has their
            mean, and ``own weights`` the row's weight without them.
    """

    paddings: Mapping[str, Padding]
    more_inputs: Callable[[ExampleTable, Array, Mapping[str, Array]], dict[str, Array]] | None = None
    causal: bool = False
    packing: Packing | None = None
    split: str = "train"
    extras: Mapping[Any, str] = field(default_factory=dict)
    corpus_names: Array | None = None
    class_weights: Array | None = None

    def collate(self, table: ExampleTable, planned: PlannedBatch, mean_weight: float) -> Batch:
        """Gather one batch, with filler up to its planned size. ``mean_weight`` is that of the epoch's batches."""
        real = rows = planned.rows.astype(np.int64, copy=False)
        size = planned.size if self.packing is None else self.packing.static_rows or 1
        if len(real) < size:
            # Copying the last row keeps sorted rows sorted. A batch with no real row copies one that has a label.
            filler = real[-1] if len(real) else table.shortest_row
            rows = np.concatenate([real, np.full(size - len(real), filler)])

        inputs, lengths, tensors = (self._pad if self.packing is None else self._pack)(table, planned, rows)
        if self.more_inputs is not None:
            inputs |= self.more_inputs(table, rows, inputs)
        # A batch with no real row keeps its labels, since a mean over none is NaN; its loss_scale is 0.
        labels = inputs.get("labels") if 0 < len(real) < len(rows) else None
        if labels is not None and labels.dtype == np.int64 and (self.packing is None or labels.ndim == 1):
            labels[len(real) :] = IGNORED_LABEL

        targets, columns, names = table.count_targets(real), table.columns, self.corpus_names
        row_numbers = columns["row_numbers"][real] if "row_numbers" in columns else real
        row_mask, weight = np.arange(len(rows)) < len(real), float(targets)
        if "weights" in columns:
            tensors["weights"], weight = torch.from_numpy(columns["weights"][rows] * row_mask), table.total_weight(real)
        if self.class_weights is not None and inputs["labels"].ndim == 2:
            tensors["own weights"] = torch.from_numpy(columns["own weights"][rows] * row_mask)
            tensors["class weights"] = torch.from_numpy(self.class_weights)
        if "word_ids" in inputs:
            tensors["word_ids"] = torch.from_numpy(inputs.pop("word_ids"))
        if "prompts" in columns:
            tensors["prompts"] = self._gather_prompts(columns["prompts"], rows)
        extras = {name: columns[key] for name, key in self.extras.items()}
        exact = {name: values.take(real) for name, values in extras.items()}
        make: Any = Batch if self.packing is None else partial(PackedBatch, _keys=self._field_keys)
        return make(
            _scale=LossScale(weight / mean_weight if weight else 0.0),
            split=self.split,
            num_rows=len(real),
            num_targets=targets,
            references=columns["references"].take(real) if "references" in columns else None,
            corpus=None if names is None else names[columns["corpus"][real]].tolist(),
            inputs={key: torch.from_numpy(each) if type(each) is np.ndarray else each for key, each in inputs.items()},
            row_mask=torch.from_numpy(row_mask),
            extras=_gather_extras(extras, exact, rows) if extras else {},
            _facts=RowFacts(row_numbers, lengths, planned.size * sum(planned.widths), weight, exact, self.causal),
            _side=SideTensors(tensors),
        )

    @cached_property
    def _field_keys(self) -> dict[str, FieldKeys]:
        return {
            name: FieldKeys(each.ids_key, each.positions_key, each.mask_key) for name, each in self.paddings.items()
        }

    def _pad(self, table: ExampleTable, planned: PlannedBatch, rows: Array) -> _Gathered:
        inputs: dict[str, Any] = {}
        lengths = {}
        for (name, column), width in zip(table.fields.items(), planned.widths, strict=True):
            lengths[name] = np.minimum(column.lengths.take(rows), width)
            inputs |= self.paddings[name].gather(column, rows, lengths[name], width)
        return inputs, lengths, {}

    def _pack(self, table: ExampleTable, planned: PlannedBatch, rows: Array) -> _Gathered:
        """Filler has no tokens here, unless the batch has nothing else."""
        assert self.packing is not None
        assert planned.sequence_bounds is not None
        placed = rows[: max(len(planned.rows), 1)]
        bounds = planned.sequence_bounds if len(planned.rows) else np.arange(2)
        inputs, lengths, tensors = dict[str, Any](), {}, dict[str, Any](segments={}, starts={})
        for (name, column), width in zip(table.fields.items(), planned.widths, strict=True):
            placement = Placement(np.minimum(column.lengths.take(placed), width), bounds, (planned.size, width))
            own = self.paddings[name].gather_packed(column, placed, placement, causal=self.causal)
            lengths[name], starts = (_zero_extended(each, len(rows)) for each in (placement.lengths, placement.starts))
            tensors["starts"][name] = torch.from_numpy(starts)
            tensors["segments"][name] = torch.from_numpy(placement.segment_ids())
            if "labels" in own:
                tensors["label segments"] = tensors["segments"][name]
            if self.packing.flat and len(table.fields) == 1:
                own |= placement.variable_length_inputs(len(rows), static=bool(self.packing.static_rows))
            inputs |= own
        if self.causal:  # with a cache, transformers does not look for rows in position_ids
            inputs["use_cache"] = False
        return inputs, lengths, tensors

    def _gather_prompts(self, prompts: Ragged, rows: Array) -> dict[str, Tensor]:
        (padding,), lengths = self.paddings.values(), prompts.lengths[rows]
        column = TokenColumn(prompts.values, prompts.starts, prompts.lengths, prompts.lengths, prompts.lengths[:0])
        inputs = replace(padding, left=True).gather(column, rows, lengths, max(int(lengths.max()), 1))
        return {key: torch.from_numpy(array) for key, array in inputs.items()}


def _gather_extras(extras: Mapping[Any, Values], exact: Mapping[Any, list[Any]], rows: Array) -> dict[Any, Any]:
    """Lists come first, as ``self.log`` warns of one after a tensor when it looks for the batch size."""
    numbers = {name: values.take_numbers(rows) for name, values in extras.items()}
    lists = {name: list(exact[name]) for name, found in numbers.items() if found is None}
    return lists | {name: torch.from_numpy(found) for name, found in numbers.items() if found is not None}


def padded_inputs(batch: Batch, paddings: Mapping[str, Padding]) -> dict[str, Tensor]:
    """A batch's ids, masks and labels with a line for each row, also if it is packed."""
    if not isinstance(batch, PackedBatch):
        return batch.inputs
    inputs = dict(batch.inputs)
    for name, padding in paddings.items():
        ids = batch[padding.ids_key]
        inputs[padding.ids_key] = batch.unpack(ids, name, fill=padding.pad_id)
        if padding.mask_key is not None:
            inputs[padding.mask_key] = batch.unpack(torch.ones_like(ids), name)
    if (
        len(paddings) == 1
        and "labels" in batch
        and batch["labels"].ndim == 2
        and not batch["labels"].is_floating_point()
    ):
        inputs["labels"] = batch.unpack(batch["labels"], fill=IGNORED_LABEL)
    keys = {"labels", *(key for padding in paddings.values() for key in (padding.ids_key, padding.mask_key))}
    return {key: value for key, value in inputs.items() if key in keys}
