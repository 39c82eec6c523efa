import numpy as np
from hypothesis import given, strategies as st

from lightning_text_buckets.core.character_spans import covering_tokens, nearest_place


@given(st.lists(st.sampled_from(["a", "b", "." * 40])).map("".join), st.text("ab", min_size=1), st.integers(-5, 300))
def test_a_quote_moves_to_the_nearest_of_all_its_places(text, quote, start):
    places = [place for place in range(len(text)) if text.startswith(quote, place)]
    assert nearest_place(text, quote, start) == min(places, key=lambda place: abs(place - start), default=None)


def test_a_span_has_the_tokens_that_hold_any_of_its_characters():
    # [CLS], "Ada", a space, two halves of an emoji, "left", [SEP]
    tokens = np.array([(-1, -1), (0, 3), (4, 4), (4, 5), (4, 5), (6, 10), (-1, -1)])
    found = covering_tokens(*tokens.T, *np.array([(0, 3), (3, 5), (1, 7), (5, 6), (10, 12)]).T)
    assert np.transpose(found).tolist() == [[1, 2, 0], [3, 5, 0], [1, 6, 1], [0, 0, 0], [0, 0, 0]]
