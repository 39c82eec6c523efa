"""What a release stored must open in every later one. Never remake these fixtures: add a folder for a new version."""

import json
import shutil
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_text_buckets import ClassificationDataModule, LengthBatchSampler, MaxTokens
from lightning_text_buckets.datamodules import feeds
from tests.cli.running import ltb
from tests.ranks import make_trainer, on_ranks
from tests.releases import cases
from tests.toys import Toy, rows_in

pytestmark = pytest.mark.parametrize("stored", sorted(cases.FIXTURES.glob("v*")), ids=lambda folder: folder.name)


def expected(stored, name, file="expected.json"):
    return json.loads((stored / file).read_text())[name]


def module(stored, streaming=False):
    ready = {"tokenizer": stored / "vocabulary.json", "classes": list("abc"), "buffer_size": 16} if streaming else {}
    return ClassificationDataModule(stored / "train.csv", batching=MaxTokens(48), streaming=streaming, **ready)


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # These come from Lightning itself, whatever the checkpoint holds.
        for message in ".*LeafSpec", ".*available but not used", ".*Using `DistributedSampler`":
            warnings.filterwarnings("ignore", message)
        yield


def every_batch(world_size):
    """Only a stream that a release began is still read by all ranks alike."""
    feeds.Stream = partial(feeds.Stream, sharded=world_size == 1)
    return cases.every_batch()


@pytest.mark.ranks
@pytest.mark.parametrize("world_size", [1, 3])
def test_every_batch_is_that_of_the_release(stored, world_size):
    recorded = expected(stored, str(world_size), "batches.json")
    for ours, theirs in zip(on_ranks(world_size, every_batch, world_size), recorded, strict=True):
        changed = {name.partition(",")[0] for name in ours.keys() | theirs.keys() if ours[name] != theirs[name]}
        assert changed == {"multilabel", "held out of a mix"}  # a new run holds their repeated texts out together


def test_a_large_stream_is_cut_into_the_blocks_of_the_release(stored):
    assert cases.large_streams() == expected(stored, "large", "batches.json")


def resume(name, checkpoint):
    reordered = pytest.warns(UserWarning, match="taken in that order .* as in the checkpoint")
    with reordered if name == "class_label_reordered" else no_warning():
        return cases.train(name, checkpoint)


@pytest.mark.ranks
@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_checkpoint_resumes_at_the_very_next_batch(stored, name):
    steps = expected(stored, name, "resumed.json")
    assert on_ranks(len(steps), resume, name, stored / f"{name}.ckpt") == steps


def test_a_run_of_the_command_resumes_and_predicts(stored):
    recorded, checkpoint = expected(stored, "command", "resumed.json"), f"ckpt_path={stored / 'command.ckpt'}"
    shutil.copy(cases.file("large.csv"), "large.csv")
    with no_warning():
        ltb("train", checkpoint, "trainer.max_steps=-1", cases.NOTE_STEPS)
        ltb("predict", checkpoint, "data.predict=large.csv", "output=labels.txt")
    assert cases.Steps.taken == recorded["steps"]
    assert Path("labels.txt").read_text().split() == list(recorded["predictions"])


@pytest.mark.parametrize("name", ["indexed", "streamed"])
def test_training_resumes(stored, name):
    model, data = Toy(), module(stored, streaming=name == "streamed")
    with no_warning():
        make_trainer(max_epochs=1).fit(model, data, ckpt_path=stored / f"{name}.ckpt", weights_only=True)
    assert rows_in([*model.batches, expected(stored, name)]) == list(range(30))


def test_the_vocabulary_and_the_classes_come_back(stored):
    state = torch.load(stored / "indexed.ckpt", weights_only=True)["ClassificationDataModule"]
    restored = ClassificationDataModule()
    restored.load_state_dict(state)
    assert restored.classes == ["a", "b", "c"]
    for data in restored, module(stored, streaming=True):
        assert data.tokenizers["text"].encode("w1 w2 unseen") == expected(stored, "ids")


def test_the_states_of_a_loader_and_a_sampler_load(stored):
    loader, sampler = module(stored).train_dataloader(), LengthBatchSampler(range(1, 31), MaxTokens(48))
    for name, stateful in ("loader", loader), ("sampler", sampler):
        saved = expected(stored, name)
        with no_warning():
            stateful.load_state_dict(saved["state"])
        assert rows_in(stateful) == sorted(set(range(30)) - set(saved["seen"]))


def test_arguments_that_were_saved_as_hyperparameters_come_back(stored):
    saved = torch.load(stored / "hyperparameters.pt", weights_only=False)
    assert saved["arguments"] == cases.arguments()
    assert saved["tokenizer"].encode("w1 w2 unseen") == expected(stored, "ids")
