"""Vocabularies that are counted from the training text."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby, pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.arguments import flag, store_checked, whole_number
from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.tokens.base import (
    Function,
    Ranges,
    Tokenizer,
    Trainable,
    aligned,
    holds_words,
    training_text,
)
from lightning_text_buckets.tokens.splitters import Characters, Splitter, WordsAndGaps

SPECIALS = ("<pad>", "<unk>", "<s>", "</s>")
PAD, UNK, BOS, EOS = range(len(SPECIALS))


class Vocabulary(Tokenizer):
    """A list of string tokens after the four special ones, and the rule that cuts text into them."""

    _kind = "vocabulary"
    pad_id, unk_id, bos_id, eos_id, decoder_start_id = PAD, UNK, BOS, EOS, BOS

    def __init__(self, splitter: Splitter, tokens: Sequence[str]) -> None:
        self._splitter = splitter
        self._tokens = list(tokens)

    @classmethod
    def count(
        cls, splitter: Splitter, texts: Iterable[pa.Array], min_count: int = 1, max_size: int | None = None
    ) -> "Vocabulary":
        """The commonest tokens first, with ties in alphabetical order whatever the order of the rows."""
        counts: dict[str, int] = {}
        for block in training_text(texts):
            tokens, rows = splitter.split(block)
            before = np.fromiter(map(counts.get, tokens, repeat(0)), np.int64, len(tokens))
            counts.update(zip(tokens, (before + np.bincount(rows.values, minlength=len(tokens))).tolist(), strict=True))
        kept = sorted(token for token, count in counts.items() if count >= min_count)
        kept.sort(key=counts.__getitem__, reverse=True)
        return cls(splitter, kept if max_size is None else kept[: max_size - len(SPECIALS)])

    @property
    def vocab_size(self) -> int:
        return len(SPECIALS) + len(self._tokens)

    @property
    def _function(self) -> Function | None:
        return getattr(self._splitter, "function", None)

    @cached_property
    def _ids(self) -> dict[str, int]:
        # The special tokens are left out, so that "</s>" in a text stays text.
        return {token: id_ for id_, token in enumerate(self._tokens, len(SPECIALS))}

    @cached_property
    def _spaced(self) -> list[bool]:
        return self._splitter.spaced(self._tokens)

    def _content(self, texts: pa.Array, target: bool) -> Ragged:
        _, ids, rows = self._split(texts)
        return Ragged(ids[rows.values], rows.lengths)

    def _ranges(self, texts: pa.Array) -> tuple[Ragged, Iterable[Ranges]]:
        tokens, ids, rows = self._split(texts)
        spelled = np.array(list(map(self._splitter.spelling, tokens)), object)
        by_text = (spelled[each] for each in np.split(rows.values, rows.lengths.cumsum())[:-1])
        return Ragged(ids[rows.values], rows.lengths), aligned(texts, by_text)

    def _split(self, texts: pa.Array) -> tuple[list[str], Array, Ragged]:
        """The distinct tokens, their ids, and each text's tokens as positions among them."""
        tokens, rows = self._splitter.split(texts)
        ids = np.fromiter(map(self._ids.get, tokens, repeat(UNK)), np.int32, len(tokens))
        # White space that the training text lacked is a plain space, so that a stray one changes no prediction.
        unseen = [at for at in np.flatnonzero(ids == UNK) if self._splitter.gap(tokens[at]).isspace()]
        return tokens, ids, rows.keep(~np.isin(rows.values, unseen)) if unseen else rows

    def _text(self, ids: list[int]) -> str:
        positions = (id_ - len(SPECIALS) for id_ in ids)
        runs = groupby(positions, key=lambda at: self._splitter.gap(self._tokens[at]))
        return "".join(gap * len(list(run)) if gap else self._joined(list(run)) for gap, run in runs)

    def _joined(self, positions: list[int]) -> str:
        neighbours = pairwise([False, *(self._spaced[at] for at in positions)])
        pieces = (" " * all(both) + self._tokens[at] for both, at in zip(neighbours, positions, strict=True))
        return self._splitter.tidy("".join(pieces))

    def _token_id(self, token: str) -> int | None:
        return SPECIALS.index(token) if token in SPECIALS else self._ids.get(token)

    def _state(self) -> dict[str, Any]:
        return {**self._splitter.state(), "tokens": list(self._tokens)}


@dataclass(frozen=True)
class WordVocab(Trainable):
    """A vocabulary of the words, signs and white space in the training text. Decoding gives that text back.

    Args:
        min_count: A token that is rarer than this becomes `<unk>`.
        max_size: The most ids, the four special ones included. The commonest tokens are kept.
        lowercase: Whether to fold the text to lower case.
    """

    min_count: int = 1
    max_size: int | None = None
    lowercase: bool = False

    def __post_init__(self) -> None:
        store_checked(self, whole_number, "min_count", 1)
        if self.max_size is not None:
            store_checked(self, whole_number, "max_size", len(SPECIALS) + 1)
        store_checked(self, flag, "lowercase")

    @property
    def fingerprint(self) -> str:
        return digest(["words and gaps", asdict(self)])

    def fit(self, texts: Iterable[pa.Array]) -> Tokenizer:
        # A tagger encodes each word alone, and a sign's token depends on its neighbours.
        texts = (block.flatten() if holds_words(block) else block for block in texts)
        return Vocabulary.count(WordsAndGaps(self.lowercase), texts, self.min_count, self.max_size)


@dataclass(frozen=True)
class CharVocab(Trainable):
    """A vocabulary of the characters (Unicode code points) in the training text."""

    @property
    def fingerprint(self) -> str:
        return digest(["characters"])

    def fit(self, texts: Iterable[pa.Array]) -> Tokenizer:
        return Vocabulary.count(Characters(), texts)
