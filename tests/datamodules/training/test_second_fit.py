"""A Trainer that is given a higher limit and fitted again goes on as an unbroken run would."""

import pytest
import torch

from lightning_text_buckets import BudgetFinder, ClassificationDataModule, MaxTokens, Mix
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import vocabulary
from tests.toys import Toy, labelled

STREAMED = {"streaming": True, "buffer_size": 9}
MODES = {
    "indexed": {},
    "one pass": STREAMED,
    "endless": STREAMED | {"steps_per_epoch": 5},
    "mixed": {"train": Mix({"a": labelled(30), "b": labelled(5, seed=1)}, temperature=3)},
}
STEPS = 14


class Stateless(Toy):
    """Lightning makes a new optimizer for each fit, so this one keeps nothing between steps."""

    def configure_optimizers(self):
        if self.schedule:
            assert self.trainer.estimated_stepping_batches  # which asks for the loader early
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_data(mode):
    options = {"train": labelled(35), "val": labelled(4), "tokenizer": vocabulary(), "classes": list("abc")}
    return ClassificationDataModule(**options | MODES[mode], batching=MaxTokens(80))


def fit_until(limits, mode, early=False, **options):
    model, data = Stateless(schedule=early), make_data(mode)
    trainer = make_trainer(max_steps=limits[0], max_epochs=-1, num_sanity_val_steps=0, **options)
    for limit in limits:
        trainer.fit_loop.epoch_loop.max_steps = limit
        trainer.fit(model, data)
    return model.seen, [batch.loss_scale for batch in model.batches], model.validated, model.weights()


def check_stops(mode, early=False, **options):
    unbroken = fit_until([STEPS], mode, early, **options)
    for limits in range(1, STEPS + 1), [3, 3, STEPS]:
        assert fit_until(limits, mode, early, **options) == unbroken


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options", [{}, {"early": True}, {"accumulate_grad_batches": 2, "val_check_interval": 2}], ids=str
)
def test_a_second_fit_goes_on_from_any_step(mode, options):
    check_stops(mode, **options)


def check_every_mode():
    for mode in MODES:
        assert fit_until([1, 2, 5, 9], mode) == fit_until([9], mode), mode


@pytest.mark.ranks
def test_a_second_fit_goes_on_on_two_ranks():
    on_ranks(2, check_every_mode)


@pytest.mark.parametrize("mode", ["indexed", "one pass"])
def test_a_second_fit_goes_on_after_the_trial_steps_of_a_callback(mode):
    assert fit_until([3, STEPS], mode, callbacks=[BudgetFinder()]) == fit_until([STEPS], mode)


@pytest.mark.parametrize("mode", ["indexed", "one pass", "endless"])
def test_a_second_fit_goes_on_after_an_error(mode):
    class Failing(Stateless):
        failed = False

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 3 and not self.failed:
                self.failed = True
                raise OSError

    model, data, trainer = Failing(), make_data(mode), make_trainer(max_steps=STEPS)
    with pytest.raises(OSError):  # noqa: PT011
        trainer.fit(model, data)
    trainer.fit(model, data)
    assert model.seen == fit_until([STEPS], mode)[0]


@pytest.mark.parametrize("mode", ["indexed", "one pass"])
def test_a_checkpoint_comes_before_the_place_where_the_last_fit_stopped(mode):
    model, data, trainer = Stateless(), make_data(mode), make_trainer(max_steps=2)
    trainer.fit(model, data)
    trainer.save_checkpoint("a.ckpt")
    trainer.validate(model, data)
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(model, data)
    trainer.fit(model, data, ckpt_path="a.ckpt")
    unbroken = fit_until([4], mode)[0]
    assert model.seen == unbroken + unbroken[2:]
