"""Ways to cut text into the string tokens that a vocabulary counts, and to join them again."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.store.ragged import Array, Ragged, distinct, utf8_of

# These patterns are part of the stored format: a saved vocabulary fits only the rule that made it.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_JOINERS = r"\x{200C}\x{200D}"
_WORD = rf"(?:[^\PL{UNSPACED}]|[^\PN{UNSPACED}]|[\pM{_JOINERS}])+"
_CHARACTER = rf"[{UNSPACED}]\pM*"
_SIGN = rf"[^ \pL\pN\pM{_JOINERS}{UNSPACED}]\pM*"
_TOKEN = rf"{_CHARACTER}|{_WORD}| ?{_SIGN} ?| "  # no groups: capturing is four times slower
_ASCII_TOKEN = r"[[:alnum:]]+| ?[^ [:alnum:]] ?| "  # the same rule, without 10 ms to compile it
_SPACES = r"[\s\pZ\v\x1c-\x1f\x{85}]+"
_KEPT_SPACE = "▁"
_WIDE_GAPS = [character.encode() for character in map(chr, range(0x80, 0x3001)) if character.isspace()]
_WIDE_GAPS.append(_KEPT_SPACE.encode())


class Splitter(ABC):
    @abstractmethod
    def split(self, texts: pa.Array) -> tuple[list[str], Ragged]:
        """A list of distinct strings, and each text's tokens as positions in that list."""

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    def spaced(self, tokens: Sequence[str]) -> list[bool]:
        """Which tokens are words. Decoding puts a space between two words, and none elsewhere."""
        return [True] * len(tokens)

    def tidy(self, text: str) -> str:
        """Finish the text that was joined from tokens."""
        return text

    def gap(self, token: str) -> str:
        """The white space that a token stands for, if it is the exact gap between two stretches of text."""
        return ""

    def spelling(self, token: str) -> str:
        """The token as it stands in a text, but for case and the white space around it."""
        return token


@dataclass(frozen=True)
class Words(Splitter):
    """Words and signs, cut so that joining them gives the text back, with one space for each run of white space.

    A space between two words is implied. Any other sign is a token together with the spaces around it
    (", " or "-" or " - "), so a word has one id wherever it stands. In scripts that are written without
    spaces each character is a token, and so is a space beside one.
    """

    lowercase: bool

    def split(self, texts: pa.Array) -> tuple[list[str], Ragged]:
        is_ascii = pc.all(pc.string_is_ascii(texts)).as_py()
        if not is_ascii and pc.any(pc.match_substring_regex(texts, f"[{UNSPACED}]")).as_py():
            texts = pc.utf8_trim_whitespace(texts)
            texts = pc.replace_substring_regex(texts, f"({_CHARACTER}){_SPACES}", rf"\1{_KEPT_SPACE}")
            texts = pc.replace_substring_regex(texts, f"{_SPACES}({_CHARACTER})", rf"{_KEPT_SPACE}\1")
        # The pattern is the slow part, so it sees each distinct run between spaces only once.
        runs, rows = distinct(pc.utf8_split_whitespace(texts))
        if self.lowercase:
            runs = pc.utf8_lower(runs)
        padded = pc.binary_join_element_wise(" ", runs, " ", "")
        marked = pc.replace_substring_regex(padded, _ASCII_TOKEN if is_ascii else _TOKEN, "\\0\n")
        pieces, cut = distinct(pc.split_pattern(marked, "\n"))
        # Padding that no sign took is left as blank pieces.
        is_token = pc.not_equal(pc.ascii_trim(pieces, " "), "").to_numpy(zero_copy_only=False)
        return pieces.to_pylist(), cut.keep(is_token[cut.values]).take(rows.values).merge(rows.lengths)

    def spaced(self, tokens: Sequence[str]) -> list[bool]:
        array = pa.array(tokens, pa.string())
        # A Thai vowel sign with no letter before it fits both patterns, and was cut as a character.
        is_word, is_character = (pc.match_substring_regex(array, f"^{each}$") for each in (_WORD, _CHARACTER))
        return pc.and_not(is_word, is_character).to_pylist()

    def spelling(self, token: str) -> str:
        return "" if self.gap(token) else token.replace(_KEPT_SPACE, "")

    def tidy(self, text: str) -> str:
        return re.sub(f"[ {_KEPT_SPACE}]+", " ", text).strip(" ")

    def state(self) -> dict[str, Any]:
        return {"split": "words", "lowercase": self.lowercase}


