"""A row's hard negatives, of which it may have any number.

The longest is the field ``negative``, so the limits on length hold for them all. The others are one column, in which
each text ends in a mark.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.context import Context
from lightning_text_buckets.corpus import Block
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.tasks.embedding.texts import Texts

_END = -1


class Negatives(NamedTuple):
    """For each row: its longest negative, of length 0 where it has none; the ids of the others; and all their keys."""

    longest: TokenColumn
    others: Ragged
    keys: Ragged

    @classmethod
    def of(cls, columns: Sequence[Texts], block: Block, context: Context, rows: Array) -> "Negatives":
        """The negatives of these ``rows`` of a block."""
        tokens = [each.tokenize(block, context, "negative") for each in columns]
        ids = _joined([each.ids for each in tokens], context.encoders["negative"].dtype)
        lengths = _joined([each.lengths for each in tokens], np.int32)
        full_lengths = _joined([each.full_lengths for each in tokens], np.int32)
        keys = _joined([each.keys() for each in columns], np.int64)
        owners = _joined([each.rows for each in columns], np.int64)

        order = np.lexsort((-full_lengths, owners))
        order = order[keys[order] != 0]
        counts, is_longest = np.bincount(owners[order], minlength=len(block)), np.diff(owners[order], prepend=-1) > 0
        picked = np.full(len(block), len(keys))  # one past the last text stands for none
        picked[counts > 0] = order[is_longest]
        texts = Ragged(ids, np.append(lengths, 0).astype(np.int32))
        longest, others = texts.take(picked[rows]), texts.take(order[~is_longest])
        whole = np.append(full_lengths, 0).astype(np.int32)[picked[rows]]
        column = TokenColumn(longest.values, longest.starts, longest.lengths, whole, np.zeros(len(rows), bool))
        marked = np.insert(others.values.astype(np.int32), others.lengths.cumsum(), _END)
        by_row = Ragged(marked, others.lengths + 1).merge(np.maximum(counts - 1, 0))
        return cls(column, by_row.take(rows), Ragged(keys[order], counts).take(rows))


def padded_others(pad_id: int, others: Ragged) -> dict[str, Array]:
    """``input_ids`` and ``attention_mask`` as ``[rows, negatives, width]``."""
    is_end = others.values == _END
    lengths, counts = np.diff(np.flatnonzero(is_end), prepend=-1) - 1, others.keep(is_end).lengths
    by_place = padded_rows(Ragged(lengths, counts))
    mask = np.arange(by_place.max(initial=0)) < by_place[..., None]
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = others.values[~is_end]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def padded_rows(rows: Ragged) -> Array:
    """As ``[rows, longest]``, padded with 0."""
    padded = np.zeros((len(rows.lengths), rows.lengths.max(initial=0)), np.int64)
    padded.ravel()[spans(np.arange(len(padded)) * padded.shape[1], rows.lengths)] = rows.values
    return padded


def _joined(arrays: Sequence[Array], dtype: type | np.dtype[np.generic]) -> Array:
    return np.concatenate([np.zeros(0, dtype), *arrays], dtype=dtype)
