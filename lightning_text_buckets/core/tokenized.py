"""Columns that hold token ids made elsewhere, and the columns that a tokenizer puts beside those."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.store.ragged import Array, Ragged, row_lengths
from lightning_text_buckets.tokens import Joined, Text
from lightning_text_buckets.tokens.base import holds_ids


def is_blank(column: Text) -> Array:
    """The rows with no ids, or with no text but spaces."""
    if isinstance(column, Joined):
        return column.blank
    if pa.types.is_string(column.type):
        return pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)
    return row_lengths(column) == 0


def value_per_token(block: Block, key: str, field: str, default: int | None) -> pa.Array | None:
    """A column beside the ids of ``field``, such as their mask, if the corpus has it.

    A row that lacks it gets ``default`` for each token or, where that is None, its ids.
    """
    ids, (values,) = block.fields[field][0], block.fields.get(key, [None])
    if values is None or not holds_ids(ids):
        return None
    lacks = is_blank(values)
    if lacks.all():
        return None
    fits = lacks | (values.type == ids.type and row_lengths(values) == row_lengths(ids))
    if not fits.all():
        raise CorpusError(f"{block.locate(int(fits.argmin()))}: {key} must have one integer for each token")
    stand_in = ids if default is None else pa.ListArray.from_arrays(ids.offsets, np.full(len(ids.values), default))
    return pc.if_else(lacks, stand_in, values) if lacks.any() else values


def without_padding(column: pa.Array, block: Block, field: str) -> pa.Array:
    """Rows that were padded beforehand lose their padding, which would otherwise count as tokens."""
    if (mask := value_per_token(block, "attention_mask", field, default=1)) is None:
        return column
    real = Ragged.from_arrow(column).keep(mask.flatten().to_numpy() != 0)
    return pa.ListArray.from_arrays(np.append(0, real.lengths.cumsum()).astype(np.int32), real.values)
