"""Where in its text each token stands."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_text_buckets.store.ragged import Array, Ragged


class Offsets(NamedTuple):
    """The ids of some texts, and for each id the code points from ``starts`` to ``ends`` of its own text.

    The range has no white space at its ends, and so is empty for a token of white space.
    """

    ids: Ragged
    starts: Array
    ends: Array

    @classmethod
    def of(cls, texts: Sequence[str], ids: Ragged, ranges: Iterable[Iterable[tuple[int, int]]]) -> "Offsets":
        """From the ranges that a library gives for each text, which may have the space before a word."""
        bounds = (
            bound for text, own in zip(texts, ranges, strict=True) for each in own for bound in _trim(text, *each)
        )
        starts, ends = np.fromiter(bounds, np.int32, 2 * len(ids.values)).reshape(-1, 2).T
        return cls(ids, starts, ends)


def _trim(text: str, start: int, end: int) -> tuple[int, int]:
    token = text[start:end].lstrip()
    return end - len(token), end - len(token) + len(token.rstrip())


def folded(text: str) -> str:
    """In lower case, with as many characters as before, and with one form of sigma."""
    return text.replace("İ", "i").lower().replace("ς", "σ")
