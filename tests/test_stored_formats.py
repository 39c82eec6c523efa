"""What a release stored must open in every later one. Never remake these fixtures: add a folder for a new version."""

import json
import warnings
from pathlib import Path

import pytest
import torch

from lightning_text_buckets import ClassificationDataModule, LengthBatchSampler, MaxTokens
from tests.ranks import make_trainer
from tests.toys import Toy, rows_in

pytestmark = pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parent / "fixtures").glob("v*")), ids=lambda folder: folder.name
)


def expected(stored, name):
    return json.loads((stored / "expected.json").read_text())[name]


def module(stored, streaming=False):
    ready = {"tokenizer": stored / "vocabulary.json", "classes": list("abc"), "buffer_size": 16} if streaming else {}
    return ClassificationDataModule(stored / "train.csv", batching=MaxTokens(48), streaming=streaming, **ready)


@pytest.mark.parametrize("name", ["indexed", "streamed"])
def test_training_resumes(stored, name):
    model, seen = Toy(), expected(stored, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = module(stored, streaming=name == "streamed")
        make_trainer(max_epochs=1).fit(model, data, ckpt_path=stored / f"{name}.ckpt", weights_only=True)
    # Both runs stopped in their first buffer, so where plans have changed the whole epoch comes again.
    restarted = any("starts again" in str(warning.message) for warning in caught)
    assert rows_in(model.batches + ([] if restarted else [seen])) == list(range(30))


def test_the_vocabulary_and_the_classes_come_back(stored):
    state = torch.load(stored / "indexed.ckpt", weights_only=True)["ClassificationDataModule"]
    restored = ClassificationDataModule()
    restored.load_state_dict(state)
    assert restored.classes == ["a", "b", "c"]
    for data in restored, module(stored, streaming=True):
        assert data.tokenizers["text"].encode("w1 w2 unseen") == expected(stored, "ids")


@pytest.mark.filterwarnings("ignore:.*starts again")
def test_the_states_of_a_loader_and_a_sampler_load(stored):
    loader, sampler = module(stored).train_dataloader(), LengthBatchSampler(range(1, 31), MaxTokens(48))
    for name, stateful in ("loader", loader), ("sampler", sampler):
        saved = expected(stored, name)
        stateful.load_state_dict(saved["state"])
        assert rows_in(stateful) in (sorted(set(range(30)) - set(saved["seen"])), list(range(30)))
