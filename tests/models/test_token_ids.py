import shutil
from pathlib import Path

import pytest
import torch

from lightning_text_buckets import ClassificationDataModule, Field, Seq2SeqDataModule, TokenIds, WordVocab, models
from tests.cli.running import ltb
from tests.models.pretrained import VOCABULARY, save_tiny, tiny_tokenizer
from tests.ranks import make_trainer, on_ranks
from tests.toys import labelled, pairs, write_csv

transformers = pytest.importorskip("transformers")

PIECES = [(piece, 0.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", *(f"▁w{word}" for word in range(40))]]
LANGUAGES = {"mbart50": ("fr_XX", "de_DE"), "mbart": ("fr_XX", "de_DE"), "nllb": ("fra_Latn", "deu_Latn")}


def with_new_token():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["new"])
    return tokenizer


def save_multilingual(kind, **languages):
    if kind == "nllb":
        vocabulary = {piece: id_ for id_, piece in enumerate(["<s>", "<pad>", "</s>", "<unk>", *"▁w0123456789"])}
        tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[], **languages)
    elif kind == "mbart":
        codes = transformers.models.mbart.tokenization_mbart.FAIRSEQ_LANGUAGE_CODES
        tokenizer = transformers.MBartTokenizer(vocab=PIECES + [(code, 0.0) for code in codes], **languages)
    else:
        tokenizer = transformers.MBart50Tokenizer(vocab=PIECES, **languages)
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    return save_tiny("m2m_100" if kind == "nllb" else "mbart", tokenizer=tokenizer, vocab_size=len(tokenizer), **ids)


@pytest.mark.parametrize("other", ["counted", "two ids swapped", "fewer tokens"])
def test_another_tokenizer_is_refused_however_the_model_was_made(other):
    folder = save_tiny("bert")
    tokenizer = {
        "counted": WordVocab(),
        "two ids swapped": tiny_tokenizer([*VOCABULARY[:-2], *VOCABULARY[:-3:-1]]),
        "fewer tokens": tiny_tokenizer(VOCABULARY[:20]),
    }[other]
    data, trainer = ClassificationDataModule(labelled(9), tokenizer=folder), make_trainer(max_steps=1)
    trainer.fit(models.HuggingFaceModel.from_data(data, folder), data)
    trainer.save_checkpoint("model.ckpt")

    data = ClassificationDataModule(*[labelled(9)] * 4, tokenizer=tokenizer)
    with pytest.raises(ValueError, match=f"tokenizer='{folder}'"):
        models.HuggingFaceModel.from_data(data, folder)
    made = models.HuggingFaceModel(folder, num_classes=3)
    shutil.rmtree(folder)
    for model in made, models.HuggingFaceModel.load_from_checkpoint("model.ckpt"):
        for run in "fit", "validate", "test", "predict":
            with pytest.raises(ValueError, match="tokenizer="):
                getattr(make_trainer(max_steps=1), run)(model, data)


def test_the_targets_tokenizer_is_checked_too():
    folder = save_tiny("t5")
    data = Seq2SeqDataModule(pairs(9), tokenizer={"source": folder, "target": WordVocab()})
    with pytest.raises(ValueError, match=r"of the target.*tokenizer="):
        models.HuggingFaceModel.from_data(data, folder)


def test_the_models_ids_are_taken_in_any_form():
    folder = save_tiny("bert", vocab_size=64)
    rows = [{"text": [5, 6, 1], "label": "a"}, {"text": [7, 1], "label": "b"}]
    for train, tokenizer in [
        (labelled(9), tiny_tokenizer()),
        (labelled(9), tiny_tokenizer().backend_tokenizer),
        (labelled(9), lambda text: [5] * len(text)),
        (rows, TokenIds(len(VOCABULARY))),
        (rows, folder),
    ]:
        data = ClassificationDataModule(train, tokenizer=tokenizer)
        model = models.HuggingFaceModel.from_data(data, folder)
        make_trainer(max_steps=1).fit(model, data)
        assert model.net.config.vocab_size == 64


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "t5"])
def test_a_model_that_comes_without_a_tokenizer(family):
    folder = save_tiny(family, tokenizer=False)
    module, rows = (Seq2SeqDataModule, pairs(3)) if family == "t5" else (ClassificationDataModule, labelled(3))
    models.HuggingFaceModel.from_data(module(rows, tokenizer=tiny_tokenizer()), folder)
    with pytest.raises(ValueError, match=r"cannot be checked.*resize_token_embeddings"):
        models.HuggingFaceModel.from_data(module(rows, tokenizer=with_new_token()), folder)
    with pytest.raises(ValueError, match="tokenizer="):
        models.HuggingFaceModel.from_data(module(rows), folder)


@pytest.mark.parametrize("family", ["bert", "t5", "bart"])
@pytest.mark.parametrize("by_constructor", [False, True])
def test_added_tokens_get_embeddings_that_are_trained_and_saved(family, by_constructor):
    folder = save_tiny(family)
    rows = [{"text": "w1 new", "label": label, "source": "w1 new", "target": "new"} for label in "ab"]
    module, task = (ClassificationDataModule, "multiclass") if family == "bert" else (Seq2SeqDataModule, "seq2seq")
    data, options = module(rows, test=rows, tokenizer=with_new_token()), {"max_new_tokens": 2, "lr": 0.1}
    model = models.HuggingFaceModel(folder, task=task, **options)
    model = model if by_constructor else models.HuggingFaceModel.from_data(data, folder, **options)
    make_trainer().test(model, data, verbose=False)
    before = model.net.get_input_embeddings().weight[len(VOCABULARY)].clone()
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, data)
    assert not torch.allclose(model.net.get_input_embeddings().weight[len(VOCABULARY)], before, atol=0.01)

    trainer.save_checkpoint("model.ckpt")
    expected = make_trainer().test(model, data, verbose=False)
    fresh = models.HuggingFaceModel(folder, task=task, **options)
    shutil.rmtree(folder)
    for again, path in (fresh, "model.ckpt"), (models.HuggingFaceModel.load_from_checkpoint("model.ckpt"), None):
        assert make_trainer().test(again, data, ckpt_path=path, verbose=False) == expected


