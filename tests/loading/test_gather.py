import numpy as np
from hypothesis import given, strategies as st

from lightning_text_buckets.loading.inputs import Tokens
from lightning_text_buckets.loading.token_inputs import TokenInputs
from lightning_text_buckets.store.columns import TokenColumn


@given(
    st.lists(st.lists(st.integers(0, 255), max_size=6), min_size=1, max_size=8),
    st.sampled_from([np.uint8, np.uint16, np.int32]),
    st.booleans(),
    st.integers(0, 3),
    st.data(),
)
def test_the_gather_equals_padding_row_by_row(texts, dtype, pad_left, spare, data):
    lengths = np.array(list(map(len, texts)), dtype=np.int32)
    ids, starts = np.concatenate(texts).astype(dtype), np.cumsum(lengths, dtype=np.int64) - lengths
    rows = np.array(data.draw(st.lists(st.integers(0, len(texts) - 1), min_size=1, max_size=5)))
    width = max(int(lengths[rows].max()), 1) + spare

    def padded(values, pad):
        padding = [pad] * (width - len(values))
        return padding + values if pad_left else values + padding

    column = TokenColumn(ids, starts, lengths, full_lengths=lengths, empty=lengths == 0)
    gathered = TokenInputs("ids", Tokens("text", -100, mask="mask", left=pad_left)).padded(
        column, rows, lengths[rows], width
    )
    assert gathered["ids"].tolist() == [padded(texts[row], -100) for row in rows]
    assert gathered["mask"].tolist() == [padded([1] * len(texts[row]), 0) for row in rows]
