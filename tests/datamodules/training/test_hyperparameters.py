"""What we export can be an argument of a class that calls `save_hyperparameters()`."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning.loggers import CSVLogger

import lightning_text_buckets as ltb
from tests.ranks import make_trainer
from tests.releases import cases
from tests.toys import Toy, labelled

ARGUMENTS = [
    ltb.MaxTokens(64, per_field={"text": 32}),
    ltb.Buckets(boundaries=[4, 9], batch_size=3),
    ltb.SortedPool(4),
    ltb.FixedSize(4),
    ltb.Packed(64, width=[32]),
    ltb.Template("a {text}"),
    ltb.CorpusFile("a.csv", header=True),
    ltb.Mix({"a": ltb.CorpusFile("a.csv"), "b": ["b.csv"]}, weights=[1, 2]),
    ltb.NamedSets({"a": [{"text": "a"}]}),
    ltb.Field(1, start=["<s>"]),
    ltb.WordVocab(2),
    ltb.CharVocab(),
    ltb.SentencePiece(vocab_size=99),
    ltb.TokenIds(9),
]

OF_TASKS = [
    "Task",
    "Objective",
    "Context",
    "Labels",
    "Wanted",
    "ExampleTable",
    "Tokens",
    "PerToken",
    "PerRow",
    "Derived",
    "Windows",
]


class Data(ltb.ClassificationDataModule):
    def __init__(self, batching, argument=None):
        super().__init__(labelled(20), batching=batching)
        self.save_hyperparameters()


class Model(Toy):
    def __init__(self, argument):
        super().__init__()
        self.save_hyperparameters()


def fit_and_read_log(model, data):
    logger = CSVLogger(".")
    trainer = make_trainer(max_steps=1, logger=logger)
    trainer.fit(model, data)
    trainer.save_checkpoint("a.ckpt")
    return Path(logger.log_dir, "hparams.yaml").read_text()


def test_every_exported_argument_is_tried():
    exported = {getattr(ltb, name) for name in ltb.__all__ if name not in OF_TASKS}
    assert set(filter(dataclasses.is_dataclass, exported)) - {ltb.Batch, ltb.Report} == set(map(type, ARGUMENTS))


@pytest.mark.parametrize("argument", ARGUMENTS, ids=lambda argument: type(argument).__name__)
def test_an_argument_is_logged_and_comes_back_with_weights_only(argument):
    logged = yaml.safe_load(fit_and_read_log(Model(argument), Data(ltb.MaxTokens(64), argument)))
    assert logged["batching"]["max_tokens"] == 64
    assert list(logged["argument"]) == [field.name for field in dataclasses.fields(argument)]
    assert Model.load_from_checkpoint("a.ckpt", weights_only=True).hparams.argument == argument
    data = Data.load_from_checkpoint("a.ckpt", weights_only=True)
    assert (data.batching, data.hparams.argument) == (ltb.MaxTokens(64), argument)
    make_trainer(max_steps=2).fit(Model(argument), Data(ltb.MaxTokens(64)), ckpt_path="a.ckpt", weights_only=True)


@dataclasses.dataclass(frozen=True)
class InParts(ltb.BatchingPolicy):
    parts: int

    def group(self, lengths, rng):
        return np.array_split(np.arange(len(lengths)), self.parts)


def test_a_frozen_policy_of_the_users_is_logged():
    assert "parts: 3" in fit_and_read_log(Toy(), Data(InParts(3)))


def test_policies_stay_immutable_and_hashable():
    policy = ltb.MaxTokens(64)
    for name in "max_tokens", "shuffle", "new":
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(policy, name, 7)
    assert {policy, dataclasses.replace(ltb.MaxTokens(9), max_tokens=64)} == {ltb.MaxTokens(64)}


def test_the_arguments_in_a_checkpoint_of_the_release_need_no_trust():
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(cases.FIXTURES / "v1" / "hyperparameters.pt")
    assert {name.split(".")[-1] for name in unsafe}.isdisjoint(ltb.__all__)


def test_a_policy_comes_back_in_a_program_with_only_the_sampler():
    torch.save(ltb.MaxTokens(64), "a.pt")
    program = "from lightning_text_buckets import LengthBatchSampler; import torch; torch.load('a.pt')"
    subprocess.run([sys.executable, "-c", program], check=True)
