"""Tokenize each distinct word once.

Most tokenizers cut text at spaces before their model runs, so a text's ids are those of its words, end to
end. Words repeat, and finding them in Arrow costs far less than tokenizing them again.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.tokens.ragged import Ints, Ragged

_CAPACITY = 1 << 18  # words; about 40 MB
_LONGEST_WORD = 32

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
    normalizers = steps(definition.get("normalizer"), "normalizers")
    splitters = steps(definition.get("pre_tokenizer"), "pretokenizers")
    added = definition.get("added_tokens") or []
    if (
        not splitters
        or definition.get("piece_normalizer")
        or definition["model"].get("dropout")
        or any(" " in token["content"] for token in added)
        or (normalizers and any(token["normalized"] and not token["content"].isascii() for token in added))
    ):
        return False
    if [step["type"] for step in splitters] == [
        "ByteLevel"
    ]:  # GPT-2's pattern: a word keeps the space before it
        return (
            splitters[0].get("use_regex", True)
            and not normalizers
            and not any(token["rstrip"] for token in added)
        )
    return (
        all(step["type"] in _LOCAL_NORMALIZERS for step in normalizers)
        and splitters[0]["type"] in _SPACE_DROPPERS
        and all(
            step["type"] in _LOCAL_PRE_TOKENIZERS and step.get("prepend_scheme") != "first"
            for step in splitters
        )
    )


def steps(component: dict[str, Any] | None, sequence_key: str) -> list[dict[str, Any]]:
    """A component of a `tokenizer.json` as a flat list."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for part in component[sequence_key] for step in steps(part, sequence_key)]


class WordMemo:
    """Gives what `tokenize` gives, but hands it only words that it has not seen lately."""

    def __init__(self, tokenize: Callable[[list[str]], Iterable[list[int]]]) -> None:
        self._tokenize = tokenize
        self._known: dict[str, bytes] = {}  # bytes are small, and the garbage collector does not visit them

    def encode(self, texts: pa.Array) -> Ragged:
        pieces, counts = _cut(texts)
        encoded = pieces.dictionary_encode()
        return self._look_up(encoded.dictionary.to_pylist()).take(encoded.indices.to_numpy()).merge(counts)

    def _look_up(self, words: list[str]) -> Ragged:
        found: list[Any] = list(map(self._known.get, words))
        missing = [at for at, ids in enumerate(found) if ids is None]
        for at, ids in zip(missing, self._tokenize([words[at] for at in missing]), strict=True):
            found[at] = array("i", ids).tobytes()
            if len(words[at]) <= _LONGEST_WORD:
                if len(self._known) >= _CAPACITY:
                    self._known.clear()
                self._known[words[at]] = found[at]
        values = np.frombuffer(b"".join(found), np.intc)
        return Ragged(values, np.fromiter(map(len, found), np.int64, len(found)) // values.itemsize)


def _cut(texts: pa.Array) -> tuple[pa.Array, Ints]:
    """The words of all texts, each with the space before it, and how many each text has."""
    texts = texts.cast(pa.large_string())
    _, offsets, buffer = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    data = np.frombuffer(buffer or b"", np.uint8)[bounds[0] : bounds[-1]]
    bounds = bounds - bounds[0]

    is_bound = np.zeros(len(data) + 1, np.bool_)
    is_bound[bounds] = True
    spaces = np.flatnonzero(data == ord(" "))
    spaces = spaces[~(is_bound[spaces] | is_bound[spaces + 1])]
    after = data[spaces + 1]
    safe = (_PRINTABLE[data[spaces - 1]] | _LETTER_LEAD[data[spaces - 2]]) & (_PRINTABLE | _LETTER_LEAD)[
        after
    ]
    is_bound[spaces[safe]] = True

    cuts = np.flatnonzero(is_bound).astype(np.int64, copy=False)
    words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data))
    return words, np.diff(np.searchsorted(cuts, bounds))
