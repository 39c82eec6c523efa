"""A batch with shared prefixes holds each row whole, and lets each token see its own row alone."""

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given, settings

from lightning_text_buckets import CausalLMDataModule, ClassificationDataModule, Packed, TokenIds
from lightning_text_buckets.loading.batch import count_tokens
from tests.toys import labelled

# With so few ids, many rows are equal, or begin others.
ROWS = st.lists(
    st.tuples(st.lists(st.integers(4, 5), min_size=1, max_size=9), st.lists(st.integers(4, 5), min_size=1, max_size=3)),
    min_size=1,
    max_size=20,
)
POLICIES = [{"width": 16}, {"width": None}, {"width": 16, "static_shapes": True}]


def load(rows, **options):
    rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in rows]
    batching = Packed(48, share_prefixes=True, **options)
    return rows, CausalLMDataModule(rows, text="input_ids", tokenizer=TokenIds(8, pad_id=0), batching=batching)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(ROWS, st.sampled_from(POLICIES))
def test_each_row_is_whole_and_sees_only_itself(rows, options):
    rows, data = load(rows, **options)
    for batch in data.train_dataloader():
        ids, width = batch["input_ids"], batch["input_ids"].shape[1]
        places = batch.unpack(torch.arange(ids.numel()).view_as(ids))
        visible = (batch["attention_mask"] == 0).flatten(0, 2)
        assert visible.any(1).all()  # or padding would give NaN
        assert count_tokens(batch)[0] == (batch.segment_ids > 0).sum()
        assert (batch["labels"] != -100).sum() == batch.num_targets
        for row, number in enumerate(batch.indices.tolist()):
            alone, path = batch.alone(row), places[row, : len(rows[number]["input_ids"])]
            assert {key: alone[key][0].tolist() for key in rows[number]} == rows[number]
            assert batch["position_ids"].flatten()[path].tolist() == list(range(len(path)))
            assert batch.places_of(row).flatten().nonzero()[:, 0].tolist() == path.tolist()
            for depth, place in enumerate(path):
                assert visible[place].nonzero()[:, 0].tolist() == (path[: depth + 1] % width).tolist()


def test_a_common_beginning_lies_once_and_a_label_follows_the_place_that_predicts_it():
    (batch,) = load([([4, 5, 6, 7], [4]), ([4, 5, 6, 7], [4])], width=None)[1].train_dataloader()
    assert batch["input_ids"].tolist() == [[4, 5, 6, 7, 4, 7, 4]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 3, 4]]
    assert batch["labels"].tolist() == [[-100] * 4 + [4, -100, 4]]
    assert batch.segment_ids.tolist() == [[1] * 5 + [2] * 2]
    with pytest.raises(ValueError, match=r"block_mask\(causal=True\)"):
        batch.block_mask()


def test_a_task_whose_tokens_see_ahead_is_refused():
    with pytest.raises(ValueError, match="share_prefixes needs"):
        ClassificationDataModule(labelled(8), batching=Packed(128, share_prefixes=True)).train_dataloader()
