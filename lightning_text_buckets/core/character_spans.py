"""From the character offsets that an annotation gives to the text that it quotes, and on to tokens."""

from typing import NamedTuple

import numpy as np

from lightning_text_buckets.store.ragged import Array


def nearest_place(text: str, quote: str, start: int) -> int | None:
    """Where ``quote`` stands in ``text`` nearest to ``start``, the earlier place on a tie; None if it stands nowhere.

    The search widens by steps, so that the spans of a long text do not each read all of it.
    """
    start, reach = min(max(start, 0), len(text)), 16
    while True:
        before = text.rfind(quote, max(start - reach, 0), start + len(quote))
        after = text.find(quote, start, start + reach + len(quote))
        if found := [place for place in (before, after) if place >= 0]:
            return min(found, key=lambda place: abs(place - start))
        if reach >= len(text):
            return None
        reach *= 4


class CoveringTokens(NamedTuple):
    """The tokens of some spans.

    Attributes:
        firsts, stops: Each span's first token, and the one after its last. Both are 0 where no token has any of it.
        widened: Whether the span begins or ends inside a token.
    """

    firsts: Array
    stops: Array
    widened: Array


def covering_tokens(token_starts: Array, token_ends: Array, starts: Array, ends: Array) -> CoveringTokens:
    """The tokens that hold any character of each span.

    Tokens come in the order of the text, and may share a character. One with no character, such as a special token,
    is never at a span's edge. For several texts at once, add to each offset the length of the texts before it.
    """
    (places,) = np.nonzero(token_ends > token_starts)
    lows = np.minimum.accumulate(token_starts[places][::-1])[::-1]
    highs = np.maximum.accumulate(token_ends[places])
    firsts, lasts = np.searchsorted(highs, starts, side="right"), np.searchsorted(lows, ends) - 1
    found = firsts <= lasts
    firsts, lasts = firsts[found], lasts[found]
    covering = CoveringTokens(np.zeros(len(found), int), np.zeros(len(found), int), np.zeros_like(found))
    covering.firsts[found], covering.stops[found] = places[firsts], places[lasts] + 1
    covering.widened[found] = (lows[firsts] < starts[found]) | (highs[lasts] > ends[found])
    return covering
