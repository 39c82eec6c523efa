"""Tokenizers that are Python code, and ids that were made elsewhere."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.arguments import store_checked, whole_number
from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.store.ragged import Ragged, distinct
from lightning_text_buckets.tokens.base import (
    BadRow,
    Function,
    Ranges,
    RowItem,
    Tokenizer,
    Trainable,
    aligned,
    probed_items,
    training_text,
)
from lightning_text_buckets.tokens.processes import map_rows
from lightning_text_buckets.tokens.splitters import Splitter
from lightning_text_buckets.tokens.vocabulary import Vocabulary

# Stored fingerprints depend on these sentences.
_PROBES = (
    "The 2 quick foxes.",
    "It's a family-friendly pub (£20-25), and they were  running to it!\nWhy?",
    "Zürich, Αθήνα и Москва; 我爱中文。",
)
_MOST_IDS_DECODED = 1 << 16


@dataclass(frozen=True)
class TokenIds:
    """Describes ids that are made elsewhere: those in a column of lists, or those that `encode` returns.

    They are taken as they are. No special token is added, and truncation keeps a first BOS and a last EOS.

    Args:
        vocab_size: One more than the largest id.
        pad_id, eos_id, bos_id: The special ids. A decoder starts from `bos_id`.
        encode: A function from a text to its ids, for columns of text.
        decode: A function from a list of ids to text. Without it, ids are decoded as numerals.
    """

    vocab_size: int
    _: KW_ONLY
    pad_id: int = 0
    eos_id: int | None = None
    bos_id: int | None = None
    encode: Callable[[str], Sequence[int]] | None = None
    decode: Callable[[list[int]], str] | None = None

    def __post_init__(self) -> None:
        store_checked(self, whole_number, "vocab_size", 1)
        if self.vocab_size > ExternalIds.LIMIT:
            raise ValueError(f"vocab_size must be at most {ExternalIds.LIMIT}, but got {self.vocab_size}")
        for name, id_ in {"pad_id": self.pad_id, "eos_id": self.eos_id, "bos_id": self.bos_id}.items():
            if id_ is not None or name == "pad_id":
                store_checked(self, whole_number, name, 0)
            if (id_ or 0) >= self.vocab_size:
                raise ValueError(f"{name} must be below vocab_size ({self.vocab_size}), but got {id_}")


class ExternalIds(Tokenizer):
    """The tokenizer for `TokenIds`, or for a bare function from text to ids, whose `vocab_size` is None."""

    LIMIT = 2**31
    _kind = "ids"
    _content_has_specials = True

    def __init__(
        self,
        vocab_size: int | None = None,
        pad_id: int = 0,
        eos_id: int | None = None,
        bos_id: int | None = None,
        encode: Function | None = None,
        decode: Callable[[list[int]], str] | None = None,
    ) -> None:
        self._size, self._encode, self._decode = vocab_size, encode, decode
        self.pad_id, self.eos_id, self.bos_id, self.decoder_start_id = pad_id, eos_id, bos_id, bos_id
        self._code = _probe(encode) if encode else None

    @property
    def vocab_size(self) -> int:
        if self._size is None:
            raise ValueError(
                "The vocab_size of a function that returns ids is unknown. "
                "Declare it with tokenizer=TokenIds(vocab_size=..., encode=function)."
            )
        return self._size

    @cached_property
    def decoding_key(self) -> Any:
        ids = range(min(self._id_limit, _MOST_IDS_DECODED))
        rows = ([*ids[first : first + length]] for length in (1, 8) for first in ids[::length])
        return self._decode and digest([_outcome(self._decode, row) for row in rows])

    @property
    def _function(self) -> Function | None:
        return self._encode

    @property
    def _id_limit(self) -> int:
        return self._size or self.LIMIT

    def _row_items(self, texts: int, target: bool) -> list[RowItem]:
        return [RowItem(text=text) for text in range(texts)]

    def _content(self, texts: pa.Array, target: bool) -> Ragged:
        if self._encode is None:
            raise ValueError("TokenIds needs columns that hold lists of ids, or encode= for columns of text.")
        return Ragged.from_arrow(_run(self._encode, texts, pa.int64()))

    def _text(self, ids: list[int]) -> str:
        return self._decode(ids) if self._decode else " ".join(map(str, ids))

    def _token_id(self, token: str) -> int | None:
        return None

    def _state(self) -> dict[str, Any]:
        ids = {"vocab_size": self._size, "pad_id": self.pad_id, "eos_id": self.eos_id, "bos_id": self.bos_id}
        return {"ids": ids, "code": self._code}


@dataclass(frozen=True)
class FunctionSplitter(Splitter):
    """A function from a text to its string tokens."""

    function: Function
    code: str

    def split(self, texts: pa.Array) -> tuple[list[str], Ragged]:
        tokens, rows = distinct(_run(self.function, texts, pa.string()))
        return tokens.to_pylist(), rows

    def state(self) -> dict[str, Any]:
        return {"split": "function", "code": self.code}


class FunctionVocab(Trainable):
    """The vocabulary of a function's string tokens."""

    def __init__(self, splitter: FunctionSplitter) -> None:
        self.splitter, self._function = splitter, splitter.function

    @property
    def fingerprint(self) -> str:
        return self.splitter.code

    def fit(self, texts: Iterable[pa.Array]) -> Tokenizer:
        blocks = iter(training_text(texts))
        first = next(filter(len, blocks), pa.array([], pa.string()))
        # A function that gave nothing for the probe shows here what it returns.
        if _returns_ids(self.splitter.function, first[:100].to_pylist()):
            return self.as_ids()
        return Vocabulary.count(self.splitter, chain([first], blocks))

    def as_ids(self) -> ExternalIds:
        return ExternalIds(encode=self.splitter.function)


