"""Exact match and F1: as SQuAD defines them for the Latin script, and with their meaning in any other."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tokens.splitters import UNSPACED

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LEAST_LATIN_SHARE = 0.8  # a Latin name has more letters than the Chinese words around it


def in_latin_script(contexts: pa.Array) -> Array:
    """The context decides how its answers are scored, since one such as ``308。`` has no script of its own."""
    latin, letters = (pc.utf8_length(_replace(contexts, others, "")).to_numpy() for others in (r"\P{Latin}+", r"\PL+"))
    return latin >= _LEAST_LATIN_SHARE * letters


def answer_metrics(
    texts: Sequence[str], references: Sequence[Sequence[str]], is_latin: Sequence[bool]
) -> dict[str, float]:
    """Each text scores against the best of its references. Where there is none, only an empty text is right."""
    rows = [[text, *row] for text, row in zip(texts, references, strict=True)]
    in_any_script = _words_in_any_script(rows)
    matches, overlaps = [], []
    for row, other_words, latin in zip(rows, in_any_script, is_latin, strict=True):
        predicted, *true = map(_words_as_in_squad, row) if latin else other_words
        true = list(filter(None, true)) or [[]]
        matches.append(predicted in true)
        overlaps.append(max(_f1(predicted, each) for each in true))
    return {"exact_match": 100 * fmean(matches), "f1": 100 * fmean(overlaps)}


def _words_as_in_squad(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_ASCII_PUNCTUATION)).split()


def _words_in_any_script(rows: list[list[str]]) -> list[list[list[str]]]:
    """All of Unicode's punctuation is left out. In a script without spaces, a character with its marks is a word."""
    folded = (unicodedata.normalize("NFKC", text).casefold() for row in rows for text in row)
    texts = _replace(pa.array(folded, pa.large_string()), r"[\x{200B}\x{0F0B}\x{1361}]", " ")  # they part words
    texts = _replace(_replace(texts, r"[\pP\p{Cf}[:punct:]]", ""), rf"[{UNSPACED}]\pM*", r" \0 ")
    words = (text.split() for text in texts.to_pylist())
    return [[next(words) for _ in row] for row in rows]


def _replace(texts: pa.Array, pattern: str, replacement: str) -> pa.Array:
    """Arrow's patterns know Unicode's scripts and categories, which those of ``re`` do not."""
    return pc.replace_substring_regex(texts, pattern, replacement)


def _f1(predicted: list[str], true: list[str]) -> float:
    shared = (Counter(predicted) & Counter(true)).total()
    return 2 * shared / (len(predicted) + len(true)) if predicted or true else 1.0
