"""examples/masked_lm.py: a task and an objective from outside the package get all that the built-in ones do."""

import ast
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

import lightning_text_buckets as ltb
from lightning_text_buckets import MaxTokens, Objective, OrderedPredictions, Packed, TextDataModule
from lightning_text_buckets.models import TextModel
from tests.cli import running
from tests.models.cases import make_data
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer, on_ranks
from tests.toys import sentences, write_csv

transformers = pytest.importorskip("transformers")
from examples import masked_lm  # noqa: E402
from lightning_text_buckets.models.huggingface import HuggingFaceModel, objective_of  # noqa: E402

ROWS = [{"text": text} for text in sentences(30, longest=14)]


@pytest.fixture(autouse=True)
def _bert():
    torch.manual_seed(0)
    masked_lm.save_small_bert("bert", [f"w{word}" for word in range(40)])


def masked(batching=None, share=0.3, **options):
    task = masked_lm.MaskedLM(share=share)
    return TextDataModule(task, ROWS, ROWS, ROWS, tokenizer="bert", batching=batching or MaxTokens(64), **options)


def masks_by_row(loader, epoch=0):
    loader.sampler.set_epoch(epoch)
    found = {}
    for batch in loader:
        ids, labels = (batch.unpack(batch[key]) for key in ("input_ids", "labels"))
        for at, (row, length) in enumerate(zip(batch.indices.tolist(), batch.lengths["text"], strict=False)):
            found[row] = ids[at, :length].tolist(), labels[at, :length].tolist()
    return found


def test_the_example_imports_only_public_names():
    nodes = list(ast.walk(ast.parse(Path(masked_lm.__file__).read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and "buckets" in node.module}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "ltb"}
    assert modules == {"lightning_text_buckets.models"}
    assert used <= set(ltb.__all__)


def test_masks_follow_the_seed_the_epoch_and_the_row_alone():
    first = masks_by_row(masked().train_dataloader())
    assert masks_by_row(masked(Packed(128, width=32)).train_dataloader()) == first
    for other in masks_by_row(masked().train_dataloader(), 1), masks_by_row(masked(seed=1).train_dataloader()):
        assert sum(other[row] != first[row] for row in first) > 20
    assert all(labels[0] == labels[-1] == -100 < max(labels) for _, labels in first.values())


def test_the_cache_serves_the_same_task_and_no_other():
    def entries(**options):
        masked(cache_dir="cache", **options).train_dataloader()
        return {file: file.stat().st_ino for file in Path("cache").rglob("*") if file.is_file()}

    first = entries()
    assert entries() == first != {}
    assert entries(share=0.5).keys() > first.keys()


def test_the_loss_is_that_of_transformers_padded_or_packed():
    (padded,), (packed,) = (masked(each).train_dataloader() for each in (MaxTokens(4096), Packed(4096, width=32)))
    model = HuggingFaceModel.from_data(masked(), "bert").eval()
    expected = transformers.BertForMaskedLM.from_pretrained("bert")(**padded).loss
    for batch in padded, packed:
        torch.testing.assert_close(model.summed_loss(batch) / batch.total_weight, expected)


def train_and_test(**options):
    data = masked(Packed(64, width=32))
    model = HuggingFaceModel.from_data(data, "bert", lr=0.01)
    (before,) = make_trainer().test(model, data, verbose=False)
    make_trainer(max_epochs=2, limit_val_batches=0).fit(model, data)
    return before, float(sum(weights.sum() for weights in model.parameters()))


@pytest.mark.ranks
def test_two_ranks_train_one_model_and_give_the_metrics_of_one():
    expected, _ = train_and_test()
    first, second = on_ranks(2, train_and_test)
    assert first == second
    assert first[0] == pytest.approx(expected)
    assert expected.keys() == {"test/loss", "test/accuracy"}


def test_a_resume_within_an_epoch_is_exact():
    def fit(ckpt_path=None, callbacks=()):
        torch.manual_seed(len(callbacks))
        data = masked()
        model = HuggingFaceModel.from_data(data, "bert", lr=0.01)
        trainer = make_trainer(max_epochs=3, limit_val_batches=0, callbacks=[*callbacks], enable_checkpointing=True)
        trainer.fit(model, data, ckpt_path=ckpt_path, weights_only=True)
        return model.state_dict()

    whole = fit(callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=7, save_top_k=-1)])
    torch.testing.assert_close(fit("step=7.ckpt"), whole, rtol=0, atol=0)


