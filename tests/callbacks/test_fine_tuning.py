"""The cap that a pretrained model sets, and the length of a sweep."""

import copy

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from lightning_text_buckets import ClassificationDataModule, LRFinder, MaxTokens
from lightning_text_buckets.callbacks.curve import Curve
from lightning_text_buckets.callbacks.pretrained import fine_tuning_cap
from lightning_text_buckets.callbacks.rates import Rates
from tests.callbacks.learners import Learner, make_data, saved_curve, train
from tests.models.pretrained import save_tiny
from tests.toys import labelled


class Pretrained(Learner):
    is_pretrained = True


class OneStep(pl.Callback):
    """Ends a run that was planned to be long."""

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True


def swept(model, steps, **options):
    """The suggestion, and the number of rates that were tried, in a run of so many steps."""
    finder = LRFinder(**options)
    train(model, make_data(), finder, OneStep(), max_steps=steps, max_epochs=-1)
    return finder.suggestion, len(saved_curve()["lr"])


def test_the_cap_follows_the_pretrained_weights_that_are_trained():
    def cap(net, head_share=1):
        head = torch.nn.Linear(1, 1)
        groups = [{"params": net.parameters()}, {"params": head.parameters(), "lr": 0.01 * head_share}]
        return fine_tuning_cap(torch.nn.ModuleList([net, head]), Rates(torch.optim.Adam(groups, 0.01), []))

    folder, transformers = save_tiny("bert"), pytest.importorskip("transformers")
    auto = transformers.AutoModelForSequenceClassification
    net = auto.from_pretrained(folder)
    assert cap(net) == cap(copy.deepcopy(net)) == cap(net.bert.encoder) == 1e-4
    assert cap(net, head_share=10) == 1e-3
    assert cap(auto.from_config(transformers.AutoConfig.from_pretrained(folder))) == np.inf
    net.bert.requires_grad_(False)
    assert cap(net) == np.inf
    peft = pytest.importorskip("peft")
    assert cap(peft.get_peft_model(auto.from_pretrained(folder), peft.LoraConfig(task_type="SEQ_CLS"))) == 1e-3


@pytest.mark.parametrize(("lora", "cap"), [(None, 1e-4), (True, 1e-3)])
def test_a_hugging_face_model_trains_at_its_cap_also_when_a_checkpoint_made_it(lora, cap):
    folder, _ = save_tiny("bert"), pytest.importorskip("peft")
    from lightning_text_buckets.models import HuggingFaceModel

    data = ClassificationDataModule(labelled(30), tokenizer=folder, batching=MaxTokens(256))
    model = HuggingFaceModel.from_data(data, folder, lora=lora)
    for each in model, HuggingFaceModel(**model.hparams):
        train(each, data, LRFinder(), max_steps=1)
        assert each.trainer.optimizers[0].param_groups[0]["initial_lr"] == each.hparams.lr == cap


@pytest.mark.parametrize(("steps", "tried"), [(39, 0), (60, 15), (1000, 35), (-1, 35)])
def test_the_check_of_a_cap_is_a_small_share_of_the_run(steps, tried):
    assert swept(Pretrained(), steps) == (1e-4, tried)


@pytest.mark.parametrize(("steps", "tried", "first"), [(20, 40, 1e-4), (200, 50, 5.5e-5), (1000, 70, 1e-6)])
def test_a_short_run_has_a_sweep_without_the_lowest_rates(steps, tried, first):
    assert swept(Learner(), steps, divergence=None)[1] == tried
    assert saved_curve()["lr"][0] == pytest.approx(first, rel=0.01)


def test_given_arguments_hold_and_the_sweep_ends_where_the_cap_is_certain():
    assert swept(Pretrained(), 1, num_steps=61) == (1e-4, 29)  # the 29th rate is the first above 6e-4
    free, all_steps = swept(Learner(), 1, num_steps=70)
    assert swept(Pretrained(), 1, num_steps=70, max_suggestion=1.0) == (free, all_steps)
    capped, fewer_steps = swept(Learner(), 1, num_steps=70, max_suggestion=free / 10)
    assert capped == free / 10
    assert fewer_steps < all_steps - 5


def test_a_pretrained_model_that_cannot_be_swept_still_gets_its_cap():
    finder = LRFinder(num_steps=20)
    train(Pretrained(), iter(make_data().train_dataloader()), finder, max_steps=1)
    assert finder.suggestion == 1e-4


def test_a_cap_that_is_not_safe_is_lowered():
    rates, noise = np.geomspace(1e-6, 6e-4, 35), np.random.default_rng(0).normal(3, 0.05, 35)
    assert Curve(1.0, list(rates), list(noise), [1] * 35).highest_safe_rate() == pytest.approx(1e-4)
    rising = Curve(1.0, list(rates), list(noise + 2 * (rates > 1.2e-4)), [1] * 35)
    assert rising.highest_safe_rate() == pytest.approx(2e-5, rel=0.4)
