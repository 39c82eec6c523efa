"""Tokenized rows, and the vectorised gather that turns some of them into a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_text_buckets.batching import PlannedBatch
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, RowFacts

Array = NDArray[Any]


@dataclass(frozen=True)
class TokenColumn:
    """One field of every row: flat ids, where each row starts in them, and how a batch shows them."""

    ids: Array
    starts: Array
    lengths: Array
    ids_key: str
    mask_key: str | None
    pad_id: int
    pad_left: bool = False
    has_type_ids: bool = False
    type_ids: Array | None = None  # None stands for all zeros

    def gather(self, rows: Array, lengths: Array, width: int) -> dict[str, Array]:
        """Pad ``rows`` to ``width``. The mask comes from the lengths, so a real token may equal the pad."""
        starts = self.starts.take(rows)
        # In a large corpus most batches have rows of one length, and nothing to mask.
        padding = None if lengths.min() == width else np.arange(width, dtype=lengths.dtype) >= lengths[:, None]
        if self.pad_left and padding is not None:
            starts, padding = starts - (width - lengths), padding[:, ::-1]

        def padded(flat: Array | None, pad: int) -> Array:
            if flat is None or not flat.size:
                return np.full((len(rows), width), pad, dtype=np.int64)
            out = _slices(flat, starts, width).astype(np.int64)
            if padding is not None:
                np.putmask(out, padding, pad)
            return out

        inputs = {self.ids_key: padded(self.ids, self.pad_id)}
        if self.has_type_ids:
            inputs["token_type_ids"] = padded(self.type_ids, 0)
        if self.mask_key is not None:
            inputs[self.mask_key] = padded(None, 1) if padding is None else (~padding).astype(np.int64)
        return inputs


def _slices(flat: Array, starts: Array, width: int) -> Array:
    """``width`` values from each start. Those past a row's end are its neighbours', and get masked."""
    last_start = len(flat) - width
    # Seen as unsigned, a negative start is too large as well.
    if last_start < 0 or starts.view(np.uint64).max() > last_start:
        return flat.take(starts[:, None] + np.arange(width), mode="clip")
    # A view whose items are whole windows, so that each row is one copy.
    windows = np.ndarray(last_start + 1, f"V{width * flat.itemsize}", buffer=flat, strides=flat.strides)
    return windows[starts].view(flat.dtype).reshape(-1, width)


@dataclass(frozen=True)
class Decoder:
    """How to make ``decoder_input_ids``: the labels, one place to the right."""

    start_id: int
    pad_id: int

    def shift(self, labels: Array) -> Array:
        shifted = np.empty_like(labels)
        shifted.ravel()[1:] = labels.ravel()[:-1]  # one copy for all rows
        shifted[:, 0] = self.start_id
        np.putmask(shifted, shifted == IGNORED_LABEL, self.pad_id)
        return shifted


@dataclass(frozen=True)
class Examples:
    """All that batches are made of. Each callable maps an array of rows to their values.

    ``numbers`` gives rows their numbers in the split where those are not their positions here.
    """

    fields: Mapping[str, TokenColumn]
    decoder: Decoder | None = None
    labels: Callable[[Array], Array] | None = None
    references: Callable[[Array], list[list[str]]] | None = None
    corpus: Callable[[Array], list[str]] | None = None
    numbers: Array | None = None

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())).lengths)

    def lengths(self, rows: Array) -> Array:
        """The lengths of ``rows``, as ``[rows, fields]``."""
        return np.stack([column.lengths[rows] for column in self.fields.values()], axis=1)

    def count_targets(self, rows: Array) -> int:
        """How many terms the loss has over ``rows``: label tokens where there is a target, or else rows."""
        target = self.fields.get("target")
        return len(rows) if target is None else int(target.lengths.take(rows).sum())

    @cached_property
    def _shortest_row(self) -> int:
        # An empty target would leave a batch of filler with no label, and its loss NaN.
        columns = self.fields.values()
        cost = sum(np.where(column.lengths > 0, column.lengths, np.inf) for column in columns)
        return int(np.argmin(cost))

    def collate(self, planned: PlannedBatch, mean_targets: float) -> Batch:
        """Gather one batch, with filler up to its planned size."""
        real = rows = planned.rows.astype(np.int64, copy=False)
        if len(real) < planned.size:
            # The last row is copied so that rows sorted by length stay sorted.
            filler = real[-1] if len(real) else self._shortest_row
            rows = np.concatenate([real, np.full(planned.size - len(real), filler)])

        inputs: dict[str, Array] = {}
        lengths = {}
        for (name, column), width in zip(self.fields.items(), planned.widths, strict=True):
            lengths[name] = np.minimum(column.lengths.take(rows), width)
            inputs |= column.gather(rows, lengths[name], width)
        if self.labels is not None:
            inputs["labels"] = self.labels(rows)
        if self.decoder is not None and "labels" in inputs:
            inputs["decoder_input_ids"] = self.decoder.shift(inputs["labels"])
        # Filler alone keeps its labels, since a mean over none is NaN; its loss_scale is 0.
        if 0 < len(real) < len(rows) and "labels" in inputs and inputs["labels"].dtype == np.int64:
            inputs["labels"][len(real) :] = IGNORED_LABEL

        targets = int(lengths["target"][: len(real)].sum()) if "target" in lengths else len(real)
        return Batch(
            loss_scale=targets / mean_targets if targets else 0.0,
            num_rows=len(real),
            num_targets=targets,
            references=None if self.references is None else self.references(real),
            corpus=None if self.corpus is None else self.corpus(real),
            inputs={key: torch.from_numpy(array) for key, array in inputs.items()},
            row_mask=torch.from_numpy(np.arange(len(rows)) < len(real)),
            _rows=RowFacts(real if self.numbers is None else self.numbers[real], lengths),
        )
