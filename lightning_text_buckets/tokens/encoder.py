"""One field's rows as the model will see them: tokenized, truncated and given their special tokens."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged, row_lengths
from lightning_text_buckets.tokens.base import BadRow, RowItem, Side, Tokenizer, holds_ids
from lightning_text_buckets.tokens.joined import Joined, Text, whole

Tokens = str | int | Sequence[str | int]

LACKS_LANGUAGES = (
    "This tokenizer marks each text with its language, and does not know those of the source and the target. Pass "
    "tokenizer=AutoTokenizer.from_pretrained(name, src_lang=..., tgt_lang=...) or, with Hydra, tokenizer=huggingface "
    "tokenizer.src_lang=... tokenizer.tgt_lang=... Both need the hf extra."
)


class FieldEncoder:
    """Encodes blocks of one field, with no Python per row beyond what the tokenizer's library runs.

    Args:
        target: Whether the field is an output. Some pretrained tokenizers give those other special tokens.
        max_length: The most ids in a row, special tokens included.
        start, end: Tokens or ids that replace the tokenizer's own before and after the content.
        truncation_side: The side on which a long row is cut. By default the tokenizer's, which is usually the right.
        reverse: Whether to flip the content, after truncation, for a right-to-left target.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        max_length: int | None,
        target: bool = False,
        start: Tokens | None = None,
        end: Tokens | None = None,
        truncation_side: Side | None = None,
        reverse: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self._target = target
        self._max_length = None if max_length is None else whole_number("max_length", max_length)
        self._start = _special_ids("start", start, tokenizer)
        self._end = _special_ids("end", end, tokenizer)
        self._truncation_side = truncation_side or tokenizer._truncation_side
        self._reverse = reverse

    @property
    def key(self) -> dict[str, Any]:
        """Plain values that, with the text, determine the output."""
        return {
            "tokenizer": self.tokenizer.fingerprint,
            "target": self._target,
            "max_length": self._max_length,
            "start": self._start,
            "end": self._end,
            "truncation_side": self._truncation_side,
            "reverse": self._reverse,
            "loses_its_end": self._loses_its_end,
        } | ({"lacks_languages": True} if self.lacks_languages else {})

    @property
    def lacks_languages(self) -> bool:
        """Whether a target would be marked with the source's language. `start` or `end` may name its own."""
        return self._target and self.tokenizer._lacks_languages and self._start is None and self._end is None

    @property
    def outer_ids(self) -> tuple[int | None, int | None]:
        """The first id of every row and the last, or None where the text decides it."""
        row_items = self._row_items(1, self.tokenizer._content_has_specials)
        return row_items[0].id, row_items[-1].id

    @property
    def start_ids(self) -> tuple[int, ...]:
        """What opens a row of a decoder-only model: the tokenizer's own start, or the BOS of a vocabulary of ours."""
        if self.tokenizer._content_has_specials:
            return ()
        if self.tokenizer.decoder_start_id is not None:
            return (self.tokenizer.decoder_start_id,)
        return self.special_ids[0]

    @property
    def special_ids(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that are put before a single text, and after it."""
        ids: list[Any] = [item.id for item in self._row_items(1, self.tokenizer._content_has_specials)]
        return tuple(ids[: ids.index(None)]), tuple(ids[ids.index(None) + 1 :])

    @property
    def has_own_vocabulary(self) -> bool:
        """Whether the tokenizer was trained by this library, so that no pretrained model expects anything of it."""
        return self.tokenizer.decoder_start_id is not None and not self.tokenizer._content_has_specials

    @property
    def id_limit(self) -> int:
        """Every id is below this."""
        return self.tokenizer._id_limit

    @property
    def has_type_ids(self) -> bool:
        """Whether the model takes `token_type_ids` for this field."""
        return self.tokenizer._has_type_ids and not self._target

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds every id."""
        limit = self.tokenizer._id_limit
        return np.dtype(np.uint8 if limit <= 2**8 else np.uint16 if limit <= 2**16 else np.int32)

    def encode(self, given: Sequence[Text]) -> TokenColumn:
        """Encode one column, or two as pairs. A column holds text, or lists of ids made elsewhere."""
        columns, has_specials = self._checked(given)
        return self._lay_out(list(map(self.content, columns)), has_specials, given)

    def encode_whole(self, given: Sequence[Text], *, offsets: bool = False) -> TokenColumn:
        """`encode` with no limit, for rows that are to become windows.

        The value `parts` has the number of each token's text or column from 1, and 0 for special tokens and a
        template's fixed text. `offsets` adds `char_starts` and `char_ends`, which are -1 for special tokens.
        """
        columns, has_specials = self._checked(given)
        texts, values, parts_before = [], [], 0
        for text, column in zip(given, columns, strict=True):
            found = self.tokenizer.offsets(column) if offsets else None
            ids = self.content(column) if found is None else found.ids
            parts = text.part_numbers(ids, self.content) if isinstance(text, Joined) else np.ones(len(ids.values), int)
            parts = np.where(parts > 0, parts + parts_before, 0).astype(np.int16)
            parts_before += len(text.columns) if isinstance(text, Joined) else 1
            if has_specials:
                head, tail = self._own_specials(ids)
                parts[ids.starts[head > 0]] = parts[(ids.starts + ids.lengths - 1)[tail > 0]] = 0
            texts.append(ids)
            values.append({"parts": parts} | ({"char_starts": found.starts, "char_ends": found.ends} if found else {}))
        return self._unlimited()._lay_out(texts, has_specials, given, values)

    def wrap(self, ids: Ragged) -> TokenColumn:
        """`encode_whole` for one text's `content`."""
        parts = np.ones(len(ids.values), np.int16)
        return self._unlimited()._lay_out([ids], self.tokenizer._content_has_specials, [None], [{"parts": parts}])

    def _unlimited(self) -> "FieldEncoder":
        unlimited = copy.copy(self)
        unlimited._max_length = None
        return unlimited

    def _checked(self, given: Sequence[Text]) -> tuple[list[pa.Array], bool]:
        """The columns, and whether their ids come with their special tokens."""
        columns = list(map(whole, given))
        if len(columns) not in (1, 2) or len({(len(column), holds_ids(column)) for column in columns}) > 1:
            found = ", ".join(f"{len(column)} rows of {column.type}" for column in columns)
            raise ValueError(f"A field is one column, or two of the same length and kind, but got: {found}")
        has_specials = holds_ids(columns[0]) or self.tokenizer._content_has_specials
        if self.lacks_languages and not has_specials:
            raise ValueError(LACKS_LANGUAGES)
        return columns, has_specials

    def _lay_out(
        self,
        texts: list[Ragged],
        has_specials: bool,
        given: Sequence[Text | None],
        text_values: Sequence[Mapping[str, Array]] = ({}, {}),
    ) -> TokenColumn:
        """Rows of the texts' ids and the special tokens. `text_values` has further values for each text's ids."""
        row_items = self._row_items(len(texts), has_specials)
        specials = len(row_items) - len(texts)
        full_lengths = np.sum([text.lengths for text in texts], axis=0) + specials
        lengths = full_lengths if self._max_length is None else np.minimum(full_lengths, self._max_length)
        kept = self._kept_lengths([text.lengths for text in texts], specials)
        is_open = (lengths < full_lengths) & (self._loses_its_end and len(texts) == 1)
        opening = next(at for at, item in enumerate(row_items) if item.id is None)
        kept[0] = np.where(is_open, np.minimum(texts[0].lengths, lengths - opening), kept[0])

        ids = np.empty(lengths.sum(), self.dtype)
        values = {name: np.full(len(ids), -(name != "parts"), each.dtype) for name, each in text_values[0].items()}
        if self.has_type_ids and any(item.type_id for item in row_items):
            values["type_ids"] = np.empty(len(ids), np.uint8)
        starts = ends = np.cumsum(lengths) - lengths
        empty = np.ones(len(lengths), np.bool_)
        for item in row_items:
            if item.text is None:
                has_room = ends < starts + lengths
                places, ends = ends[has_room], ends + has_room
                ids[places] = item.id
            else:
                text, length = texts[item.text], kept[item.text]
                head, tail = self._own_specials(text) if has_specials else (np.zeros_like(length),) * 2
                places, ends = spans(ends, length), ends + length
                joined = given[item.text]
                empty &= joined.blank if isinstance(joined, Joined) else text.lengths == head + tail
                tail = tail * ~is_open
                if isinstance(joined, Joined):
                    text = joined.shorten(text, length, self.content, self._truncation_side, (head, tail))
                ids[places] = self._cut(text, length, head, tail)
                for name, each in text_values[item.text].items():
                    values[name][places] = self._cut(Ragged(each, text.lengths), length, head, tail)
            if "type_ids" in values:
                values["type_ids"][places] = item.type_id
        return TokenColumn(ids, starts, lengths.astype(np.int32), full_lengths.astype(np.int32), empty, values)

    @property
    def _loses_its_end(self) -> bool:
        """Whether a cut takes the end of a target. An end token there would teach a model to break off."""
        return self._target and (self._truncation_side == "right") != self._reverse

    def shorten(self, text: Text | None, ids: Ragged, kept: Array, side: Side) -> Ragged:
        """Cut the `content` of `text`, or its start, to the lengths `kept`. Fixed text and a first BOS are spared."""
        head = np.minimum(self._own_specials(ids)[0], kept)
        if isinstance(text, Joined):
            return text.shorten(ids, kept, self.content, side, (head, np.zeros_like(head)))
        return Ragged.concatenate([ids.first(head), ids.last(kept - head)]) if side == "left" else ids.first(kept)

    def truncate_like(self, ids: pa.Array, values: pa.Array) -> Array:
        """For ids made elsewhere and a value for each: the values of the ids that `encode` keeps."""
        text = Ragged.from_arrow(ids)
        (kept,) = self._kept_lengths([text.lengths], specials=0)
        return self._cut(Ragged.from_arrow(values), kept, *self._own_specials(text))

    def _row_items(self, texts: int, has_specials: bool) -> list[RowItem]:
        row_items = self.tokenizer._row_items(texts, self._target)
        if has_specials:
            row_items = [item for item in row_items if item.id is None]
        content = [at for at, item in enumerate(row_items) if item.id is None]
        first, last = content[0], content[-1]
        before, inside, after = row_items[:first], row_items[first : last + 1], row_items[last + 1 :]
        if self._start is not None:
            before = [RowItem(id=id_, type_id=inside[0].type_id) for id_ in self._start]
        if self._end is not None:
            after = [RowItem(id=id_, type_id=inside[-1].type_id) for id_ in self._end]
        return before + inside + after

    def content(self, column: pa.Array) -> Ragged:
        """The ids of each text, whole, with no special token added. Ids made elsewhere are checked."""
        if column.null_count:
            raise BadRow("the value is missing", pc.index(column.is_null(), True).as_py())
        text = _id_column(column) if holds_ids(column) else self.tokenizer._content(column, self._target)
        if holds_ids(column) or self.tokenizer._content_has_specials:
            limit = self.tokenizer._id_limit
            outside = np.flatnonzero((text.values < 0) | (text.values >= limit))
            if len(outside):
                raise BadRow(
                    f"token ids must be from 0 to {limit - 1} (the tokenizer's vocab_size less one), "
                    f"but got {text.values[outside[0]]}",
                    text.row_of(outside[0]),
                )
        return text

    def _kept_lengths(self, lengths: list[Array], specials: int) -> list[Array]:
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

    def _own_specials(self, text: Ragged) -> tuple[Array, Array]:
        """For ids made elsewhere: 1 where a row opens with a start token; 1 where it has an end token."""
        row_items = self.tokenizer._row_items(1, self._target)
        opening = [id_ for id_ in (self.tokenizer.bos_id, row_items[0].id) if id_ is not None]
        closing = [id_ for id_ in (self.tokenizer.eos_id, row_items[-1].id) if id_ is not None]
        values = np.append(text.values, -1)  # so that empty rows have something to point at
        tail = np.isin(values[text.starts + text.lengths - 1], closing) & (text.lengths > 0)
        head = np.isin(values[text.starts], opening) & (text.lengths > tail)
        return head.astype(np.int64), tail.astype(np.int64)

    def _cut(self, text: Ragged, kept: Array, head: Array, tail: Array) -> Array:
        """The ids that remain of each row. Its `head` and `tail` tokens stay where they are."""
        if not self._reverse and np.array_equal(kept, text.lengths):
            return text.values
        head = np.minimum(head, kept - tail)
        body = kept - head - tail
        starts = text.starts
        first = starts + head + (text.lengths - kept if self._truncation_side == "left" else 0)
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
