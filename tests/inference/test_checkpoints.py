"""A checkpoint is all that `Predictor` needs, and it predicts as a Trainer does with the DataModule of training."""

import json
import logging
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_text_buckets import (
    CausalLMDataModule,
    ClassificationDataModule,
    Field,
    MaxTokens,
    OrderedPredictions,
    Predictor,
    Seq2SeqDataModule,
    Template,
    TokenClassificationDataModule,
)
from lightning_text_buckets.models import (
    TransformerClassifier,
    TransformerDecoder,
    TransformerSeq2Seq,
    TransformerTagger,
)
from tests.ranks import make_trainer
from tests.releases import cases_7d2ede9
from tests.toys import Toy, sentences

TEXTS = sentences(24, longest=12)
ROWS = [
    {
        "body": text,
        "title": TEXTS[-row],
        "kind": "abc"[row % 3],
        "score": row / 7,
        "tags": ["O" if int(word[1:]) % 2 else "B-X" for word in text.split()],
    }
    for row, text in enumerate(TEXTS)
]
WRITES = {"max_new_tokens": 3, "lr": 0.03}
CASES = {
    "pair": (ClassificationDataModule, {"text": ["title", "body"], "label": "kind"}, TransformerClassifier, {}),
    "multilabel": (
        ClassificationDataModule,
        {"text": "body", "label": "kind", "task": "multilabel", "truncation_side": "left"},
        TransformerClassifier,
        {},
    ),
    "regression": (
        ClassificationDataModule,
        {"text": Template("w1 {body} ${{x}}"), "label": "score", "task": "regression"},
        TransformerClassifier,
        {},
    ),
    "tagging": (TokenClassificationDataModule, {"words": "body"}, TransformerTagger, {}),
    "seq2seq": (
        Seq2SeqDataModule,
        {"source": Field(Template("w2 {body}"), reverse=True), "target": "body"},
        TransformerSeq2Seq,
        WRITES,
    ),
    "completions": (CausalLMDataModule, {"prompt": "body", "completion": "title"}, TransformerDecoder, WRITES),
}


def train(data, model, scores=False):
    """Save `model.ckpt`, and return what a Trainer predicts."""
    gatherer = OrderedPredictions(scores=scores)
    trainer = make_trainer(max_steps=4, max_epochs=4, callbacks=[gatherer])
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    trainer.predict(model, data)
    return gatherer


def train_case(name, **options):
    kind, columns, model, model_options = CASES[name]
    data = kind(ROWS, predict=ROWS, max_length=8, **columns)
    torch.manual_seed(0)
    return train(data, model.from_data(data, width=8, layers=1, **model_options), **options)


def edit_checkpoint(edit):
    checkpoint = torch.load("model.ckpt", weights_only=True)
    edit(checkpoint)
    torch.save(checkpoint, "model.ckpt")


@pytest.mark.parametrize("name", CASES)
def test_it_predicts_as_the_trainer_does_quietly_and_writes_nothing(name, tmp_path, capfd):
    expected = train_case(name).predictions
    shutil.rmtree(tmp_path / "ltb-cache")
    capfd.readouterr()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        predictor = Predictor.from_checkpoint("model.ckpt", batching=MaxTokens(32))
        rows = [(row["title"], row["body"]) for row in ROWS] if name == "pair" else TEXTS
        same = pytest.approx(expected, abs=1e-5) if name == "regression" else expected
        for given in rows, iter(rows), ROWS, pd.DataFrame(ROWS), [*ROWS[:5], *rows[5:]]:
            assert predictor.predict(given) == same
    assert len(set(map(str, expected))) > 1
    assert predictor.predict([]) == []
    assert capfd.readouterr() == ("", "")
    assert [path.name for path in tmp_path.iterdir()] == ["model.ckpt"]


def test_scores_come_on_request_and_a_row_that_is_cut_is_reported(caplog):
    expected = train_case("multilabel", scores=True)
    predictor = Predictor.from_checkpoint("model.ckpt")
    found = predictor.predict(TEXTS, scores=True)
    assert [row["prediction"] for row in found] == expected.predictions == predictor.predict(TEXTS)
    assert [row["scores"]["b"] for row in found] == pytest.approx(expected.scores["b"], abs=1e-5)
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        assert len(predictor.predict(["model.ckpt", "w1"])) == 2
        assert not caplog.text
        assert len(predictor.predict(["w1 " * 20, "", " "])) == 3
    assert "truncated to 8 tokens" in caplog.text


def test_a_text_that_was_read_by_position_needs_no_position():
    rows = [(row["kind"], row["body"]) for row in ROWS]
    data = ClassificationDataModule(rows, predict=rows, text=1, label=0)
    expected = train(data, TransformerClassifier.from_data(data, width=8)).predictions
    predictor = Predictor.from_checkpoint("model.ckpt")
    assert predictor.predict(TEXTS) == predictor.predict([{"text": text, "id": "w1"} for text in TEXTS]) == expected
    with pytest.raises(ValueError, match="Row 0"):
        predictor.predict([{"body": "w1", "id": "w2"}])


