"""What the curve holds, and what the rules read from it."""

import itertools
import os

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, strategies as st
from torch.nn import functional as F

from lightning_text_buckets import LRFinder, MaxTokens, Seq2SeqDataModule
from lightning_text_buckets.callbacks.curve import RULES, Curve, NoSuggestion
from tests.callbacks.learners import Learner, learnable, make_data, saved_curve, train
from tests.ranks import on_ranks
from tests.toys import pairs

pytestmark = pytest.mark.filterwarnings("ignore:LRFinder has no suggestion")


class KnownLoss(pl.LightningModule):
    """The loss of a target token is its id."""

    def __init__(self, scaled=True, nan_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.scaled, self.nan_at = scaled, nan_at

    def training_step(self, batch, batch_idx):
        labels, scale = batch
        loss = labels[labels >= 0].double().mean() + 0 * self.weight
        if (self.global_rank, batch_idx) == self.nan_at:
            return loss + torch.nan
        return loss * scale if self.scaled else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def sweep_known_loss(folder, **model_options):
    """The sum of this rank's label ids and their number, in each step of two batches."""
    os.chdir(folder)
    data = Seq2SeqDataModule(pairs(60), batching=MaxTokens(60), transform=lambda b: (b["labels"], b.loss_scale))
    model = KnownLoss(**model_options)
    train(model, data, LRFinder(num_steps=14, divergence=None), max_steps=1, accumulate_grad_batches=2)
    batches = itertools.islice(model.trainer.train_dataloader.sampler.trial_batches(), 28)
    totals = [(batch["labels"].clamp(min=0).sum().item(), batch.num_targets) for batch in batches]
    return np.reshape(totals, (14, 2, 2)).sum(axis=1)


@pytest.mark.parametrize("scaled", [True, False])
def test_the_curve_is_the_loss_per_target_whether_or_not_the_step_scales_it(scaled, tmp_path):
    sums, targets = sweep_known_loss(tmp_path, scaled=scaled).T
    assert saved_curve()["targets"] == targets.tolist()
    assert saved_curve()["loss"] == pytest.approx(sums / targets)


def test_the_curve_is_the_same_for_each_way_of_writing_the_loss():
    class Summing(Learner):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch["input_ids"]), batch["labels"], reduction="sum")

    def curve(model):
        train(model, make_data(), LRFinder(start_lr=1e-3, end_lr=0.1, num_steps=12), max_steps=1)
        return saved_curve()["loss"]

    scaled = curve(Learner(noisy=False))
    assert curve(Learner(noisy=False, scaled=False)) == pytest.approx(scaled, rel=1e-5)
    assert curve(Summing(noisy=False)) == pytest.approx(scaled, rel=1e-3)  # Adam all but ignores a constant factor


def sweep_to_a_nan(folder):
    return sweep_known_loss(folder, nan_at=(1, 24))


@pytest.mark.ranks
def test_ranks_share_one_curve_and_stop_together_at_a_nan_on_one(tmp_path):
    sums, targets = sum(on_ranks(2, sweep_to_a_nan, tmp_path))[:12].T
    assert saved_curve()["loss"] == pytest.approx(sums / targets)


def test_a_linear_sweep_keeps_the_ratio_of_the_groups_and_has_its_own_accumulation():
    steps = []

    class Watched(Learner):
        def on_before_optimizer_step(self, optimizer):
            steps.append([self.steps.item(), *(group["lr"] for group in optimizer.param_groups)])

    finder = LRFinder(start_lr=0.01, end_lr=0.1, num_steps=10, spacing="linear", accumulate_grad_batches=3)
    train(Watched(), make_data(), finder, max_steps=1)
    assert np.allclose(steps[-11:-1], np.outer(range(1, 11), [3, 0.001, 0.01]))


def test_divergence_ends_the_sweep():
    train(Learner(), make_data(), LRFinder(start_lr=1e-3, end_lr=1e6, num_steps=60), max_steps=1)
    *before, last = saved_curve()["smoothed_loss"]
    assert len(before) < 40
    assert last > 4 * min(before)


def curve_of(rates, losses, targets=100):
    return Curve(3.0, list(rates), list(losses), list(np.broadcast_to(targets, len(rates))))


@given(seed=st.integers(0, 2**32 - 1), spacing=st.sampled_from([np.geomspace, np.linspace]))
def test_noise_alone_gives_no_suggestion(seed, spacing):
    losses = np.random.default_rng(seed).normal(3, 0.3, 100)
    with pytest.raises(NoSuggestion, match="did not fall"):
        curve_of(spacing(1e-6, 1, 100), losses).suggest("valley")


@given(seed=st.integers(0, 2**32 - 1), middle=st.floats(-5, -2.5))
def test_the_rules_find_the_slope_and_not_the_noise_at_tiny_rates(seed, middle):
    logs = np.linspace(-8, 0, 100)
    losses = 3 - np.tanh(2 * (logs - middle)) + 2 * np.maximum(logs - middle - 1, 0)
    curve = curve_of(10**logs, losses + np.random.default_rng(seed).normal(0, 0.03, 100))
    for rule in RULES:
        assert np.log10(curve.suggest(rule)) == pytest.approx(middle, abs=0.75)


@pytest.mark.parametrize(("far_wall", "expected"), [(-0.5, 10**-3.1), (-2.8, 10**-2.8 / 6)], ids=["broad", "narrow"])
def test_the_valley_rule_takes_the_foot_of_the_slope_unless_divergence_is_near(far_wall, expected):
    logs = np.linspace(-6, 0, 601)
    losses = np.interp(logs, [-4, -3, far_wall - 0.1, far_wall + 0.1], [2, 1, 1, 2])
    assert curve_of(10**logs, losses).suggest("valley") == pytest.approx(expected, rel=0.05)


def test_a_step_with_few_targets_counts_for_little():
    losses, targets = np.full(40, 2.0), np.full(40, 1000)
    losses[20:23], targets[20:23] = 0.5, 2
    with pytest.raises(NoSuggestion):
        curve_of(np.geomspace(1e-6, 1, 40), losses, targets).suggest("minimum")


def test_our_loader_passes_the_range_test_of_torch_lr_finder():
    torch_lr_finder = pytest.importorskip("torch_lr_finder")
    data = make_data(val=learnable(30), transform=lambda b: (b["input_ids"], b["labels"]))
    model = Learner()
    finder = torch_lr_finder.LRFinder(model, torch.optim.Adam(model.parameters(), 1e-3), torch.nn.CrossEntropyLoss())
    for val_loader in None, data.val_dataloader():
        finder.range_test(data.train_dataloader(), val_loader, end_lr=0.3, num_iter=20, smooth_f=0)
        first, *_, last = finder.history["loss"]
        assert len(finder.history["loss"]) == 20 > len(data.train_dataloader())
        assert last < 0.8 * first
        finder.reset()
