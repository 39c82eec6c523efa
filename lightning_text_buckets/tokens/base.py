"""What every tokenizer offers, whichever library does the work."""

import json
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.store.ragged import Ragged
from lightning_text_buckets.tokens.offsets import Offsets, folded

STATE_FORMAT = "lightning-text-buckets tokenizer"
STATE_VERSION = 1

Side = Literal["left", "right"]
Function = Callable[[str], Any]
Ranges = Sequence[tuple[int, int]]


class BadRow(ValueError):
    """A row cannot be encoded. `row` is its position in the arrays that were passed."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message, row)
        self.row = row

    def __str__(self) -> str:
        return self.args[0]


class RowItem(NamedTuple):
    """One item of a row: the special token `id`, or else the content of column number `text`."""

    id: int | None = None
    text: int | None = None
    type_id: int = 0


class Tokenizer(ABC):
    """A tokenizer that is ready to use: what `data.tokenizers[field]` returns.

    Attributes:
        pad_id: The id that batches are padded with; that of EOS where there is no pad token.
        bos_id, eos_id, unk_id: The ids of those special tokens, or None.
        padding_side: The side on which a pretrained tokenizer asks to be padded.
        decoder_start_id: The first input of a decoder, or None where that belongs to a pretrained model.
        max_length: The most tokens that a pretrained tokenizer's model takes, or None where it does not say.
    """

    pad_id: int
    bos_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    padding_side: Side = "right"
    decoder_start_id: int | None = None
    max_length: int | None = None

    # The names with an underscore are for `FieldEncoder` and `restore_tokenizer`.
    _kind: ClassVar[str]
    _has_type_ids = False
    _truncation_side: Side = "right"
    _content_has_specials = False
    _lacks_languages = False  # it marks each text with its language, as mBART's does, and was not told the two

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """One more than the largest id: the number of rows that an embedding needs."""

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that decides the ids, the same in every process."""
        return digest(self.state())

    @property
    def decoding_key(self) -> Any:
        """Plain values that, with `fingerprint`, decide what `decode` returns."""
        return None

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, special tokens included."""
        content = self._content(pa.array([text], pa.string()), target=False).values.tolist()
        return [id_ for item in self._row_items(1, target=False) for id_ in (content if item.id is None else [item.id])]

    def offsets(self, texts: pa.Array) -> Offsets:
        """The ids of each text, without special tokens, and the characters that each id stands for."""
        if holds_ids(texts):
            raise BadRow("token ids do not say where in a text they stand. Give the text itself", 0)
        ids, ranges = self._ranges(texts)
        return Offsets.of(texts.to_pylist(), ids, ranges)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of one sequence (a list, an array or a tensor), without special tokens and -100."""
        values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if not isinstance(values, list) or not all(isinstance(id_, numbers.Integral) for id_ in values):
            raise TypeError(f"decode takes one sequence of integer ids, but got {values!r:.80}")
        special, limit = self._special_ids, self._id_limit
        # A model's output layer is often wider than the vocabulary; those ids stand for no text.
        return self._text([int(id_) for id_ in values if 0 <= id_ < limit and id_ not in special])

    def spell(self, ids: Sequence[int]) -> str:
        """The text of one sequence with its special tokens, to show to a person."""
        roles = {self.pad_id: "<pad>", self.unk_id: "<unk>", self.bos_id: "<bos>", self.eos_id: "<eos>"}
        runs = groupby(ids, key=roles.__contains__)
        return " ".join(" ".join(map(roles.__getitem__, run)) if special else self.decode(run) for special, run in runs)

    def state(self) -> dict[str, Any]:
        """Plain JSON values from which the tokenizer can be restored; checkpoints hold them."""
        return {"format": STATE_FORMAT, "version": STATE_VERSION, "kind": self._kind, **self._state()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokenizer to a JSON file, whose path can then be given as `tokenizer=`."""
        Path(path).write_text(json.dumps(self.state(), ensure_ascii=False), encoding="utf-8")

    def __repr__(self) -> str:
        return f"<{self._kind} tokenizer {self.fingerprint[:8]}>"

    @property
    def _function(self) -> Function | None:
        """The user's code, which `fingerprint` knows only by a few sentences."""
        return None

    @property
    def _id_limit(self) -> int:
        """Every id is below this."""
        return self.vocab_size

    @property
    def _special_ids(self) -> set[int | None]:
        return {self.pad_id, self.bos_id, self.eos_id, self.unk_id}

    def _row_items(self, texts: int, target: bool) -> list[RowItem]:
        """Where the special tokens go in a row of one text, or of two."""
        end = [] if self.eos_id is None else [RowItem(id=self.eos_id)]
        return [item for text in range(texts) for item in (RowItem(text=text), *end)]

    @abstractmethod
    def _content(self, texts: pa.Array, target: bool) -> Ragged:
        """The ids of each text, whole, before `_row_items` adds its special tokens."""

    def _ranges(self, texts: pa.Array) -> tuple[Ragged, Iterable[Ranges]]:
        """`_content`, and for each text the range of characters of each id."""
        raise ValueError(
            "This task needs to know where in a text each token stands, which a tokenizer that gives only ids does "
            "not say. Use a Hugging Face or SentencePiece tokenizer, a vocabulary, or a function that gives strings."
        )

    @abstractmethod
    def _text(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _token_id(self, token: str) -> int | None: ...

    @abstractmethod
    def _state(self) -> dict[str, Any]: ...


class Trainable(ABC):
    """A recipe for a tokenizer that has yet to see the training text."""

    _function: Function | None = None

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of everything but the text that decides what `fit` returns."""

    @abstractmethod
    def fit(self, texts: Iterable[pa.Array]) -> Tokenizer:
        """Train in one pass over blocks of texts, or of sentences that are lists of words."""


def training_text(blocks: Iterable[pa.Array]) -> Iterable[pa.Array]:
    """The blocks, checked to be text."""
    for block in blocks:
        if holds_words(block):
            block = pc.binary_join(block, " ")
        if holds_ids(block):
            raise ValueError(
                "A vocabulary cannot be trained on a column of token ids. Pass the tokenizer that made them, "
                "or tokenizer=TokenIds(vocab_size=...)."
            )
        yield block.drop_null()


def holds_words(column: pa.Array) -> bool:
    return pa.types.is_list(column.type) and pa.types.is_string(column.type.value_type)


def holds_ids(column: pa.Array) -> bool:
    return pa.types.is_list(column.type) or pa.types.is_large_list(column.type)


def aligned(texts: pa.Array, tokens: Iterable[Iterable[str]]) -> Iterator[Ranges]:
    """The ranges of tokens that are pieces of their texts, in order, and in any case."""
    for row, (text, own) in enumerate(zip(map(folded, texts.to_pylist()), tokens, strict=True)):
        ranges, end = [], 0
        for token in own:
            if (start := text.find(piece := folded(token.strip()), end)) < 0:
                raise BadRow(
                    f"the token {token!r} is not spelled so in the text, so its place is not known. Use a tokenizer "
                    "that has a tokenizer.json, or whose tokens are pieces of the text",
                    row,
                )
            ranges.append((start, end := start + len(piece)))
        yield ranges


def probed_items(ids: Sequence[int], type_ids: Sequence[int], markers: Sequence[int]) -> list[RowItem]:
    """Read the items from a row that a library made of one-token texts, whose ids are `markers`."""
    return [
        RowItem(text=markers.index(id_), type_id=type_id) if id_ in markers else RowItem(id=id_, type_id=type_id)
        for id_, type_id in zip(ids, type_ids, strict=True)
    ]
