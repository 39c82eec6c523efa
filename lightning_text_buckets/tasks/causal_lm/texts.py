"""A column of text as the ids of a decoder-only model, with its start and end tokens."""

from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.core.field import Field, TextColumn, as_text_columns, assemble
from lightning_text_buckets.core.tokenized import without_padding
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.store.ragged import Array, Ragged, common_start
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tokens import FieldEncoder, Text, whole
from lightning_text_buckets.tokens.base import holds_ids


def one_text(name: str, given: Any) -> TextColumn | None:
    if given is not None and len(texts := as_text_columns(name, given)) != 1:
        raise ValueError(f"{name} takes one column, got {given!r}; a Template joins several")
    return None if given is None else texts[0]


def column_text(block: Block, name: str, column: TextColumn | None) -> Text:
    arrays = list(map(Field(target=name == "completion").texts, block.fields[name]))
    (text, *others) = assemble([] if column is None else [column], arrays, block.locate.name)
    if others:
        raise CorpusError(f"{block.locate(0)}: {name} is given {len(arrays)} files, and takes 1")
    return without_padding(text, block, name)


def content(column: pa.Array, encoder: FieldEncoder) -> Ragged:
    """The ids of each text, without any start token of its own, since a row is given one."""
    ids, start = encoder.content(column), encoder.start_ids
    if holds_ids(column) or not start:
        return ids
    has_start = common_start(ids, Ragged.repeated(start, len(column))) == len(start)
    return ids.last(ids.lengths - len(start) * has_start) if has_start.any() else ids


def as_prompts(text: Text, encoder: FieldEncoder) -> Completions:
    ids, is_text = content(whole(text), encoder), not holds_ids(whole(text))
    if is_text and encoder.tokenizer._content_has_specials:
        ids = ids.first(ids.lengths - _has_end(ids, encoder))
    return Completions(
        ids, ids.first(np.zeros_like(ids.lengths)), ids.values[:0], encoder.start_ids if is_text else (), text
    )


def _has_end(ids: Ragged, encoder: FieldEncoder) -> Array:
    return (np.append(ids.values, -1)[ids.starts + ids.lengths - 1] == encoder.tokenizer.eos_id) & (ids.lengths > 0)


def with_end(ids: Ragged, encoder: FieldEncoder) -> Ragged:
    """With the end token, once."""
    if (end := encoder.tokenizer.eos_id) is None:
        raise ValueError("The tokenizer has no end token (EOS), so a model could not learn to stop. Give it one")
    lacking = ~_has_end(ids, encoder)
    # A chat template writes a line break after the end token.
    values, ends = np.append(ids.values, -1), ids.starts + ids.lengths
    for row in np.flatnonzero(lacking & (ids.lengths > 1) & (values[np.maximum(ends - 2, 0)] == end)):
        lacking[row] = not encoder.tokenizer.decode(values[ends[row] - 1 : ends[row]]).isspace()
    return Ragged.concatenate([ids, Ragged(np.full(lacking.sum(), end), lacking.astype(np.int64))])
