"""Neither the cache nor a resume is served ids that mean something else."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf

from lightning_text_buckets import ClassificationDataModule, MaxTokens, TokenIds, WordVocab
from lightning_text_buckets.models import TransformerClassifier
from lightning_text_buckets.tokens.splitters import Words
from tests.ranks import make_trainer
from tests.releases import cases
from tests.tokens.helpers import tiny_definition, write_json
from tests.toys import Toy, labelled


def without_stop_words(text):
    stop_words = json.loads(Path("stop.json").read_text())
    return [word for word in text.split() if word not in stop_words]


FUNCTIONS = {
    "strings": without_stop_words,
    "ids": TokenIds(64, encode=lambda text: list(map(len, without_stop_words(text)))),
}


def module(rows, tokenizer, **options):
    return ClassificationDataModule(rows, tokenizer=tokenizer, **{"batching": MaxTokens(48)} | options)


def checkpoint(data):
    trainer = make_trainer(max_steps=1)
    trainer.fit(Toy(), data)
    trainer.save_checkpoint("a.ckpt")


def resume(data):
    make_trainer(max_steps=2).fit(Toy(), data, ckpt_path="a.ckpt")
    return data.tokenizers["text"]


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_the_cache_notices_a_file_that_changes_one_row_of_many(kind, monkeypatch):
    monkeypatch.setattr("lightning_text_buckets.prepare.samples._MOST_ROWS", 4)
    rows = [{"text": "a b rare" if row == 37 else "a b", "label": row % 2} for row in range(50)]
    counts = []
    for stop_words in "[]", '["rare"]':
        Path("stop.json").write_text(stop_words)
        counts.append(sum(batch["attention_mask"].sum() for batch in module(rows, FUNCTIONS[kind]).train_dataloader()))
    assert counts[0] - counts[1] == 1


def test_a_warm_run_calls_a_function_on_a_sample_alone(monkeypatch):
    monkeypatch.setattr("lightning_text_buckets.prepare.samples._MOST_ROWS", 4)
    calls = []
    for _ in "cold", "warm":
        calls.clear()
        module(labelled(200), lambda text: calls.append(text) or text.split()).setup()
    assert 0 < len(calls) < 30


@pytest.mark.parametrize(("kind", "streaming"), [("strings", False), ("ids", False), ("ids", True)])
def test_a_resume_takes_a_function_that_gives_the_same_tokens_and_no_other(kind, streaming):
    options = {"streaming": streaming, "classes": list("abc")}
    Path("stop.json").write_text("[]")
    checkpoint(module(labelled(30), FUNCTIONS[kind], **options))
    Path("stop.json").write_text('["absent"]')
    resume(module(labelled(30), FUNCTIONS[kind], **options))
    Path("stop.json").write_text('["w1"]')
    with pytest.raises(ValueError, match="have changed: the tokenizer of text"):
        resume(module(labelled(30), FUNCTIONS[kind], **options))


def test_a_checkpoint_that_knows_a_function_by_its_bytecode_refuses_other_tokens():
    data = cases.classification(tokenizer=lambda text: text.replace("w1 ", "w2 ").split(" "))
    with pytest.raises(ValueError, match="have changed: the tokenizer of text"):
        make_trainer(max_epochs=2).fit(cases.OneWeight(), data, ckpt_path=cases.FIXTURES / "v1/function.ckpt")


def test_a_resume_keeps_the_ids_of_a_model_whose_files_now_give_others(tmp_path):
    rows = [{"text": "A b c", "label": row % 2} for row in range(30)]
    write_json(tmp_path / "model/tokenizer.json", tiny_definition())
    config = {"tokenizer_class": "BertTokenizer", "mask_token": None}
    write_json(tmp_path / "model/tokenizer_config.json", config)
    checkpoint(module(rows, "model"))
    write_json(tmp_path / "model/tokenizer_config.json", config | {"do_lower_case": False})
    for tokenizer in "model", tmp_path / "model", hf.AutoTokenizer.from_pretrained("model"):
        data = module(rows, tokenizer)
        assert data.tokenizers["text"].encode("A") == [2, 8, 3]
        assert resume(data).encode("A") == [2, 4, 3]
        assert next(iter(data.train_dataloader()))["input_ids"][0, 1] == 4


def test_a_model_made_for_todays_vocabulary_resumes_with_one_that_had_no_white_space(monkeypatch):
    rows = [row | {"text": row["text"] + "\nw1  w2 "} for row in labelled(30)]

    def train(steps, checkpoint=None):
        torch.manual_seed(0)
        data = module(rows, None)
        model = TransformerClassifier.from_data(data, width=8, layers=1, heads=1, dropout=0)
        trainer = make_trainer(max_steps=steps)
        trainer.fit(model, data, ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{steps}.ckpt")
        return data.tokenizers["text"]

    with monkeypatch.context() as first_rule:
        first_rule.setattr("lightning_text_buckets.tokens.vocabulary.WordsAndGaps", Words)
        first_rule.setenv("LTB_CACHE_DIR", "first")
        saved = train(1)
    assert module(rows, None).vocab_size == saved.vocab_size + 3
    assert train(2, "1.ckpt").state() == saved.state()
    assert TransformerClassifier.load_from_checkpoint("2.ckpt").hparams.vocab_size == saved.vocab_size


def test_a_resume_refuses_a_vocabulary_with_other_options():
    checkpoint(module(labelled(30), WordVocab()))
    with pytest.raises(ValueError, match="have changed: the tokenizer of text"):
        resume(module(labelled(30), WordVocab(max_size=35)))