def train_with_new_token(folder):
    rows = [row | {"text": row["text"] + " new"} for row in labelled(9)]
    model = models.HuggingFaceModel(folder, num_classes=3)
    make_trainer(max_epochs=2).fit(model, ClassificationDataModule(rows, val=rows, tokenizer=with_new_token()))
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()


@pytest.mark.ranks
def test_ranks_agree_on_a_model_that_the_trainer_matched():
    first, second = on_ranks(2, train_with_new_token, str(Path(save_tiny("bert", head="cab")).resolve()))
    assert first == second


@pytest.mark.parametrize("kind", LANGUAGES)
def test_a_multilingual_tokenizer_must_be_told_its_languages(kind):
    folder = save_multilingual(kind)
    for tokenizer in folder, folder, transformers.AutoTokenizer.from_pretrained(folder):  # the second is cached
        with pytest.raises(ValueError, match=r"src_lang=.*tgt_lang=.*tokenizer\.tgt_lang="):
            Seq2SeqDataModule(pairs(3), tokenizer=tokenizer).setup()
    data = Seq2SeqDataModule(predict=pairs(3), tokenizer=folder)
    with pytest.raises(ValueError, match="tgt_lang="):
        make_trainer().predict(models.HuggingFaceModel.from_data(data, folder), data)
    misspelt = transformers.AutoTokenizer.from_pretrained(folder, tgt_lang="german")
    with pytest.raises(ValueError, match="tgt_lang='german' is no language"):
        Seq2SeqDataModule(pairs(3), tokenizer=misspelt).setup()
    ClassificationDataModule(labelled(3), tokenizer=folder).setup()


@pytest.mark.parametrize("kind", LANGUAGES)
@pytest.mark.parametrize("given_by", ["folder", "object", "field"])
def test_generation_begins_in_the_targets_language(kind, given_by):
    languages = dict(zip(["src_lang", "tgt_lang"], LANGUAGES[kind], strict=True))
    folder = save_multilingual(kind, **languages if given_by == "folder" else {})
    theirs, code = transformers.AutoTokenizer.from_pretrained(folder, **languages), languages["tgt_lang"]
    field = Field(end=["</s>", code]) if kind == "mbart" else Field(start=code)
    options = {
        "tokenizer": theirs if given_by == "object" else folder,
        "target": field if given_by == "field" else None,
    }
    data, trainer = Seq2SeqDataModule(pairs(1), predict=pairs(3), **options), make_trainer(max_steps=1)
    (batch,) = data.train_dataloader()
    assert batch["labels"].tolist() == theirs(text_target=[pairs(1)[0]["target"]]).input_ids

    model = models.HuggingFaceModel.from_data(data, folder, max_new_tokens=3)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    loaded = models.HuggingFaceModel.load_from_checkpoint("model.ckpt").eval()
    for generated in trainer.predict(model, data)[0], loaded.predict_step(batch, 0):
        assert set(generated[:, 0 if kind == "mbart" else 1].tolist()) == {theirs.convert_tokens_to_ids(code)}


def test_the_commands_take_the_two_languages():
    folder, path = save_multilingual("mbart50"), write_csv("pairs.csv", pairs(6))
    options = ["data=seq2seq", f"data.train={path}", f"data.val={path}", "model=huggingface", f"model.name={folder}"]
    options += ["model.lr=0.001", "model.max_new_tokens=3", "model.bleu_tokenizer=char", "trainer.max_epochs=1"]
    with pytest.raises(SystemExit, match=r"tokenizer\.tgt_lang="):
        ltb("train", *options)
    with pytest.raises(SystemExit, match="src_lang=french"):
        ltb("train", *options, "tokenizer.src_lang=french", "tokenizer.tgt_lang=de_DE")
    ltb("train", *options, "tokenizer.src_lang=fr_XX", "tokenizer.tgt_lang=de_DE", "hydra.run.dir=run")
    generation = torch.load("run/last.ckpt")["hyper_parameters"]["architecture"]["generation"]
    assert generation["forced_bos_token_id"] == transformers.AutoTokenizer.from_pretrained(folder).vocab["de_DE"]
    ltb("predict", "ckpt_path=run/last.ckpt", f"data.predict={path}", "output=out.txt")
    assert Path("out.txt").read_text().count("\n") == 6


def test_mbart_starts_from_the_language_even_where_the_target_is_cut():
    folder = save_multilingual("mbart", src_lang="fr_XX", tgt_lang="de_DE")
    data = Seq2SeqDataModule([{"source": "w1", "target": "w2 w3 w4"}], tokenizer=folder)
    model, (batch,) = models.HuggingFaceModel.from_data(data, folder).eval(), data.train_dataloader()
    whole = model(**batch)
    torch.testing.assert_close(whole, model.net(**batch).logits)
    torch.testing.assert_close(model(**batch.inputs | {"labels": batch["labels"][:, :2]}), whole[:, :2])
