"""Turns some rows of a table into a padded or packed batch, with the keys that it is told."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_text_buckets.batching import PlannedBatch
from lightning_text_buckets.loading.augmentation import Augmentation
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, LossScale, RowFacts, SideTensors
from lightning_text_buckets.loading.host import on_host
from lightning_text_buckets.loading.inputs import Derived, Inputs, PerRow, PerToken, Tokens
from lightning_text_buckets.loading.packing import FieldKeys, PackedBatch, Packing, Placement
from lightning_text_buckets.loading.shared import SharedBatch, subtree_ends
from lightning_text_buckets.loading.token_inputs import TokenInputs
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.store.values import Values


class _Gathered(NamedTuple):
    """A batch's arrays by key, the lengths of its fields, and the tensors by which a packed batch finds its rows."""

    arrays: dict[str, Any]
    lengths: dict[str, Array]
    tensors: dict[str, Any]


@dataclass(frozen=True)
class Collator:
    """Makes the batches of one split.

    Attributes:
        inputs: The keys of a batch.
        augmentation: What changes the rows in each epoch, if anything does.
        packing: How rows are packed, or None if they are padded.
        split: The name of the split.
        extras: The table's column for each of the user's extras.
        corpus_names: The names of the corpora, for a ``Mix`` or ``NamedSets``.
    """

    inputs: Inputs
    augmentation: Augmentation | None = None
    packing: Packing | None = None
    split: str = "train"
    extras: Mapping[Any, str] = field(default_factory=dict)
    corpus_names: Array | None = None

    def __post_init__(self) -> None:
        tokens = [each for each in self.inputs.values() if isinstance(each, Tokens)]
        keys = Counter([*self.inputs, *(key for each in tokens for key in (each.mask, each.positions) if key)])
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"A batch would have {repeated} twice. Give each Tokens its own mask= and positions=")
        fields = Counter(each.field for each in tokens)
        for each in self.inputs.values():
            if isinstance(each, Tokens | PerToken) and fields[each.field] != 1:
                raise ValueError(f"A task's inputs need one Tokens for the field {each.field!r}")
        if self._shares and (len(tokens) > 1 or not self._causal_labels or tokens[0].mask is None):
            raise ValueError(
                "share_prefixes needs a task in which a decoder predicts each next token of one field, as in "
                "CausalLMDataModule. Elsewhere a token sees what follows it, so leave the option out."
            )
        if self._shares and self.augmentation is not None:
            raise ValueError("share_prefixes cannot serve a task with augment, which changes each row in its own way")

    def collate(self, table: ExampleTable, planned: PlannedBatch, mean_weight: float, epoch: int | Array = 0) -> Batch:
        """Gather one batch, with filler up to its planned size.

        ``mean_weight`` is the weight of the epoch's average batch. In a stream, each corpus has its own ``epoch``.
        """
        real = rows = planned.rows.astype(np.int64, copy=False)
        size = planned.size if self.packing is None else self.packing.static_rows or 1
        if len(real) < size:
            # Copying the last row keeps sorted rows sorted. A batch with no real row copies one that has a label.
            filler = real[-1] if len(real) else table.shortest_row
            rows = np.concatenate([real, np.full(size - len(real), filler)])

        gathered = (self._pad if self.packing is None else self._pack)(table, planned, rows)
        arrays, lengths, tensors = gathered
        if self.augmentation is None:
            targets = table.targets.take(real)
        else:
            targets = self._augment(gathered, table, real if len(real) else rows, epoch)[: len(real)]
        self._finish(gathered, table, rows, len(real))

        columns, names = table.columns, self.corpus_names
        row_mask, num_targets = np.arange(len(rows)) < len(real), int(targets.sum())
        weight = float(num_targets)
        if "weights" in columns:
            weights = columns["weights"][rows] * row_mask
            tensors["weights"] = torch.from_numpy(weights)
            weight = float(np.multiply(targets, weights[: len(real)], dtype=np.float64).sum())
        side = {key: _as_tensors(arrays.pop(key)) for key in self._side_keys if key in arrays}
        extras = {name: columns[key] for name, key in self.extras.items()}
        exact = {name: values.take(table.input_rows(real)) for name, values in extras.items()}
        places = planned.size * sum(planned.widths)
        causal, rows_are_targets = bool(self._causal_labels), num_targets == len(real) and bool(targets.all())
        packed = SharedBatch if self._shares else PackedBatch
        make: Any = partial(packed, _keys=self._field_keys, _is_flat=self.packing.flat) if self.packing else Batch
        batch = make(
            _scale=LossScale(weight / mean_weight if weight else 0.0),
            split=self.split,
            num_rows=len(real),
            num_targets=num_targets,
            corpus=None if names is None else names[columns["corpus"][real]].tolist(),
            inputs={key: _as_tensors(each) for key, each in arrays.items()},
            row_mask=torch.from_numpy(row_mask),
            extras=_gather_extras(extras, exact, table.input_rows(rows)) if extras else {},
            _facts=RowFacts(table.row_numbers(real), lengths, places, weight, exact, causal, rows_are_targets),
            _side=SideTensors(tensors, side),
        )
        if self._shares:
            (keys,) = self._field_keys.values()
            batch._facts.shared = int(on_host(tensors["shared"]).sum())
            if self.packing is not None and self.packing.makes_mask:
                batch[keys.mask] = batch.block_mask(causal=True)
        return batch

    def _pad(self, table: ExampleTable, planned: PlannedBatch, rows: Array) -> _Gathered:
        arrays: dict[str, Any] = {}
        lengths = {}
        for (name, column), width in zip(table.fields.items(), planned.widths, strict=True):
            lengths[name] = np.minimum(column.lengths.take(rows), width)
            arrays |= self._fields[name].padded(column, rows, lengths[name], width)
        return _Gathered(arrays, lengths, {})

    def _pack(self, table: ExampleTable, planned: PlannedBatch, rows: Array) -> _Gathered:
        """Filler has no tokens here, unless the batch has nothing else."""
        assert self.packing is not None
        assert planned.sequence_bounds is not None
        placed = rows[: max(len(planned.rows), 1)]
        bounds = planned.sequence_bounds if len(planned.rows) else np.arange(2)
        shared = None
        if self._shares:
            shared = planned.shared if len(planned.rows) else np.zeros(1, np.int64)
        arrays, lengths, tensors = dict[str, Any](), {}, dict[str, Any](segments={}, starts={})
        for (name, column), width in zip(table.fields.items(), planned.widths, strict=True):
            whole = np.minimum(column.lengths.take(placed), width)
            placement = Placement(whole, bounds, (planned.size, width), shared)
            arrays |= self._fields[name].packed(column, placed, placement)
            lengths[name], starts = (_zero_extended(each, len(rows)) for each in (whole, placement.starts))
            tensors["starts"][name] = torch.from_numpy(starts)
            tensors["segments"][name] = torch.from_numpy(placement.segment_ids())
            if self._shares:
                assert shared is not None
                tensors["shared"] = torch.from_numpy(_zero_extended(shared, len(rows)).astype(np.int64))
                tensors["subtree_ends"] = subtree_ends(torch.from_numpy(arrays[self._fields[name].tokens.positions]))
            elif (self.packing.flat or self._causal_labels) and len(table.fields) == 1:
                arrays |= placement.variable_length_inputs(len(rows), static=bool(self.packing.static_rows))
        if self._causal_labels:  # with a cache, transformers does not look for rows in position_ids
            arrays["use_cache"] = False
        return _Gathered(arrays, lengths, tensors)

    def _augment(self, gathered: _Gathered, table: ExampleTable, rows: Array, epoch: int | Array) -> Array:
        assert self.augmentation is not None
        views: list[Any] = [{} for _ in rows]
        for name, lengths in gathered.lengths.items():
            inputs, width = self._fields[name], gathered.arrays[self._fields[name].key].shape[1]
            if self.packing is not None:
                starts = gathered.tensors["starts"][name].numpy()
            else:
                starts = np.arange(len(lengths)) * width + (width - lengths) * inputs.tokens.left
            for key in filter(gathered.arrays.__contains__, (inputs.key, *inputs.values)):
                flat = gathered.arrays[key].reshape(-1)
                for view, start, length in zip(views, starts.tolist(), lengths.tolist(), strict=False):
                    view[key] = flat[start : start + length]
        epochs = np.full(len(rows), epoch) if isinstance(epoch, int) else epoch[table.columns["corpus"][rows]]
        labels = {key: int(key in self._causal_labels) for key in self._token_labels}
        return self.augmentation.apply(views, labels, table, rows, epochs)

    def _finish(self, gathered: _Gathered, table: ExampleTable, rows: Array, real: int) -> None:
        """Add the keys that are no tokens, and take the labels from what the loss must not see."""
        arrays = gathered.arrays
        for key, name in self._causal_labels.items() if self.packing is not None else ():
            # Or the last token of one row would be asked for the first of the next.
            np.putmask(arrays[key], arrays[self._fields[name].tokens.positions] == 0, IGNORED_LABEL)
        # A batch with no real row keeps its labels, since a mean over none is NaN; its loss_scale is 0.
        has_filler = 0 < real < len(rows)
        for key, each in self._others.items():
            if isinstance(each, Derived):
                arrays[key] = each.compute(arrays)
                continue
            column = table.columns[each.column]
            values = column.take(rows[:real] if isinstance(column, Strings) else rows)
            arrays[key] = values if each.convert is None else each.convert(values)
            if has_filler and each.pad is not None:
                arrays[key][real:] = each.pad
        for key in self._token_labels if has_filler and self.packing is None else ():
            arrays[key][real:] = IGNORED_LABEL

    @property
    def _shares(self) -> bool:
        return self.packing is not None and self.packing.shares_prefixes

    @cached_property
    def _fields(self) -> dict[str, TokenInputs]:
        values = {key: each for key, each in self.inputs.items() if isinstance(each, PerToken)}
        return {
            each.field: TokenInputs(key, each, {key: own for key, own in values.items() if own.field == each.field})
            for key, each in self.inputs.items()
            if isinstance(each, Tokens)
        }

    @cached_property
    def _others(self) -> dict[str, PerRow | Derived]:
        return {key: each for key, each in self.inputs.items() if isinstance(each, PerRow | Derived)}

    @cached_property
    def _token_labels(self) -> list[str]:
        tokens = {key: each for key, each in self.inputs.items() if isinstance(each, Tokens | PerToken)}
        return [key for key, each in tokens.items() if each.pad == IGNORED_LABEL]

    @cached_property
    def _causal_labels(self) -> dict[str, str]:
        return {key: each.field for key, each in self.inputs.items() if isinstance(each, PerToken) and each.causal}

    @cached_property
    def _side_keys(self) -> list[str]:
        return [key for key, each in self.inputs.items() if not isinstance(each, Tokens) and not each.to_model]

    @cached_property
    def _field_keys(self) -> dict[str, FieldKeys]:
        def keys_of(name: str) -> tuple[str, ...]:
            return tuple(key for key, each in self.inputs.items() if getattr(each, "field", None) == name)

        def pads_of(inputs: TokenInputs) -> tuple[tuple[str, int], ...]:
            return tuple((key, each.pad) for key, each in inputs.values.items())

        return {
            name: FieldKeys(each.key, each.tokens.positions, each.tokens.mask, keys_of(name), pads_of(each))
            for name, each in self._fields.items()
        }