def from_function(function: Function) -> Tokenizer | Trainable:
    if _returns_ids(function, list(_PROBES)):
        return ExternalIds(encode=function)
    return FunctionVocab(FunctionSplitter(function, _probe(function)))


def digest_tokens(function: Function, texts: Iterable[str]) -> str:
    """A digest of the tokens that a function gives. Its code cannot tell that: it may read a file, or call anything."""
    tokenize = partial(_as_list, function)
    return digest([_outcome(tokenize, text) for text in texts])


def _outcome(function: Callable[[Any], Any], argument: Any) -> str | None:
    with suppress(Exception):  # it may well refuse a probe; on real rows it fails again, with their place
        result = function(argument)
        return "\0".join(map(str, result)) if isinstance(result, list) else str(result)
    return None


def _probe(function: Function) -> str:
    if (code := digest_tokens(function, _PROBES)) != digest_tokens(function, _PROBES):
        raise ValueError(
            "The tokenizer gives other tokens each time that it is called on a text, but a corpus is tokenized once, "
            "for all epochs and ranks. Turn its sampling off, and add noise to the batches with transform=."
        )
    return code


def _returns_ids(function: Function, texts: list[str]) -> bool:
    for text in texts:
        with suppress(Exception):
            return isinstance(_as_list(function, text)[0], numbers.Integral)
    return False


def _as_list(function: Function, text: str) -> list[Any]:
    tokens = function(text)
    if type(tokens) is list:
        return tokens
    if isinstance(tokens, str) or hasattr(tokens, "keys") or not isinstance(tokens, Iterable):
        raise TypeError(f"it must return a sequence of ids or of strings, but gave {tokens!r:.80}")
    return tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)


def _run(function: Function, texts: pa.Array, item: pa.DataType) -> pa.ListArray:
    shares = map_rows(partial(_tokenize_rows, function, texts.to_pylist(), item), len(texts))
    for share in shares:
        if isinstance(share, BadRow):
            raise share
    return pa.concat_arrays(shares)


