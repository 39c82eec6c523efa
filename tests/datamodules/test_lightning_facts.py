"""What the code assumes of Lightning. When one of these fails, Lightning has changed, and a workaround may go."""

from dataclasses import make_dataclass

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.core.saving import save_hparams_to_yaml
from torch.utils.data import DataLoader, Sampler

from tests.ranks import make_trainer


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Noting(Sampler):
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 2

    def __iter__(self):
        self.calls.append("iter")
        return iter(range(2))

    def set_epoch(self, epoch):
        self.calls.append(f"set_epoch({epoch})")


def test_the_first_iter_comes_before_set_epoch():
    sampler = Noting()
    make_trainer(max_epochs=2).fit(Model(), DataLoader(range(2), batch_size=None, sampler=sampler))
    assert sampler.calls == ["iter", "set_epoch(0)", "set_epoch(1)", "iter"]


def test_the_number_of_batches_is_read_once():
    rows = [0, 1]

    class Growing(Model):
        def on_train_epoch_end(self):
            rows.append(2)

    model = Growing()
    make_trainer(max_epochs=2, limit_train_batches=9).fit(model, DataLoader(rows))
    assert model.seen == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_loader_with_no_length_is_read_one_batch_ahead_before_training_starts():
    model, fetched_after = Model(), []

    class Unsized:
        def __iter__(self):
            for _ in range(3):
                fetched_after.append(len(model.seen))
                yield 0

    make_trainer(max_epochs=1).fit(model, Unsized())
    assert fetched_after == [0, 0, 1]


def test_an_epoch_that_max_steps_cuts_short_is_counted_as_done():
    trainer, resumed = make_trainer(max_steps=2), Model()
    trainer.fit(Model(), DataLoader(range(5)))
    trainer.save_checkpoint("a.ckpt")
    make_trainer(max_epochs=2).fit(resumed, DataLoader(range(5)), ckpt_path="a.ckpt")
    assert resumed.seen[0] == (1, 0)


def test_a_checkpoint_is_read_after_setup_and_before_the_optimizers_and_the_loops():
    calls = []

    class Data(pl.LightningDataModule):
        def setup(self, stage):
            calls.append("setup")

        def state_dict(self):
            return {"any": 1}

        def load_state_dict(self, state_dict):
            assert self.trainer._checkpoint_connector._loaded_checkpoint["global_step"] == 1
            calls.append(f"load at step {self.trainer.global_step}")

        def train_dataloader(self):
            return DataLoader(range(5))

    class Optimizing(Model):
        def configure_optimizers(self):
            calls.append("optimizers")
            return super().configure_optimizers()

    trainer = make_trainer(max_steps=1)
    trainer.fit(Model(), Data())
    trainer.save_checkpoint("a.ckpt")
    calls.clear()
    make_trainer(max_steps=2).fit(Optimizing(), Data(), ckpt_path="a.ckpt")
    assert calls == ["setup", "load at step 0", "optimizers"]


@pytest.mark.parametrize("estimates", [False, True])
def test_a_loader_is_not_restored_once_the_steps_have_been_estimated(estimates):
    loaded = []

    class Stateful(DataLoader):
        def state_dict(self):
            return {"any": 1}

        def load_state_dict(self, state_dict):
            loaded.append(state_dict)

    class Estimating(Model):
        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    trainer = make_trainer(max_steps=1)
    trainer.fit(Model(), Stateful(range(5)))
    trainer.save_checkpoint("a.ckpt")
    make_trainer(max_steps=2, max_epochs=2).fit(Estimating(), Stateful(range(5)), ckpt_path="a.ckpt")
    assert bool(loaded) != estimates


def test_a_loader_with_few_workers_draws_a_warning(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    with pytest.warns(UserWarning, match="does not have many workers"):
        make_trainer(max_steps=1).fit(Model(), DataLoader(range(5)))


def test_a_precision_cast_rebuilds_a_dict_without_its_attributes():
    class WithAttributes(dict):
        pass

    batch = WithAttributes(ids=torch.ones(1))
    batch.loss_scale = 2.0
    assert not hasattr(make_trainer(precision="64-true").precision_plugin.convert_input(batch), "loss_scale")


def test_a_second_fit_starts_a_new_epoch_with_a_new_optimizer():
    trainer, model = make_trainer(max_steps=2), Model()
    trainer.fit(model, DataLoader(range(5)))
    (first,) = trainer.optimizers
    trainer.fit_loop.epoch_loop.max_steps = 3
    trainer.fit(model, DataLoader(range(5)))
    assert model.seen == [(0, 0), (0, 1), (1, 0)]
    assert trainer.optimizers[0] is not first


def test_hyperparameters_are_not_logged_if_frozen_or_annotated_with_a_union_of_containers():
    with pytest.raises(ValueError, match="frozen dataclass"):
        save_hparams_to_yaml("./a.yaml", {"a": make_dataclass("Frozen", [("size", int)], frozen=True)(1)})
    with pytest.raises(ValueError, match="Unions of containers"):
        save_hparams_to_yaml("./a.yaml", {"a": make_dataclass("Either", [("size", int | list[int])])(1)})
