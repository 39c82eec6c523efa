"""Gathers the tokens of one field for a batch, with one vectorised copy for each key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from lightning_text_buckets.loading.inputs import PerToken, Tokens
from lightning_text_buckets.loading.packing import Placement
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array


@dataclass(frozen=True)
class TokenInputs:
    """The keys of one field: ``key`` has its ids, and each of ``values`` something else for each token."""

    key: str
    tokens: Tokens
    values: Mapping[str, PerToken] = field(default_factory=dict)

    def padded(self, column: TokenColumn, rows: Array, lengths: Array, width: int) -> dict[str, Array]:
        """Pad ``rows`` to ``width``. The mask comes from the lengths, so a real token may equal the pad."""
        starts = column.starts.take(rows)
        shortest = lengths[lengths.argmin()]  # on few values, three times as fast as min()
        # In a large corpus most batches have rows of one length, and nothing to mask.
        padding = None if shortest == width else np.arange(width, dtype=lengths.dtype) >= lengths[:, None]
        if self.tokens.left and padding is not None:
            starts, padding = starts - (width - lengths), padding[:, ::-1]
        inputs = {}
        for key, flat, pad in self._sources(column):
            if flat is None or not flat.size:
                inputs[key] = np.full((len(rows), width), pad, np.int64)
                continue
            inputs[key] = slices(flat, starts, width).astype(np.float32 if flat.dtype.kind == "f" else np.int64)
            if padding is not None:
                np.putmask(inputs[key], padding, pad)
        if (mask := self.tokens.mask) is not None:
            inputs[mask] = np.ones((len(rows), width), np.int64) if padding is None else (~padding).astype(np.int64)
        return inputs

    def packed(self, column: TokenColumn, rows: Array, placement: Placement) -> dict[str, Array]:
        """Lay ``rows`` end to end. Padding is at position 0 throughout, so that it is past no model's positions."""
        places, inputs = placement.from_each(column.starts.take(rows)), {}
        for key, flat, pad in self._sources(column):
            inputs[key] = placement.lay_out(np.full(len(places), pad) if flat is None else flat.take(places), pad)
        inputs[self.tokens.positions] = placement.lay_out(placement.positions, 0)
        return inputs

    def _sources(self, column: TokenColumn) -> Iterator[tuple[str, Array | None, int]]:
        yield self.key, column.ids, self.tokens.pad
        for key, each in self.values.items():
            if not each.optional or (each.name in column.values and column.has_nonzero(each.name)):
                yield key, column.values.get(each.name), each.pad


def slices(flat: Array, starts: Array, width: int) -> Array:
    """``width`` values from each start. Those past a row's end are its neighbours', and get masked."""
    last_start = len(flat) - width
    # Seen as unsigned, a negative start is the largest.
    if not 0 <= starts[starts.view(np.uint64).argmax()] <= last_start:
        return flat.take(starts[:, None] + np.arange(width), mode="clip")
    # A view in which item `n` is the `width` values from `n` on, so that each row is one copy.
    windows = np.ndarray(last_start + 1, f"V{width * flat.itemsize}", buffer=flat, strides=flat.strides)
    return windows[starts].view(flat.dtype).reshape(-1, width)
