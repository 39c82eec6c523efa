"""The words of a row, each of which gets one tag, and the tokens that spell them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.context import Context
from lightning_text_buckets.core.labels.parsing import saved_items
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.loading.batch import NO_WORD
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged, distinct, row_lengths
from lightning_text_buckets.tokens import BadRow, FieldEncoder
from lightning_text_buckets.tokens.base import holds_ids
from lightning_text_buckets.tokens.splitters import UNSPACED

_LETTERS = rf"(?:[^\PL{UNSPACED}]|[^\PN{UNSPACED}]|\pM)+"
_SIGN = r"[^\s\pZ\p{Cc}\p{Cf}][\pM\x{1F3FB}-\x{1F3FF}]*"  # with its marks, or an emoji's skin tone
_WORD_OR_GAP = rf"(?s)({_LETTERS}(?:\p{{Cf}}+{_LETTERS})*|{_SIGN}(?:\x{{200D}}{_SIGN})*)|."


class Words(NamedTuple):
    """The words of some rows, end to end.

    Attributes:
        column: The whole rows' tokens, with the value ``word_ids``.
        firsts: For each word, the place of its first token in ``column``.
        counts: For each row, how many words it has.
    """

    column: TokenColumn
    firsts: Array
    counts: Array

    @classmethod
    def of(cls, column: TokenColumn, in_words: Array, sizes: Array, counts: Array) -> "Words":
        """From the places of the tokens that belong to words, and how many of them each word has."""
        word_ids = np.full(len(column.ids), NO_WORD, np.int32)
        word_ids[in_words] = np.repeat(spans(np.zeros_like(counts), counts), sizes)
        return cls(column.with_values(word_ids=word_ids), in_words[sizes.cumsum() - sizes], counts)

    def at_first_tokens(self, values: Array, others: int) -> Array:
        """From a value for each word to one for each token."""
        per_token = np.full(len(self.column.ids), others, np.int32)
        per_token[self.firsts] = values
        return per_token


class PlacedWords(NamedTuple):
    """The words of raw texts, and the characters of its own text that each one covers."""

    words: Words
    starts: Array
    ends: Array


def words_in(block: Block) -> pa.Array:
    """A list of words for each row. A text is split at white space, unless it is a list that was saved as text."""
    (column, *others) = block.fields["words"]
    if others or (holds_ids(column) and not pa.types.is_string(column.type.value_type) and len(column.flatten())):
        raise CorpusError(f"{block.locate(0)}: words must be one column of words, and not token ids")
    if holds_ids(column):
        return column.cast(pa.list_(pa.string()))
    sentences = []
    for row, text in enumerate(column.to_pylist()):
        is_saved_list = text.startswith(("['", '["')) and text.endswith(("']", '"]'))
        try:
            sentences.append(saved_items(text) if is_saved_list else re.findall("[^ \t\r\n]+", text))
        except (ValueError, SyntaxError):
            raise CorpusError(
                f"{block.locate(row)}: the words {text!r:.80} look like a list saved as text, but are no flat list of "
                "words. Save the file as JSON Lines"
            ) from None
    return pa.array(sentences, pa.list_(pa.string()))


def split_into_words(texts: pa.Array) -> pa.Array:
    """A word is a run of letters and digits, a sign, or a character of a script that is written without spaces."""
    spaced = pc.replace_substring_regex(texts, _WORD_OR_GAP, r"\1 ")
    return pa.array([text.split() for text in spaced.to_pylist()], pa.list_(pa.string()))


def tokenize_words(sentences: pa.Array, block: Block, context: Context) -> Words:
    """Each word is tokenized by itself. With ``overlong="truncate"``, one that is longer than a window is cut."""
    encoder, limits, counts = context.encoders["text"], context.limits, row_lengths(sentences)
    words = whole = _ids_of_words(sentences, encoder, block)
    if limits.overlong == "truncate" and (limit := limits.max_length["text"]):
        words = whole.first(np.minimum(whole.lengths, max(limit - sum(map(len, encoder.special_ids)), 1)))
    rows = words.merge(counts)
    column = encoder.wrap(rows)
    lost = whole.merge(counts).lengths - rows.lengths
    column = replace(column, full_lengths=column.full_lengths + lost, empty=counts == 0)
    in_words = spans(column.starts + len(encoder.special_ids[0]), rows.lengths)
    return Words.of(column, in_words, words.lengths, counts)


def words_of_texts(texts: pa.Array, block: Block, context: Context) -> PlacedWords:
    """The words of `split_into_words`, tokenized as if the corpus had listed them."""
    sentences, starts = split_into_words(texts), []
    for text, words in zip(texts.to_pylist(), sentences.to_pylist(), strict=True):
        end = 0
        for word in words:
            starts.append(text.index(word, end))
            end = starts[-1] + len(word)
    places, sizes = np.array(starts, np.int64), pc.utf8_length(sentences.flatten()).to_numpy()
    return PlacedWords(tokenize_words(sentences, block, context), places, places + sizes)


def tokens_as_words(texts: Sequence[str], block: Block, context: Context) -> PlacedWords:
    """Each text is tokenized whole, and each token is a word, but white space is none and no character is divided.

    So the bytes of an emoji are one word, and so are a letter and its combining marks.
    """
    column, bases = context.tokenize_whole(block, offsets=True), places_when_joined(texts)
    (places,) = np.nonzero(column.values["char_ends"] > column.values["char_starts"])
    rows = np.repeat(np.arange(len(texts)), column.lengths)[places]
    starts, ends = (column.values[key][places] + bases[rows] for key in ("char_starts", "char_ends"))
    unmarked = np.flatnonzero(~_combining_marks("\n".join([*texts, ""])))
    ends = np.maximum.accumulate(unmarked[np.searchsorted(unmarked, ends)])
    (firsts,) = np.nonzero(starts >= np.append(0, ends)[:-1])
    sizes, rows = np.diff(firsts, append=len(places)), rows[firsts]
    words = Words.of(column, places, sizes, np.bincount(rows, minlength=len(texts)))
    return PlacedWords(words, starts[firsts] - bases[rows], ends[firsts + sizes - 1] - bases[rows])


def places_when_joined(texts: Sequence[str]) -> Array:
    """Where each text begins, with one character between each two."""
    return np.cumsum([0, *(len(text) + 1 for text in texts)])[:-1]


def _combining_marks(text: str) -> Array:
    marks = [ord(character) for character in set(text) if unicodedata.category(character).startswith("M")]
    return np.isin(np.frombuffer(text.encode("utf-32-le"), np.uint32), marks)


def _ids_of_words(sentences: pa.Array, encoder: FieldEncoder, block: Block) -> Ragged:
    """The ids of each word. One that gives none gets the unknown token, so that it has a place for its tag."""
    tokenizer = encoder.tokenizer
    if tokenizer._content_has_specials and (tokenizer.bos_id, tokenizer.eos_id) != (None, None):
        raise ValueError("A tokenizer that is a function gets one word at a time here, so it may add no BOS or EOS")
    words, codes = distinct(sentences)
    # Some tokenizers, such as RoBERTa's, know a word that follows a space by another token.
    probe = encoder.content(pa.array(["a b", "a", "b"]))
    if probe.take(np.arange(1)).values.tolist() != probe.take(np.arange(1, 3)).values.tolist():
        words = pc.binary_join_element_wise(" ", words, "")
    try:
        ids = encoder.content(words)
    except BadRow as error:
        raise CorpusError(f"{block.locate(codes.row_of(int(np.argmax(codes.values == error.row))))}: {error}") from None
    lacking = (ids.lengths == 0).astype(np.int64)
    stand_in = np.full(lacking.sum(), tokenizer.pad_id if tokenizer.unk_id is None else tokenizer.unk_id)
    return Ragged.concatenate([ids, Ragged(stand_in, lacking)]).take(codes.values)
