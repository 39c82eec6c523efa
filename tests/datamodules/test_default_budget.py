import pytest
from hypothesis import given, strategies as st

from lightning_text_buckets import (
    Buckets,
    ClassificationDataModule,
    DatasetDataModule,
    LengthBatchSampler,
    MaxTokens,
    Packed,
    TokenIds,
)
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import OneWeight
from tests.releases.cases_7d2ede9 import pad_ids
from tests.toys import rows_in

UNSET = [
    MaxTokens(),
    MaxTokens(width_multiple=64, quadratic_length=1000),
    Buckets(),
    Buckets(boundaries=[64, 8192], static_shapes=True),
    Packed(),
    Packed(width=None),
    Packed(static_shapes=True),
]


def rows(*lengths):
    return [{"text": [1] * length, "label": number % 2} for number, length in enumerate(lengths)]


def data_of(train, **options):
    return ClassificationDataModule(train, tokenizer=TokenIds(2), max_length=None, classes=[0, 1], **options)


@pytest.mark.parametrize(("count", "budget"), [(10, 256), (256, 512), (511, 512), (2048, 4096), (9000, 4096)])
def test_a_small_corpus_gets_a_small_budget(count, budget):
    examples = [[1] * 64] * count
    for data in data_of(rows(*[64] * count)), DatasetDataModule(examples, lengths=len, collate=pad_ids):
        assert data.batching == MaxTokens(budget)
        assert len(data.train_dataloader()) == -(-count * 64 // budget)


def test_a_budget_that_was_set_stays():
    assert data_of(rows(8, 8), batching=MaxTokens(4096)).batching == MaxTokens(4096)
    assert data_of(rows(8, 8), batching=Buckets(batch_size=2)).batching == Buckets(batch_size=2)


def test_evaluation_keeps_the_usual_budget():
    data = data_of(rows(8, 8), val=rows(*[64] * 64))
    assert len(data.val_dataloader()) == 1


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("policy", UNSET, ids=repr)
def test_the_longest_row_of_each_split_fits(policy, streaming):
    longest = 4096 if streaming and policy == Packed(static_shapes=True) else 5000  # one shape cannot grow
    data = data_of(rows(3, longest, 9), test=rows(7000, 4), batching=policy, streaming=streaming)
    assert rows_in(batch.indices.tolist() for batch in data.train_dataloader()) == [0, 1, 2]
    assert rows_in(batch.indices.tolist() for batch in data.test_dataloader()) == [0, 1]


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=20), st.sampled_from(UNSET))
def test_a_sampler_needs_no_budget(lengths, policy):
    assert rows_in(LengthBatchSampler(lengths, policy)) == list(range(len(lengths)))


def budget_of_a_fit(checkpoint, steps):
    data, trainer = data_of(rows(*[64] * 512)), make_trainer(max_steps=steps)
    trainer.fit(OneWeight(), data, ckpt_path=checkpoint, weights_only=True)
    trainer.save_checkpoint("stopped.ckpt", weights_only=False)
    return data.batching.max_tokens, trainer.num_training_batches


@pytest.mark.ranks
def test_more_ranks_get_a_smaller_budget_which_a_resumed_run_keeps():
    assert on_ranks(2, budget_of_a_fit, None, 2) == [(512, 32)] * 2
    assert budget_of_a_fit("stopped.ckpt", 4) == (512, 64)
    assert budget_of_a_fit(None, 2) == (1024, 32)