def test_the_commands_train_test_predict_and_export_it():
    write_csv("rows.csv", ROWS)
    Path("conf/data").mkdir(parents=True)
    task = {"_target_": "examples.masked_lm.MaskedLM", "share": 0.3}
    splits = {"train": "rows.csv", "val": None, "test": "rows.csv", "predict": None}
    config = {"_target_": "lightning_text_buckets.TextDataModule", "task": task, "tokenizer": "${tokenizer}", **splits}
    Path("conf/data/masked.yaml").write_text(json.dumps(config))
    own = "--config-dir=conf", "data=masked", "model=huggingface", "model.name=bert"
    running.ltb("train", *own, "trainer=cpu", "trainer.max_epochs=1", "model.lr=0.01", "hydra.run.dir=run")
    saved = "ckpt_path=run/last.ckpt", running.TRUSTED
    running.ltb("test", *saved, "hydra.run.dir=tested")
    assert running.metrics_in("tested")["test/loss"] == pytest.approx(running.metrics_in("run")["test/loss"])
    running.ltb("predict", *saved, "data.predict=rows.csv", "output=filled.txt")
    assert len(Path("filled.txt").read_text().splitlines()) == len(ROWS)

    assert objective_of("run/model").describe() == masked_lm.FillMasks().describe()
    row = transformers.AutoTokenizer.from_pretrained("run/model")("w1 [MASK] w3", return_tensors="pt")
    exported = transformers.AutoModelForMaskedLM.from_pretrained("run/model")
    loaded = HuggingFaceModel.load_from_checkpoint("run/last.ckpt", weights_only=True).eval()
    torch.testing.assert_close(exported(**row).logits, loaded(**row))


@dataclass(frozen=True)
class Weighed(Objective):
    logits_per, head, auto_class = "row", "class", "AutoModelForSequenceClassification"
    scale: float = 1.0

    def loss(self, net, batch):
        return self.scale * super().loss(net, batch)


class BagOfWords(nn.Linear):
    calls = 0

    def forward(self, input_ids, attention_mask, **_):
        self.calls += 1
        return super().forward((nn.functional.one_hot(input_ids, 50) * attention_mask[..., None]).sum(1).float())


def test_any_network_learns_any_objective_and_runs_once_for_a_batch():
    data, gatherer = make_data("classes", batching=MaxTokens(64)), OrderedPredictions()
    model, trainer = (
        TextModel(BagOfWords(50, 3), Weighed(2.0), lr=0.1),
        make_trainer(max_epochs=9, callbacks=[gatherer]),
    )
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    loaded = TextModel.load_from_checkpoint("model.ckpt", net=BagOfWords(50, 3), weights_only=True)
    assert (loaded.objective, loaded.classes) == (Weighed(2.0), data.classes)
    (found,) = trainer.test(loaded, data, verbose=False)
    assert loaded.net.calls == len(data.test_dataloader())
    (plain,) = trainer.test(TextModel(model.net, data.objective()), data, verbose=False)
    assert found["test/loss"] == pytest.approx(2 * plain["test/loss"])
    assert plain["test/accuracy"] > 0.7


def test_from_data_hands_an_objective_its_options():
    data = make_data("classes", tokenizer="bert")
    assert HuggingFaceModel.from_data(data, "bert", objective="Weighed", scale=3).objective == Weighed(3)


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("bert", {"head": "abc"}, "multiclass"),
        ("bert", {"head": "abc", "problem_type": "multi_label_classification"}, "multilabel"),
        ("bert", {"head": "a"}, "regression"),
        ("bart", {}, "seq2seq"),
        ("gpt2", {"causal": True}, "causal_lm"),
    ],
)
def test_a_downloads_config_tells_its_objective(family, options, expected):
    assert objective_of(save_tiny(family, **options)).name == expected


def test_a_checkpoint_imports_no_objective():
    for name in "this.Objective", ["a list"]:
        with pytest.raises(ValueError, match="import the module that defines it first"):
            Objective.of({"name": name})
    assert "this" not in sys.modules
