import os

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, strategies as st
from torch.utils.data import DataLoader

from lightning_text_buckets import BudgetFinder, FixedSize, LRFinder, Seq2SeqDataModule
from lightning_text_buckets.callbacks.budget_search import Verdict, largest_budget
from lightning_text_buckets.loading.generators import kept_generators
from tests.callbacks.learners import Learner, learnable, make_data, saved_curve, train
from tests.ranks import make_trainer, on_ranks
from tests.toys import Toy, pairs


class Limited(Learner):
    """Runs out of memory in the backward pass, past some number of tokens, once the optimizer has its state."""

    def __init__(self, capacity, **options):
        super().__init__(**options)
        self.capacity = capacity

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if batch["input_ids"].numel() > self.capacity and self.optimizers().state:
            loss.register_hook(run_out)
        return loss


def run_out(gradient):
    raise torch.OutOfMemoryError("no room")


def make_stream(budget=96):
    tokenizer = make_data().tokenizers["text"]
    return make_data(budget, streaming=True, tokenizer=tokenizer, classes=list("abc"), max_length=16)


@pytest.mark.parametrize("data", [make_data, make_stream, lambda: make_data().train_dataloader()])
def test_the_check_leaves_no_trace(data):
    options = {"accumulate_grad_batches": 2}
    assert train(Limited(96), data(), BudgetFinder(), **options) == train(Limited(96), data(), **options)


def test_running_out_of_memory_comes_before_the_first_step():
    model = Limited(90)
    with pytest.raises(torch.OutOfMemoryError, match=r"Lower max_tokens.* input_ids \[\d+, \d+\].*no room"):
        train(model, make_data(), BudgetFinder())
    assert model.trainer.global_step == 0
    assert not model.draws


@pytest.mark.parametrize("key", ["input_ids", "labels"])
def test_the_longest_of_each_field_is_tried(key):
    class Narrow(Toy):
        def training_step(self, batch, batch_idx):
            if batch[key].shape[1] > 30:
                run_out(None)
            return super().training_step(batch, batch_idx)

    rows = [*pairs(2000), {"source": "w1 " * 40, "target": "w1"}, {"source": "w1", "target": "w1 " * 40}]
    with pytest.raises(torch.OutOfMemoryError, match="would run out"):
        make_trainer(max_steps=1, callbacks=[BudgetFinder()]).fit(Narrow(), Seq2SeqDataModule(rows))


@pytest.mark.parametrize(("data", "start"), [(make_data, 24), (make_data, 4096), (make_stream, 4096)])
def test_a_search_is_as_training_at_the_budget_it_found(data, start):
    finder = BudgetFinder(search=True)
    searched = train(Limited(150), data(start), finder)
    assert 125 <= finder.max_tokens <= 150
    assert searched == train(Limited(150), data(finder.max_tokens))


def search_on_this_rank():
    capacity = 400 if os.environ["RANK"] == "0" else 80
    finder, checker = BudgetFinder(search=True), BudgetFinder()
    searched = train(Limited(capacity), make_data(24), finder)
    assert searched == train(Limited(capacity), make_data(finder.max_tokens))
    assert searched == train(Limited(capacity), make_data(finder.max_tokens), checker)
    with pytest.raises(torch.OutOfMemoryError, match="On rank 1"):
        train(Limited(capacity), make_data(200), checker)
    return finder.max_tokens


@pytest.mark.ranks
def test_ranks_agree_on_what_fits_the_smallest():
    (budget,) = set(on_ranks(2, search_on_this_rank))
    assert 64 <= budget <= 80


def test_a_resumed_run_has_the_budget_of_its_checkpoint():
    saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    finder, data = BudgetFinder(search=True), make_data()
    unbroken = train(Limited(150, noisy=False), make_data(), finder, saver, enable_checkpointing=True)
    resumed = train(Limited(999, noisy=False), data, BudgetFinder(search=True), ckpt_path="step=2.ckpt")
    assert data.batching.max_tokens == finder.max_tokens
    assert resumed["weights"] == unbroken["weights"]


def test_it_runs_before_the_lr_finder_wherever_it_is_in_the_list():
    budget_finder, runs = BudgetFinder(search=True), []
    lr_finder = LRFinder(start_lr=1e-3, end_lr=1.0, num_steps=20)
    for callbacks in [lr_finder, budget_finder], [budget_finder, lr_finder]:
        runs.append(train(Limited(150), make_data(4096), *callbacks))
        assert max(saved_curve()["targets"]) < 120
    assert runs == [train(Limited(150, rate=lr_finder.suggestion), make_data(budget_finder.max_tokens))] * 2


def test_the_search_stops_at_its_limit():
    finder = BudgetFinder(search=True, limit=300)
    train(Learner(), make_data(), finder, max_steps=1)
    assert finder.max_tokens == 300


@pytest.mark.parametrize(
    ("capacity", "data"),
    [
        (5, make_data),
        (12, make_stream),
        (20, lambda: make_data(test=[*learnable(3), {"text": "w1 " * 60, "label": "a"}])),
    ],
    ids=["a training row", "a row that the stream may bring", "a test row"],
)
def test_no_budget_is_chosen_that_a_row_does_not_fit(capacity, data):
    data = data()
    with pytest.raises(torch.OutOfMemoryError, match="Lower max_length"):
        train(Limited(capacity), data, BudgetFinder(search=True))
    assert data.batching.max_tokens == 96


@pytest.mark.parametrize(
    ("data", "limit", "message"),
    [
        (lambda: make_data(batching=FixedSize(8)), 100, "needs a policy with max_tokens, got FixedSize"),
        (lambda: make_data().train_dataloader(), 100, "needs the DataModule itself"),
        (lambda: DataLoader(range(9)), 100, "needs the training loader of a text DataModule"),
        (make_data, 3, "limit must hold the longest row, got 3"),
    ],
)
def test_a_search_that_cannot_be_made_says_why(data, limit, message):
    with pytest.raises(ValueError, match=message):
        train(Learner(), data(), BudgetFinder(search=True, limit=limit))


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 1.20 MB, max allowed: 9.07 GB).",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_memory_errors_that_lightning_misses_are_known(message):
    class Failing(Learner):
        def training_step(self, batch, batch_idx):
            raise RuntimeError(message)

    with pytest.raises(torch.OutOfMemoryError, match="would run out"):
        train(Failing(), make_data(), BudgetFinder())


def test_the_generator_of_mps_is_put_back(monkeypatch):
    generator = torch.Generator()  # stands in for the device's
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda *_: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, *_: generator.set_state(state))
    with kept_generators(torch.device("mps")):
        drawn = torch.rand(3, generator=generator)
    assert torch.equal(torch.rand(3, generator=generator), drawn)


def test_other_errors_are_not_taken_for_memory():
    model = Learner()
    model.head = torch.nn.Linear(5, 3)
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2"):
        train(model, make_data(), BudgetFinder(search=True))


@given(*[st.integers(1, 5000)] * 4)
def test_the_search_ends_near_the_largest_budget(longest_row, capacity, start, limit):
    tried = []

    def attempt(budget):
        tried.append(budget)
        if budget < longest_row:
            return Verdict.ROW_TOO_LONG
        return Verdict.FITS if budget <= capacity else Verdict.OUT_OF_MEMORY

    found, largest = largest_budget(attempt, start, limit, headroom=0), min(capacity, limit)
    assert found is None if largest < longest_row else max(0.96 * largest, longest_row) <= found <= largest
    assert len(tried) < 28
