"""A signal in the trial steps of a finder, under Lightning's own handlers."""

import os
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lightning_text_buckets import BudgetFinder, LRFinder
from tests.callbacks.learners import Learner, make_data, train
from tests.ranks import on_ranks

FINDERS = {
    "rate": lambda: LRFinder(start_lr=1e-3, num_steps=20, smoothing=0.08),
    "budget": lambda: BudgetFinder(search=True, limit=200),
}


class Told(Learner):
    """The last rank gets a signal in its third step."""

    def __init__(self, number=signal.SIGTERM):
        super().__init__(noisy=False)
        self.number, self.count = number, iter(range(1, 10**6)).__next__  # which no trial undoes

    def training_step(self, batch, batch_idx):
        if self.count() == 3 and self.global_rank == self.trainer.world_size - 1:
            signal.raise_signal(self.number)
        return super().training_step(batch, batch_idx)


def is_untrained(checkpoint):
    return torch.equal(torch.load(checkpoint)["state_dict"]["head.weight"], Learner().head.weight)


def stop_and_resume(folder):
    os.chdir(folder)
    heard = []
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        for name, finder in FINDERS.items():
            model, saver = Told(), pl.callbacks.OnExceptionCheckpoint(".", name)
            with pytest.raises(SIGTERMException):
                train(model, make_data(), finder(), saver, enable_checkpointing=True)
            assert model.count() == 4
            assert is_untrained(f"{name}.ckpt")
            resumed = train(Learner(noisy=False), make_data(), finder(), ckpt_path=f"{name}.ckpt")
            assert resumed["weights"] == train(Learner(noisy=False), make_data(), finder())["weights"]
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == 2 * [signal.SIGTERM]


def test_sigterm_ends_a_trial_after_its_step_and_the_resumed_run_is_as_an_unbroken_one(tmp_path):
    stop_and_resume(tmp_path)


@pytest.mark.ranks
def test_sigterm_to_one_rank_ends_the_trial_on_all(tmp_path):
    on_ranks(2, stop_and_resume, tmp_path, timeout=100)


def test_slurms_requeue_signal_saves_no_weights_of_the_sweep(monkeypatch):
    calls = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("pytorch_lightning.trainer.connectors.signal_connector.call", calls.append)
    with pytest.raises(SystemExit):
        train(Told(signal.SIGUSR1), make_data(), FINDERS["rate"](), plugins=SLURMEnvironment(), default_root_dir=".")
    assert calls == [["scontrol", "requeue", "7"]]
    assert is_untrained(*Path().glob("hpc_ckpt_*"))


def resume_into_a_signal(folder):
    os.chdir(folder)
    saver = pl.callbacks.OnExceptionCheckpoint(".", "last")
    train(Told(), make_data(), BudgetFinder(), saver, ckpt_path="last.ckpt", enable_checkpointing=True)
    return "it went on"


def test_sigterm_in_the_check_of_a_resumed_run_saves_nothing_over_its_checkpoint(tmp_path):
    model = Learner(noisy=False)
    train(model, make_data(), max_steps=2)
    model.trainer.save_checkpoint("last.ckpt")
    saved = Path("last.ckpt").read_bytes()
    assert on_ranks(1, resume_into_a_signal, tmp_path, may_die=True) == [None]
    assert Path("last.ckpt").read_bytes() == saved