@dataclass(frozen=True)
class WordsAndGaps(Words):
    """`Words`, and a token for each gap: a run of white space other than one space inside the text.

    A `▁` in the text belongs to a gap too, and is doubled there, since the token `▁` is a space. A blank text has
    no tokens.
    """

    def split(self, texts: pa.Array) -> tuple[list[str], Ragged]:
        data, bounds = utf8_of(texts)
        in_gap = _gap_bytes(data, bounds)
        if not in_gap.any():
            return super().split(texts)
        is_cut = np.diff(in_gap, prepend=False, append=False)
        is_cut[bounds] = True
        cuts = np.flatnonzero(is_cut).astype(np.int64, copy=False)
        pieces = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data))
        pieces, counts = pieces.cast(pa.string()), np.diff(np.searchsorted(cuts, bounds))
        is_text = ~in_gap[cuts[:-1]]
        is_gap = ~is_text & ~np.repeat(pc.utf8_is_space(texts).to_numpy(zero_copy_only=False), counts)

        tokens, words = super().split(pieces.filter(is_text))
        gaps = pc.replace_substring(pieces.filter(is_gap), _KEPT_SPACE, 2 * _KEPT_SPACE).dictionary_encode()
        lengths = np.zeros(len(pieces), np.int64)
        lengths[is_text] = words.lengths
        values = np.insert(words.values, lengths.cumsum()[is_gap], gaps.indices.to_numpy() + len(tokens))
        return tokens + gaps.dictionary.to_pylist(), Ragged(values, lengths + is_gap).merge(counts)

    def gap(self, token: str) -> str:
        is_gap = token.replace(2 * _KEPT_SPACE, " ").isspace()
        return token.replace(2 * _KEPT_SPACE, _KEPT_SPACE) if is_gap else ""

    def state(self) -> dict[str, Any]:
        return super().state() | {"split": "words and gaps"}


def _gap_bytes(data: Array, bounds: Array) -> Array:
    """Which bytes of some texts in UTF-8 lie in gaps."""
    white = ((data >= 0x09) & (data <= 0x0D)) | ((data >= 0x1C) & (data <= 0x20))
    leads = np.flatnonzero((data == 0xC2) | ((data >= 0xE1) & (data <= 0xE3)))
    for width in 2, 3:
        places = leads[:, None] + np.arange(width)
        characters = data.take(places, mode="clip").view(f"S{width}").ravel()
        white[places[np.isin(characters, [gap for gap in _WIDE_GAPS if len(gap) == width])]] = True
    edges = np.zeros(len(data) + 1, np.bool_)  # the places between bytes that make a space beside them a gap
    edges[1:-1] = white[1:] & white[:-1]
    edges[bounds] = True
    return white & ((data != 0x20) | edges[:-1] | edges[1:])


@dataclass(frozen=True)
class Characters(Splitter):
    """Unicode code points."""

    def split(self, texts: pa.Array) -> tuple[list[str], Ragged]:
        codes = np.frombuffer("".join(texts.to_pylist()).encode("utf-32-le"), np.uint32)
        encoded = pa.array(codes).dictionary_encode()
        tokens = [chr(code) for code in encoded.dictionary.to_pylist()]
        return tokens, Ragged(encoded.indices.to_numpy(), pc.utf8_length(texts).to_numpy().astype(np.int64))

    def spaced(self, tokens: Sequence[str]) -> list[bool]:
        return [False] * len(tokens)

    def state(self) -> dict[str, Any]:
        return {"split": "characters"}