def _tokenize_rows(function: Function, texts: list[str], item: pa.DataType, rows: range) -> pa.Array | BadRow:
    """An error is returned, since one that is raised in a worker would lose its row."""
    results = []
    for row in rows:
        try:
            results.append(_as_list(function, texts[row]))
        except Exception as error:
            bad = BadRow(f"the tokenizer raised {type(error).__name__}: {error}", row)
            bad.__cause__ = error
            return bad
    wanted, noun = (str, "strings") if item == pa.string() else (int | np.integer, "integer ids")
    if not all(issubclass(kind, wanted) for kind in set(map(type, chain.from_iterable(results)))):
        at = next(at for at, tokens in enumerate(results) if not all(isinstance(token, wanted) for token in tokens))
        return BadRow(f"the tokenizer must return only {noun}, but gave {results[at]!r:.80}", rows[at])
    return pa.array(results, pa.list_(item))


class PythonHuggingFace(Tokenizer):
    """A `transformers` tokenizer that has no `tokenizer.json`, such as Marian's or ByT5's."""

    _kind = "transformers"

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.bos_id, self.eos_id, self.unk_id = (
            tokenizer.bos_token_id,
            tokenizer.eos_token_id,
            tokenizer.unk_token_id,
        )
        self.pad_id = next(id_ for id_ in (tokenizer.pad_token_id, self.eos_id, self.unk_id, 0) if id_ is not None)
        self.padding_side, self._truncation_side = tokenizer.padding_side, tokenizer.truncation_side
        self._has_type_ids = "token_type_ids" in tokenizer.model_input_names
        self._size = max(tokenizer.get_vocab().values()) + 1

    @property
    def vocab_size(self) -> int:
        return self._size

    def spell(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _row_items(self, texts: int, target: bool) -> list[RowItem]:
        markers = [-1, -2][:texts]
        contents = [[marker] for marker in markers]
        self._switch_to(target)
        ids = self._tokenizer.build_inputs_with_special_tokens(*contents)
        types = (
            self._tokenizer.create_token_type_ids_from_sequences(*contents) if self._has_type_ids else [0] * len(ids)
        )
        return probed_items(ids, types, markers)

    def _content(self, texts: pa.Array, target: bool) -> Ragged:
        self._switch_to(target)
        return Ragged.from_arrow(_run(self._ids, texts, pa.int64()))

    def _ranges(self, texts: pa.Array) -> tuple[Ragged, Iterable[Ranges]]:
        ids, strings = self._content(texts, target=False), texts.to_pylist()
        if self._tokenizer.tokenize("é€") == [chr(byte) for byte in "é€".encode()]:  # as ByT5's does
            ranges = [[(at, at + 1) for at, each in enumerate(text) for _ in each.encode()] for text in strings]
            if list(map(len, ranges)) == ids.lengths.tolist():
                return ids, ranges
        return ids, aligned(texts, (map(self._spelling, self._tokenizer.tokenize(text)) for text in strings))

    def _spelling(self, token: str) -> str:
        """Without the marks of WordPiece, SentencePiece and BPE. An unknown token gets no characters."""
        if token == self._tokenizer.unk_token:
            return ""
        return token.removeprefix("##").removesuffix("</w>").removesuffix("@@").replace("▁", " ")

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.convert_tokens_to_ids(self._tokenizer.tokenize(text))

    def _switch_to(self, target: bool) -> None:
        if hasattr(self._tokenizer, "_switch_to_target_mode"):
            getattr(self._tokenizer, "_switch_to_target_mode" if target else "_switch_to_input_mode")()

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _token_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def _state(self) -> dict[str, Any]:
        return {"code": self._code}

    @cached_property
    def _code(self) -> str:
        rows = [
            (self._content(pa.array(_PROBES), target).values.tolist(), self._row_items(1, target))
            for target in (False, True)
        ]
        sides = self.padding_side, self._truncation_side
        return digest([type(self._tokenizer).__name__, sorted(self._vocabulary.items()), rows, sides, self.pad_id])
