from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from lightning_text_buckets import ClassificationDataModule, MaxTokens, Mix, NamedSets, Seq2SeqDataModule
from tests.toys import labelled, pairs


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0.1),
        ({"weights": {"small": 3, "large": 1}}, 0.75),
        ({"temperature": 2}, 0.25),
        ({"weights": [16, 1], "temperature": 2}, 0.2),
    ],
)
def test_shares(options, share):
    mix = Mix({"large": labelled(900), "small": labelled(100, seed=1)}, **options)
    loader = ClassificationDataModule(mix, batching=MaxTokens(256)).train_dataloader()
    for _ in range(2):
        rows = [(row, name) for batch in loader for row, name in zip(batch.indices.tolist(), batch.corpus, strict=True)]
        assert all((row >= 900) == (name == "small") for row, name in rows)
        assert Counter(name for _, name in rows)["small"] / len(rows) == pytest.approx(share, abs=0.001)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 60), st.floats(0.1, 10)), min_size=1, max_size=3), st.integers(0, 99))
def test_corpora_are_cycled_evenly_in_a_constant_number_of_steps(corpora, seed):
    sizes, weights = zip(*corpora, strict=True)
    mix = Mix({str(number): pairs(size, number) for number, size in enumerate(sizes)}, weights=weights)
    loader = Seq2SeqDataModule(mix, batching=MaxTokens(64), seed=seed).train_dataloader()
    times_seen = np.zeros(sum(sizes), dtype=int)
    for _ in range(8):
        batches = list(loader)
        assert len(batches) == len(loader)
        for batch in batches:
            assert max(tensor.numel() for tensor in batch.values()) <= 64
            assert (batch["attention_mask"].sum(1) == batch.lengths["source"]).all()
            np.add.at(times_seen, batch.indices.numpy(), 1)
        assert all(np.ptp(times) <= 1 for times in np.split(times_seen, np.cumsum(sizes)[:-1]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix({}), "at least one entry"),
        (lambda: Mix({"a": "a.csv"}, weights={"b": 1}), "one number for each of"),
        (lambda: Mix({"a": "a.csv"}, weights=[0]), "positive"),
        (lambda: Mix({"a": "a.csv"}, temperature=0), "temperature must be"),
        (lambda: Seq2SeqDataModule(val=Mix({"a": "a.csv"})), "use NamedSets"),
        (lambda: Seq2SeqDataModule(NamedSets({"a": "a.csv"})), "use Mix"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def small_rows_in_order(loader):
    batches = [[row for row, name in zip(b.indices.tolist(), b.corpus, strict=True) if name == "small"] for b in loader]
    return batches, [row for batch in batches for row in batch]


def test_a_small_corpus_is_seen_whole_before_any_row_repeats():
    mix = Mix({"large": pairs(2000), "small": pairs(100, seed=1)}, temperature=5)
    loader = Seq2SeqDataModule(mix, batching=MaxTokens(256)).train_dataloader()
    epochs = [small_rows_in_order(loader) for _ in range(2)]
    for batches, rows in epochs:
        assert all(len(set(batch)) == len(batch) for batch in batches)
        assert [len(set(rows[first : first + 100])) for first in range(0, 700, 100)] == [100] * 7
    assert epochs[0] != epochs[1]


def test_rows_of_a_large_corpus_do_not_keep_their_place_in_the_epoch():
    mix = Mix({"large": labelled(2000), "small": labelled(100, seed=1)}, temperature=5)
    loader = ClassificationDataModule(mix, batching=MaxTokens(256)).train_dataloader()
    starts = [{row for batch in list(loader)[:8] for row in batch.indices.tolist() if row < 2000} for _ in range(2)]
    assert len(starts[0] & starts[1]) < len(starts[0]) / 4


def test_a_streamed_mix_keeps_the_copies_of_a_row_apart():
    words = Seq2SeqDataModule(pairs(50)).tokenizers["source"]
    mix = Mix({"large": pairs(9000), "small": pairs(400, seed=1)}, weights=[7, 3])
    data = Seq2SeqDataModule(mix, streaming=True, steps_per_epoch=60, tokenizer=words, batching=MaxTokens(1024))
    batches, rows = small_rows_in_order(data.train_dataloader())
    assert len(rows) > 1000
    assert sum(map(len, map(set, batches))) > 0.99 * len(rows)
