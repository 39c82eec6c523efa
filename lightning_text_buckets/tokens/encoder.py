"""One field's rows as the model will see them: tokenized, truncated and framed by special tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_text_buckets.tokens.base import BadRow, Role, Slot, Tokenizer, holds_ids, require_int
from lightning_text_buckets.tokens.ragged import Ints, Ragged, row_lengths, spans

Tokens = str | int | Sequence[str | int]


@dataclass(frozen=True)
class Encoded:
    """A block of encoded rows.

    Attributes:
        ids: All rows, end to end.
        lengths: The number of ids in each row.
        full_lengths: What that number would be without truncation.
        type_ids: The segment of each id, or None where the model takes none or all are zero.
        empty: Whether the row has special tokens only.
    """

    ids: Ints
    lengths: NDArray[np.int32]
    full_lengths: NDArray[np.int32]
    type_ids: NDArray[np.uint8] | None
    empty: NDArray[np.bool_]


class FieldEncoder:
    """Encodes blocks of one field, with no Python per row beyond what the tokenizer's library runs.

    Args:
        role: Some pretrained tokenizers frame a target differently from a source.
        max_length: The most ids in a row, special tokens included.
        start, end: Tokens or ids that replace the tokenizer's own before and after the content.
        reverse: Whether to flip the content, after truncation, for a right-to-left target.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        role: Role,
        max_length: int | None,
        start: Tokens | None = None,
        end: Tokens | None = None,
        reverse: bool = False,
    ) -> None:
        if role not in get_args(Role):
            raise ValueError(f"role must be one of {get_args(Role)}, but got {role!r}")
        if max_length is not None:
            require_int("max_length", max_length, 1)
        self.tokenizer = tokenizer
        self._role = role
        self._max_length = max_length
        self._start = _special_ids("start", start, tokenizer)
        self._end = _special_ids("end", end, tokenizer)
        self._reverse = reverse

    @property
    def key(self) -> dict[str, Any]:
        """Plain values that, with the text, determine the output.

        "nonce" is None, except for a function that cannot be fingerprinted: then it differs in every process.
        """
        return {
            "tokenizer": self.tokenizer.fingerprint,
            "nonce": self.tokenizer._nonce,
            "role": self._role,
            "max_length": self._max_length,
            "start": self._start,
            "end": self._end,
            "reverse": self._reverse,
        }

    @property
    def has_type_ids(self) -> bool:
        """Whether the model takes `token_type_ids` for this field."""
        return self.tokenizer._has_type_ids and self._role != "target"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds every id."""
        limit = self.tokenizer._id_limit
        return np.dtype(np.uint8 if limit <= 2**8 else np.uint16 if limit <= 2**16 else np.int32)

    def encode(self, columns: Sequence[pa.Array]) -> Encoded:
        """Encode one column, or two as pairs. A column holds text, or lists of ids made elsewhere."""
        if len(columns) not in (1, 2) or len({(len(column), holds_ids(column)) for column in columns}) > 1:
            found = ", ".join(f"{len(column)} rows of {column.type}" for column in columns)
            raise ValueError(f"A field is one column, or two of the same length and kind, but got: {found}")
        framed = holds_ids(columns[0]) or self.tokenizer._content_has_specials
        layout = self._layout(len(columns), framed)
        specials = len(layout) - len(columns)
        texts = [self._read(column, framed) for column in columns]
        kept = self._kept_lengths([text.lengths for text in texts], specials)

        lengths = np.sum(kept, axis=0) + specials
        ids = np.empty(lengths.sum(), self.dtype)
        typed = self.has_type_ids and any(slot.type_id for slot in layout)
        type_ids = np.empty(len(ids), np.uint8) if typed else None
        cursor = np.cumsum(lengths) - lengths
        empty = np.ones(len(lengths), np.bool_)
        for slot in layout:
            if slot.text is None:
                places, cursor = cursor, cursor + 1
                ids[places] = slot.id
            else:
                text, length = texts[slot.text], kept[slot.text]
                head, tail = self._own_specials(text) if framed else (np.zeros_like(length),) * 2
                places, cursor = spans(cursor, length), cursor + length
                ids[places] = self._cut(text, length, head, tail)
                empty &= text.lengths == head + tail
            if type_ids is not None:
                type_ids[places] = slot.type_id
        full_lengths = np.sum([text.lengths for text in texts], axis=0) + specials
        return Encoded(ids, lengths.astype(np.int32), full_lengths.astype(np.int32), type_ids, empty)

    def _layout(self, texts: int, framed: bool) -> list[Slot]:
        slots = self.tokenizer._layout(texts, self._role)
        if framed:
            slots = [slot for slot in slots if slot.id is None]
        content = [at for at, slot in enumerate(slots) if slot.id is None]
        first, last = content[0], content[-1]
        before, inside, after = slots[:first], slots[first : last + 1], slots[last + 1 :]
        if self._start is not None:
            before = [Slot(id=id_, type_id=inside[0].type_id) for id_ in self._start]
        if self._end is not None:
            after = [Slot(id=id_, type_id=inside[-1].type_id) for id_ in self._end]
        return before + inside + after

    def _read(self, column: pa.Array, framed: bool) -> Ragged:
        if column.null_count:
            raise BadRow("the value is missing", pc.index(column.is_null(), True).as_py())
        text = _id_column(column) if holds_ids(column) else self.tokenizer._content(column, self._role)
        if framed:
            limit = self.tokenizer._id_limit
            outside = np.flatnonzero((text.values < 0) | (text.values >= limit))
            if len(outside):
                raise BadRow(
                    f"token ids must be from 0 to {limit - 1} (the tokenizer's vocab_size less one), "
                    f"but got {text.values[outside[0]]}",
                    text.row_of(outside[0]),
                )
        return text

    def _kept_lengths(self, lengths: list[Ints], specials: int) -> list[Ints]:
        if self._max_length is None:
            return lengths
        room = self._max_length - specials
        if room < len(lengths):
            raise ValueError(
                f"max_length must be at least {specials + len(lengths)}, to hold {specials} special token(s) "
                f"and a token of each text, but got {self._max_length}"
            )
        if len(lengths) == 1:
            return [np.minimum(lengths[0], room)]
        # Hugging Face's longest_first: the shorter text gets up to half the room, and the longer the rest.
        first, second = lengths
        shorter = np.minimum(np.minimum(first, second), room // 2)
        longer = np.minimum(np.maximum(first, second), room - shorter)
        return [np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)]

    def _own_specials(self, text: Ragged) -> tuple[Ints, Ints]:
        """For ids made elsewhere: 1 where a row opens with a start token; 1 where it has an end token."""
        layout = self.tokenizer._layout(1, self._role)
        opening = [id_ for id_ in (self.tokenizer.bos_id, layout[0].id) if id_ is not None]
        closing = [id_ for id_ in (self.tokenizer.eos_id, layout[-1].id) if id_ is not None]
        values = np.append(text.values, -1)  # so that empty rows have something to point at
        tail = np.isin(values[text.starts + text.lengths - 1], closing) & (text.lengths > 0)
        head = np.isin(values[text.starts], opening) & (text.lengths > tail)
        return head.astype(np.int64), tail.astype(np.int64)

    def _cut(self, text: Ragged, kept: Ints, head: Ints, tail: Ints) -> Ints:
        """The ids that remain of each row. Its `head` and `tail` tokens stay where they are."""
        if not self._reverse and np.array_equal(kept, text.lengths):
            return text.values
        head = np.minimum(head, kept - tail)
        body = kept - head - tail
        starts = text.starts
        first = starts + head + (text.lengths - kept if self.tokenizer._truncation_side == "left" else 0)
        pieces = np.stack([starts, first, starts + text.lengths - tail], axis=1).ravel()
        sizes = np.stack([head, body, tail], axis=1).ravel()
        positions = spans(pieces, sizes)
        if self._reverse:
            positions = np.repeat(2 * pieces + sizes - 1, sizes) - positions
        return text.values[positions]


def _id_column(column: pa.Array) -> Ragged:
    items = column.flatten()
    if items.null_count:
        row = Ragged(np.empty(0, np.int64), row_lengths(column)).row_of(pc.index(items.is_null(), True).as_py())
        raise BadRow("the list of token ids has a missing value", row)
    return Ragged.from_arrow(column)


def _special_ids(name: str, tokens: Tokens | None, tokenizer: Tokenizer) -> list[int] | None:
    if tokens is None:
        return None
    ids = []
    for token in tokens if isinstance(tokens, Sequence) and (not isinstance(tokens, str) or not tokens) else [tokens]:
        id_ = tokenizer._token_id(token) if isinstance(token, str) else token
        if isinstance(id_, bool) or not isinstance(id_, int | np.integer) or not 0 <= id_ < tokenizer._id_limit:
            raise ValueError(
                f"{name} must be tokens of the vocabulary, or ids from 0 to {tokenizer._id_limit - 1}, "
                f"but got {token!r}"
            )
        ids.append(int(id_))
    return ids