def _as_tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: _as_tensors(each) for key, each in value.items()}
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def _zero_extended(values: Array, count: int) -> Array:
    return values if len(values) == count else np.append(values, np.zeros(count - len(values), values.dtype))


def _gather_extras(extras: Mapping[Any, Values], exact: Mapping[Any, list[Any]], rows: Array) -> dict[Any, Any]:
    """Lists come first, as ``self.log`` warns of one after a tensor when it looks for the batch size."""
    numbers = {name: values.take_numbers(rows) for name, values in extras.items()}
    lists = {name: list(exact[name]) for name, found in numbers.items() if found is None}
    return lists | {name: torch.from_numpy(found) for name, found in numbers.items() if found is not None}


def padded_inputs(batch: Batch, inputs: Inputs) -> dict[str, Tensor]:
    """A batch's inputs with a line for each row, also if it is packed. A packed batch loses those that are derived."""
    if not isinstance(batch, PackedBatch):
        return batch.inputs
    padded = {}
    for key in filter(batch.__contains__, inputs):
        if isinstance(each := inputs[key], Tokens | PerToken):
            padded[key] = batch.unpack(batch[key], each.field, fill=each.pad)
        elif isinstance(each, PerRow):
            padded[key] = batch[key]
        if isinstance(each, Tokens) and each.mask is not None:
            padded[each.mask] = batch.unpack(torch.ones_like(batch[key]), each.field)
    return padded


def real_tokens(padded: Mapping[str, Any], key: str, tokens: Tokens) -> Any:
    """The places of ``padded[key]`` that are no padding."""
    return padded[key] != tokens.pad if tokens.mask is None else padded[tokens.mask] != 0
