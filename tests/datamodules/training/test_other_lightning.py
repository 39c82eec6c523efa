"""A Lightning whose private state has changed gives an error, and never a run that is wrong in silence."""

import pytest
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.loops.progress import _BatchProgress

from lightning_text_buckets import ClassificationDataModule, MaxTokens
from lightning_text_buckets.datamodules import lightning_state
from tests.ranks import make_trainer
from tests.releases.cases import vocabulary
from tests.toys import Toy, labelled


def make_data(streaming):
    ready = {"tokenizer": vocabulary(), "classes": list("abc")}
    return ClassificationDataModule(labelled(60), batching=MaxTokens(48), streaming=streaming, **ready)


@pytest.fixture(params=[False, True], ids=["indexed", "streamed"])
def streaming(request):
    trainer = make_trainer(max_steps=3)
    trainer.fit(Toy(), make_data(request.param))
    trainer.save_checkpoint("a.ckpt")
    return request.param


def test_a_renamed_counter_is_named(streaming, monkeypatch):
    monkeypatch.setattr(_TrainingEpochLoop, "on_save_checkpoint", lambda loop: {"_steps": 0})
    with pytest.raises(RuntimeError, match=r"keeps no '_batches_that_stepped'.*Install Lightning 2\.6"):
        make_trainer(max_epochs=1).fit(Toy(), make_data(streaming), ckpt_path="a.ckpt")


def test_counters_that_were_not_taken_stop_the_run_before_its_first_step(streaming, monkeypatch):
    monkeypatch.setattr(_BatchProgress, "load_state_dict", lambda progress, state: None)
    model = Toy()
    with pytest.raises(RuntimeError, match=r"resumes at .*step=0.* not at .*step=3"):
        make_trainer(max_epochs=1).fit(model, make_data(streaming), ckpt_path="a.ckpt")
    assert not model.seen


def test_a_renamed_attribute_is_not_written_in_vain():
    trainer = make_trainer()
    del trainer.fit_loop.epoch_loop.val_loop._combined_loader
    with pytest.raises(RuntimeError, match=r"has no _EvaluationLoop\._combined_loader"):
        lightning_state.forget_loaders(trainer)
