"""Rows that share their prefixes keep the promises of every policy, under a real Trainer."""

import pytest
import torch
from torch.nn import functional as F

from lightning_text_buckets import (
    BudgetFinder,
    CausalLMDataModule,
    DatasetDataModule,
    LengthBatchSampler,
    LRFinder,
    MaxTokens,
    Mix,
    Packed,
    Seq2SeqDataModule,
    models,
)
from lightning_text_buckets.loading import keys
from tests.datamodules.training.checkpoints import SaveEverywhere, check_every_resume, fit
from tests.ranks import make_trainer, on_ranks
from tests.toys import Toy, pairs, prompted, rows_in

SHARING = Packed(128, share_prefixes=True)
MODES = {
    "indexed": lambda: {"train": prompted(60)},
    "mixed": lambda: {"train": Mix({"a": prompted(10, 1), "b": prompted(50)}, temperature=3)},
    "streamed": lambda: {"train": prompted(60), "streaming": True, "buffer_size": 25},
}


class Bigrams(Toy):
    def __init__(self, most_tokens=1024):
        super().__init__()
        self.most_tokens = most_tokens

    def loss(self, batch):
        if batch["input_ids"].numel() > self.most_tokens:
            raise torch.OutOfMemoryError("too many tokens")
        logits = self.head(self.embedding(batch["input_ids"][:, :-1]))
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())


def load(mode="indexed", batching=SHARING, **options):
    tokenizer = CausalLMDataModule(prompted(60)).tokenizers["text"]
    return CausalLMDataModule(**MODES[mode](), tokenizer=tokenizer, batching=batching, **options)


def saving(batches):
    return sum(int(batch.lengths["text"].sum()) for batch in batches) / sum(b["input_ids"].numel() for b in batches)


@pytest.mark.parametrize("mode", MODES)
def test_an_epoch_has_the_rows_of_any_other_policy_on_fewer_tokens(mode):
    shared, padded = (list(load(mode, batching).train_dataloader()) for batching in (SHARING, MaxTokens(128)))
    assert rows_in(shared) == rows_in(padded)
    assert max(batch["input_ids"].numel() for batch in shared) <= 128
    assert saving(shared) > 1.8


@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_run_goes_on_with_the_same_batches(mode, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.datamodules.training.checkpoints.Toy", lambda schedule: Bigrams())
    options = {"max_epochs": 2, "accumulate_grad_batches": 1}
    assert check_every_resume(
        lambda: load(mode, Packed(512, share_prefixes=True)), tmp_path, options, ["on_train_batch_end"]
    )


def resume_on_these_ranks(path):
    model = fit(load(), path, Bigrams(), max_epochs=2)
    return model.seen, [batch.loss_scale for batch in model.batches], saving(model.batches)


@pytest.mark.ranks
def test_an_epoch_that_was_begun_padded_on_one_rank_ends_shared_on_two(tmp_path):
    saver = SaveEverywhere(tmp_path, ["on_train_batch_end"])
    begun = fit(load(batching=MaxTokens(128)), model=Bigrams(), callbacks=[saver], max_steps=3)
    seen, scales, savings = zip(*on_ranks(2, resume_on_these_ranks, saver.saved[1][0]), strict=True)
    assert [step[:2] for step in seen[0]] == [step[:2] for step in seen[1]]
    steps = [*begun.seen[:2], *seen[0], *seen[1]]
    for epoch in range(2):
        assert rows_in([rows for at, _, rows in steps if at == epoch]) == list(range(60))
    last = [scale for step, scale in zip(seen[0] + seen[1], scales[0] + scales[1], strict=True) if step[0] == 1]
    assert sum(last) == pytest.approx(len(last))
    assert min(savings) > 1.8


def test_both_finders_run_on_shared_batches():
    budget, rate = BudgetFinder(search=True, limit=1024, headroom=0), LRFinder(num_steps=30)
    model = fit(load(), model=Bigrams(most_tokens=300), callbacks=[budget, rate], max_epochs=1)
    assert 256 <= budget.max_tokens < 400
    assert model.trainer.optimizers[0].param_groups[0]["lr"] != 0.01
    assert rows_in(model.batches) == list(range(60))
    assert saving(model.batches) > 2


@pytest.mark.parametrize("generates", [False, True])
def test_evaluation_is_padded_only_for_a_model_that_generates(generates):
    data = load(val=prompted(8), predict=prompted(8))
    model = models.TransformerDecoder.from_data(data, width=8, layers=1, heads=1, text_metrics=["chrf"] * generates)
    (trainer := make_trainer()).validate(model, data, verbose=False)
    assert {batch.packed for batch in trainer.val_dataloaders} == {not generates}
    assert not any(batch.packed for batch in data.predict_dataloader())


def test_prefixes_are_found_once(monkeypatch):
    load().train_dataloader()
    monkeypatch.setattr(keys, "find_prefixes", None)
    assert saving(list(load(seed=1, train_fraction=0.5).train_dataloader())) > 1.8


def test_what_has_no_decoder_rows_is_refused():
    with pytest.raises(ValueError, match="share_prefixes needs"):
        Seq2SeqDataModule(pairs(9), batching=Packed(share_prefixes=True)).train_dataloader()
    with pytest.raises(ValueError, match=r"share_prefixes needs .* LengthBatchSampler"):
        LengthBatchSampler([3, 4], SHARING)
    with pytest.raises(ValueError, match=r"share_prefixes needs .* DatasetDataModule"):
        DatasetDataModule([[1]], lengths=len, collate=lambda rows, sequences: rows, batching=SHARING).train_dataloader()
