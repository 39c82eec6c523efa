"""Tokenize each distinct word once.

Most tokenizers cut text at spaces before their model runs, so a text's ids are those of its words, end to
end. Words repeat, and finding them in Arrow costs far less than tokenizing them again.
"""

import threading
from array import array
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.store.ragged import Array, Ragged, utf8_of

# Together these bound the memory to about 100 MB.
_MOST_WORDS = 1 << 19
_MOST_TEXT_BYTES = 1 << 24

# A cut is made only at a space between printable ASCII or Latin, Greek or Cyrillic letters. Anything else
# might be white space or combine with the space, and so stays with its neighbours.
_PRINTABLE = np.isin(np.arange(256), range(0x21, 0x7F))
_LETTER_LEAD = np.isin(np.arange(256), [*range(0xC3, 0xCB), *range(0xCE, 0xD2)])  # U+00C0-02BF, U+0380-047F

_LOCAL_NORMALIZERS = {
    "BertNormalizer",
    "Lowercase",
    "NFC",
    "NFD",
    "NFKC",
    "NFKD",
    "Precompiled",
    "StripAccents",
}
_SPACE_DROPPERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_LOCAL_PRE_TOKENIZERS = _SPACE_DROPPERS | {"Digits", "Metaspace", "Punctuation"}


def encodes_words_apart(definition: dict[str, Any]) -> bool:
    """Whether no step of this parsed `tokenizer.json` can look across a cut. Unknown steps might."""
    normalizers = _steps(definition.get("normalizer"), "normalizers")
    splitters = _steps(definition.get("pre_tokenizer"), "pretokenizers")
    added = definition.get("added_tokens") or []
    if (
        not splitters
        or definition.get("piece_normalizer")
        or definition["model"].get("dropout")
        or any(" " in token["content"] for token in added)
        or (normalizers and any(token["normalized"] and not token["content"].isascii() for token in added))
    ):
        return False
    if [step["type"] for step in splitters] == ["ByteLevel"]:  # GPT-2's pattern: a word keeps the space before it
        return splitters[0].get("use_regex", True) and not normalizers and not any(token["rstrip"] for token in added)
    return (
        all(step["type"] in _LOCAL_NORMALIZERS for step in normalizers)
        and splitters[0]["type"] in _SPACE_DROPPERS
        and all(step["type"] in _LOCAL_PRE_TOKENIZERS and step.get("prepend_scheme") != "first" for step in splitters)
    )


def _steps(component: dict[str, Any] | None, sequence_key: str) -> list[dict[str, Any]]:
    """A component of a `tokenizer.json` as a flat list."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for part in component[sequence_key] for step in _steps(part, sequence_key)]


class WordMemo:
    """Gives what `tokenize` gives, but hands it only words that it has not seen lately."""

    def __init__(self, tokenize: Callable[[list[str]], Iterable[list[int]]]) -> None:
        self._tokenize = tokenize
        self._lock = threading.Lock()  # the loaders of several streams may share a tokenizer
        self._forget()

    def encode(self, texts: pa.Array) -> Ragged:
        pieces, counts = _cut(texts)
        encoded = pieces.dictionary_encode()
        with self._lock:
            words = self._look_up(encoded.dictionary)
        return words.take(encoded.indices.to_numpy()).merge(counts)

    def _forget(self) -> None:
        self._places: dict[str, int] = {}  # where a word's ids are: start << 32 | length
        self._ids = array("i")
        self._text_bytes = 0

    def _look_up(self, words: pa.Array) -> Ragged:
        if len(self._places) > _MOST_WORDS or self._text_bytes > _MOST_TEXT_BYTES:
            self._forget()
        places = np.fromiter(map(self._places.get, words.to_pylist(), repeat(-1)), np.int64, len(words))
        missing = places < 0
        places[missing] = self._learn(words.filter(missing))
        lengths = places & 0xFFFFFFFF
        return Ragged(np.frombuffer(self._ids, np.intc)[spans(places >> 32, lengths)], lengths)

    def _learn(self, words: pa.Array) -> Array:
        texts = words.to_pylist()
        learnt = Ragged.from_lists(self._tokenize(texts))
        places = (learnt.starts + len(self._ids)) << 32 | learnt.lengths
        self._ids.frombytes(learnt.values.tobytes())
        self._places.update(zip(texts, places.tolist(), strict=True))
        self._text_bytes += words.nbytes
        return places


def _cut(texts: pa.Array) -> tuple[pa.Array, Array]:
    """The words of all texts, each with the space before it, and how many each text has."""
    data, bounds = utf8_of(texts)
    is_bound = np.zeros(len(data) + 1, np.bool_)
    is_bound[bounds] = True
    spaces = np.flatnonzero(data == ord(" "))
    spaces = spaces[~(is_bound[spaces] | is_bound[spaces + 1])]
    after = data[spaces + 1]
    safe = (_PRINTABLE[data[spaces - 1]] | _LETTER_LEAD[data[spaces - 2]]) & (_PRINTABLE | _LETTER_LEAD)[after]
    is_bound[spaces[safe]] = True

    cuts = np.flatnonzero(is_bound).astype(np.int64, copy=False)
    words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data))
    return words, np.diff(np.searchsorted(cuts, bounds))
