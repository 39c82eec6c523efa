"""A row's ids as text, for ``preview``."""

from itertools import groupby

from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tokens import Tokenizer

LEGEND = "What the loss ignores is in ⟦ ⟧."


def show_ids(ids: Array, real: Array, tokenizer: Tokenizer, ignored: Array | None = None) -> str:
    """The text with its special tokens. Padding is counted, and it and the ``ignored`` tokens are in brackets."""
    marks = zip(real.tolist(), [False] * len(ids) if ignored is None else ignored.tolist(), ids.tolist(), strict=True)
    pieces = []
    for (is_real, is_ignored), run in groupby(marks, key=lambda mark: mark[:2]):
        tokens = [token for *_, token in run]
        text = printable(tokenizer.spell(tokens)) if is_real else f"{len(tokens)} × padding"
        pieces.append(text if is_real and not is_ignored else f"⟦{text}⟧")
    return " ".join(pieces)


def printable(text: str) -> str:
    """Line breaks and a terminal's control codes are written as Python escapes them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
