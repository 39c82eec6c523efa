"""What `save_pretrained` writes gives, in transformers' pipelines, what the model gave here."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from lightning_text_buckets import OrderedPredictions, TokenClassificationDataModule, models
from tests.models.cases import make_data, make_model
from tests.models.pretrained import save_tiny, tiny_tokenizer
from tests.ranks import make_trainer

transformers = pytest.importorskip("transformers")
CASES = [("classes", "bert"), ("classes", "gpt2"), ("tags", "bert"), ("seq2seq", "t5"), ("causal", "gpt2")]


def through_transformers(task, rows):
    if task == "classes":
        return [
            each["label"] for each in transformers.pipeline("text-classification", "model")([r["text"] for r in rows])
        ]
    if task == "tags":
        tagger = transformers.pipeline("token-classification", "model", ignore_labels=[])
        return [[word["entity"] for word in tagger(row["words"])] for row in rows]
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    auto = transformers.AutoModelForCausalLM if task == "causal" else transformers.AutoModelForSeq2SeqLM
    net, texts = auto.from_pretrained("model"), []
    for row in rows:
        ids = tokenizer(row["source"], return_tensors="pt", add_special_tokens=task != "causal").input_ids
        written = net.generate(ids)[0, ids.shape[1] if task == "causal" else 0 :]
        texts.append(tokenizer.decode(written, skip_special_tokens=True))
    return texts


@pytest.mark.parametrize("lora", [None, {"r": 3}])
@pytest.mark.parametrize(("task", "family"), CASES)
def test_the_export_predicts_as_the_model_does(task, family, lora):
    data, gatherer = make_data(task, family, 8), OrderedPredictions()
    model = make_model(task, family, data, lora=lora, lr=0.05, max_new_tokens=4, num_beams=2)
    before = {name: weights.clone() for name, weights in model.net.named_parameters()}
    trainer = make_trainer(max_epochs=4, limit_val_batches=0, callbacks=[gatherer])
    trainer.fit(model, data)
    changed = [name for name, weights in model.net.named_parameters() if not torch.equal(weights, before[name])]
    if lora:
        head = {name for name in before if any(part in name for part in ("classifier", "score", "pooler"))}
        assert {name for name in changed if "lora_" not in name} == head
        assert len(changed) > len(head)

    trainer.save_checkpoint("model.ckpt")
    model = models.HuggingFaceModel.load_from_checkpoint("model.ckpt", weights_only=True)
    trainer.predict(model, data)
    model.save_pretrained("model")
    shutil.rmtree(f"tiny-{family}")
    assert Path("model/model.safetensors").exists()
    assert through_transformers(task, data.given_splits()["predict"]) == gatherer.predictions


@pytest.mark.network
@pytest.mark.parametrize("by_name", [True, False])
def test_a_taggers_exported_tokenizer_gives_the_first_word_its_space(by_name):
    tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    name = save_tiny("roberta", tokenizer=tokenizer, vocab_size=len(tokenizer))
    data = TokenClassificationDataModule(
        [{"words": "Paris is", "tags": "B-LOC O"}], tokenizer=name if by_name else tokenizer
    )
    models.HuggingFaceModel.from_data(data, name).save_pretrained("model")
    (batch,) = data.train_dataloader()
    assert [transformers.AutoTokenizer.from_pretrained("model")("Paris is").input_ids] == batch["input_ids"].tolist()


@pytest.mark.network
def test_added_tokens_are_trained_under_lora_and_exported():
    make_data("classes", "bert")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["new"])
    tokenizer.backend_tokenizer.save("tokenizer.json")
    data = make_data("classes", tokenizer="tokenizer.json", max_length=30)
    model = make_model("classes", "bert", data, lora=True)
    resumed = make_model("classes", "bert", data, lora=True, architecture=model.hparams.architecture)
    assert all(each.net.get_input_embeddings().weight.requires_grad for each in (model, resumed))
    model.save_pretrained("model")
    exported = transformers.AutoTokenizer.from_pretrained("model")
    assert (exported("w1 new").input_ids, exported.model_max_length) == (tokenizer("w1 new").input_ids, 30)


def test_a_pipeline_gives_several_labels_their_own_probabilities():
    data, gatherer = make_data("classes", "bert", 3, task="multilabel"), OrderedPredictions(scores=True)
    model = make_model("classes", "bert", data)
    make_trainer(callbacks=[gatherer]).predict(model, data)
    model.save_pretrained("model")
    found = transformers.pipeline("text-classification", "model")(data.given_splits()["predict"][0]["text"], top_k=None)
    expected = {name: scores[0] for name, scores in gatherer.scores.items()}
    assert {each["label"]: each["score"] for each in found} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_exported_tokenizer_cuts_a_long_text_as_training_did(side):
    data = make_data("classes", "bert", 8, max_length=4, truncation_side=side)
    make_model("classes", "bert", data).save_pretrained("model")
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained("model"), data.given_splits()["predict"]
    (batch,) = data.predict_dataloader()
    found = tokenizer([rows[row]["text"] for row in batch.indices], truncation=True, padding=True)
    assert found.input_ids == batch["input_ids"].tolist()


def test_an_export_without_its_tokenizer_is_refused():
    make_data("classes", "bert")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["new"])
    loaded = models.HuggingFaceModel(**make_model("classes", "bert", make_data("classes", tokenizer=tokenizer)).hparams)
    bare = models.HuggingFaceModel(save_tiny("roberta", tokenizer=False))
    for model, reason in (loaded, "added"), (bare, "neither"):
        with pytest.raises(ValueError, match=f"no tokenizer.*{reason}"):
            model.save_pretrained("model")
        assert not Path("model").exists()
    loaded.save_pretrained("model", tokenizer=tokenizer)
    assert "new" in transformers.AutoTokenizer.from_pretrained("model").get_vocab()
    bare.save_pretrained("model", tokenizer=False)
    assert sorted(file.name for file in Path("model").iterdir()) == ["config.json", "ltb.json", "model.safetensors"]


@pytest.mark.parametrize("others", [[], ["notes.txt"]])
def test_an_export_is_whole_or_as_it_was_and_spares_other_files(others, monkeypatch):
    model = make_model("classes", "bert", make_data("classes", "bert"))

    def fail_to_export():
        with monkeypatch.context() as patch:
            patch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", Mock(side_effect=OSError("full")))
            with pytest.raises(OSError, match="full"):
                model.save_pretrained("model")
        return {file.name: file.read_bytes() for file in Path().glob("model/*")}

    assert not fail_to_export()
    Path("model").mkdir()
    before = dict.fromkeys([*others, "config.json", "model-00001-of-00002.safetensors"], b"old")
    for name, content in before.items():
        Path("model", name).write_bytes(content)
    assert fail_to_export() == before
    model.save_pretrained("model")
    assert [file.name for file in Path("model").iterdir() if file.read_bytes() == b"old"] == others
    assert transformers.pipeline("text-classification", "model")("w1")


def test_a_loaded_model_exports_the_length_of_training():
    model = make_model("classes", "bert", make_data("classes", "bert", max_length=7, truncation_side="left"))
    models.HuggingFaceModel(**model.hparams).save_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    assert (tokenizer.model_max_length, tokenizer.truncation_side) == (7, "left")


def test_lora_with_no_options_is_lora():
    model = make_model("classes", "bert", make_data("classes", "bert"), lora={})
    assert not model.net.get_input_embeddings().weight.requires_grad
