"""Turns some rows of a table into a padded batch, with one vectorised gather for each column."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_text_buckets.batching import PlannedBatch
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, RowFacts, Uncast
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.store.values import Values
from lightning_text_buckets.tokens import FieldEncoder


@dataclass(frozen=True)
class Padding:
    """How a batch shows one field: the keys of its ids and its mask, and what it is padded with on which side."""

    ids_key: str
    mask_key: str | None
    pad_id: int
    left: bool = False
    has_type_ids: bool = False

    @classmethod
    def of_input(cls, encoder: FieldEncoder) -> "Padding":
        """That of a model's main input, under Hugging Face's names."""
        left = encoder.tokenizer.padding_side == "left"
        return cls("input_ids", "attention_mask", encoder.tokenizer.pad_id, left, encoder.has_type_ids)

    def real(self, inputs: Mapping[str, Any]) -> Any:
        """Which places of a batch's inputs hold tokens of this field."""
        return inputs[self.ids_key] != self.pad_id if self.mask_key is None else inputs[self.mask_key] != 0

    def gather(self, column: TokenColumn, rows: Array, lengths: Array, width: int) -> dict[str, Array]:
        """Pad ``rows`` to ``width``. The mask comes from the lengths, so a real token may equal the pad."""
        starts = column.starts.take(rows)
        # In a large corpus most batches have rows of one length, and nothing to mask.
        padding = None if lengths.min() == width else np.arange(width, dtype=lengths.dtype) >= lengths[:, None]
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
        if self.has_type_ids or column.has_type_ids:
            inputs["token_type_ids"] = padded(column.type_ids, 0)
        if self.mask_key is not None:
            inputs[self.mask_key] = padded(None, 1) if padding is None else (~padding).astype(np.int64)
        return inputs


def _slices(flat: Array, starts: Array, width: int) -> Array:
    """``width`` values from each start. Those past a row's end are its neighbours', and get masked."""
    last_start = len(flat) - width
    # Seen as unsigned, a negative start is too large as well.
    if last_start < 0 or starts.view(np.uint64).max() > last_start:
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
        split: The name of the split.
        extras: The table's column for each of the user's extras.
        corpus_names: The names of the corpora, for a ``Mix`` or ``NamedSets``.
    """

    paddings: Mapping[str, Padding]
    more_inputs: Callable[[ExampleTable, Array, Mapping[str, Array]], dict[str, Array]] | None = None
    causal: bool = False
    split: str = "train"
    extras: Mapping[Any, str] = field(default_factory=dict)
    corpus_names: Array | None = None

    def collate(self, table: ExampleTable, planned: PlannedBatch, mean_weight: float) -> Batch:
        """Gather one batch, with filler up to its planned size. ``mean_weight`` is that of the epoch's batches."""
        real = rows = planned.rows.astype(np.int64, copy=False)
        if len(real) < planned.size:
            # Copying the last row keeps sorted rows sorted. A batch with no real row copies one that has a label.
            filler = real[-1] if len(real) else table.shortest_row
            rows = np.concatenate([real, np.full(planned.size - len(real), filler)])

        inputs: dict[str, Array] = {}
        lengths = {}
        for (name, column), width in zip(table.fields.items(), planned.widths, strict=True):
            lengths[name] = np.minimum(column.lengths.take(rows), width)
            inputs |= self.paddings[name].gather(column, rows, lengths[name], width)
        if self.more_inputs is not None:
            inputs |= self.more_inputs(table, rows, inputs)
        # A batch with no real row keeps its labels, since a mean over none is NaN; its loss_scale is 0.
        if 0 < len(real) < len(rows) and "labels" in inputs and inputs["labels"].dtype == np.int64:
            inputs["labels"][len(real) :] = IGNORED_LABEL

        targets, columns, names = table.count_targets(real), table.columns, self.corpus_names
        row_numbers = columns["row_numbers"][real] if "row_numbers" in columns else real
        row_mask, weight, tensors = np.arange(len(rows)) < len(real), float(targets), dict[str, Any]()
        if "weights" in columns:
            tensors["weights"], weight = torch.from_numpy(columns["weights"][rows] * row_mask), table.total_weight(real)
        if "prompts" in columns:
            tensors["prompts"] = self._gather_prompts(columns["prompts"], rows)
        extras = {name: columns[key] for name, key in self.extras.items()}
        exact = {name: values.take(real) for name, values in extras.items()}
        return Batch(
            loss_scale=weight / mean_weight if weight else 0.0,
            split=self.split,
            num_rows=len(real),
            num_targets=targets,
            references=columns["references"].take(real) if "references" in columns else None,
            corpus=None if names is None else names[columns["corpus"][real]].tolist(),
            inputs={key: torch.from_numpy(array) for key, array in inputs.items()},
            row_mask=torch.from_numpy(row_mask),
            extras=_gather_extras(extras, exact, rows),
            _facts=RowFacts(row_numbers, lengths, sum(planned.widths), weight, exact, self.causal),
            _uncast=Uncast(tensors),
        )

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