def test_rows_and_options_that_do_not_fit_are_refused():
    train_case("pair")
    predictor = Predictor.from_checkpoint("model.ckpt")
    with pytest.raises(ValueError, match=r"Row 1 is 'w1', but the model reads the columns \['title', 'body'\]"):
        predictor.predict([("w1", "w2"), "w1"])
    with pytest.raises(TypeError, match="a list of rows"):
        predictor.predict("w1")
    train_case("seq2seq")
    with pytest.raises(ValueError, match="scores are the probabilities of classes"):
        Predictor.from_checkpoint("model.ckpt").predict(["w1"], scores=True)
    with pytest.raises(ValueError, match="the Template of source"):
        Predictor.from_checkpoint("model.ckpt", source="text")
    with pytest.raises(FileNotFoundError):
        Predictor.from_checkpoint("run/last.ckpt")
    with pytest.raises(ValueError, match=r"pass its last\.ckpt"):
        Predictor.from_checkpoint(".")


class Reversed(TransformerClassifier):
    def logits_for(self, batch):
        return -super().logits_for(batch)


def test_a_class_that_a_checkpoint_names_is_imported_only_with_trust():
    data = ClassificationDataModule(ROWS, predict=ROWS, text="body", label="kind")
    expected = train(data, Reversed.from_data(data, width=8)).predictions
    edit_checkpoint(lambda checkpoint: checkpoint["hyper_parameters"].update(_instantiator="no_such_module.run"))
    with pytest.raises(ValueError, match=r"a model of your own.*Reversed.*model="):
        Predictor.from_checkpoint("model.ckpt")
    for options in {"model": Reversed}, {"model": Reversed.from_data(data, width=8)}, {"trust_checkpoint": True}:
        assert Predictor.from_checkpoint("model.ckpt", **options).predict(TEXTS) == expected


def test_a_checkpoint_chooses_no_file_and_no_folder():
    expected = train_case("tagging").predictions
    places = {"cache_dir": "theirs", "train": "secret.conll", "tokenizer": "their/tokenizer"}
    edit_checkpoint(lambda checkpoint: checkpoint["TokenClassificationDataModule"]["arguments"].update(places))
    predictor = Predictor.from_checkpoint("model.ckpt")
    assert predictor.predict([text.split() for text in TEXTS]) == expected
    assert not predictor.data.has_split("train")
    assert not Path("theirs").exists()


class Counter(Toy):
    def training_step(self, batch, batch_idx):
        return self.head.bias.sum()

    def predict_step(self, batch, batch_idx):
        return batch.sum(1).float()


def test_functions_of_the_datamodule_are_asked_for():
    functions = {"tokenizer": str.split, "transform": lambda batch: batch["input_ids"]}
    data = ClassificationDataModule(ROWS, predict=ROWS, text="body", label="kind", **functions)
    expected = train(data, Counter()).predictions
    for missing in functions:
        with pytest.raises(ValueError, match=f"Pass {missing}="):
            Predictor.from_checkpoint(
                "model.ckpt", model=Counter, **{k: v for k, v in functions.items() if k != missing}
            )
    assert Predictor.from_checkpoint("model.ckpt", model=Counter, **functions).predict(TEXTS) == expected


@pytest.mark.parametrize("name", cases_7d2ede9.COMMANDS)
def test_a_checkpoint_of_the_last_release_predicts_what_it_did(name):
    recorded = json.loads((cases_7d2ede9.STORED / "resumed.json").read_text())[name]["predictions"]
    cases_7d2ede9.write_files()
    texts = [json.loads(line)["text"] for line in Path("rows.jsonl").read_text(encoding="utf-8").splitlines()[:20]]
    shutil.rmtree("tiny-llama", ignore_errors=True)
    shutil.copy(cases_7d2ede9.STORED / f"{name}.ckpt", "model.ckpt")
    for trainer in "ltb-train", "plain":
        options = {}
        if trainer == "plain" and "ClassificationDataModule" in torch.load("model.ckpt", weights_only=True):
            with pytest.raises(ValueError, match="one text or a pair"):
                Predictor.from_checkpoint("model.ckpt")
            options = {"text": "text"}
        found = Predictor.from_checkpoint("model.ckpt", **options).predict(texts)
        assert [" ".join(each if isinstance(each, list) else each.splitlines()) for each in found] == recorded
        edit_checkpoint(lambda checkpoint: checkpoint.pop("ltb_config", None))


def test_a_checkpoint_of_the_first_release_predicts():
    predictor = Predictor.from_checkpoint(cases_7d2ede9.STORED.with_name("v1") / "command.ckpt")
    (found,) = predictor.predict(["w1 w2"], scores=True)
    assert list(found["scores"]) == ["a", "b", "c"]
    assert found["prediction"] == max("abc", key=found["scores"].get)
