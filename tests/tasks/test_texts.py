"""What a model does not get to see of a text is counted, or refused."""

from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf

from lightning_text_buckets import ClassificationDataModule, Seq2SeqDataModule, TokenClassificationDataModule, TokenIds
from tests.releases.cases import vocabulary
from tests.toys import labelled, rows_in

BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
both_modes = pytest.mark.parametrize("streaming", [False, True])


def batches(module, rows, streaming, **options):
    classes = {"classes": [0, 1]} if module is ClassificationDataModule else {}
    return list(module(rows, streaming=streaming, **{"tokenizer": vocabulary()} | classes | options).train_dataloader())


@both_modes
def test_empty_texts_are_counted(streaming, caplog):
    Path("a.jsonl").write_text("".join(f'{{"text": {text}, "label": 1}}\n' for text in ('"w1"', "null", '" "')))
    assert rows_in(batches(ClassificationDataModule, "a.jsonl", streaming)) == [0, 1, 2]
    assert "2 with an empty text" in caplog.text
    batches(ClassificationDataModule, [("w1", "w2", 0), ("w1", "", 1)], streaming, text=[0, 1], label=2)
    assert "1 with an empty text on one side of the pair" in caplog.text


@both_modes
def test_texts_that_are_all_empty_are_refused(streaming):
    Path("a.csv").write_text("text,label\n,0\n,1\n,0\n")
    with pytest.raises(ValueError, match=r"a.csv, line \d: this text is empty, and so are all the others of train"):
        batches(ClassificationDataModule, "a.csv", streaming)


def test_empty_sides_of_evaluation_pairs_are_counted(caplog):
    Seq2SeqDataModule([("a", "b")], val=[("a", "b"), ("", "b"), ("a", "")]).setup()
    assert "val: of 3 rows, 1 with an empty source, 1 with an empty target" in caplog.text


@both_modes
def test_targets_that_are_not_trained_on_are_counted(streaming, caplog):
    batches(
        Seq2SeqDataModule, [{"source": "w1", "target": ["w2", "w3"]}, {"source": "w1", "target": ["w2"]}], streaming
    )
    assert "1 with several items in the target, of which only the first is used" in caplog.text


@pytest.mark.network
@both_modes
def test_unknown_tokens_are_pointed_out(streaming):
    Path("code.tsv").write_text("source\ttarget\nguard\tif (a < b) { go(); }\nloop\twhile (i < n) { i++; }\n")
    with pytest.warns(UserWarning, match=r"train: \d\d\.\d% of the tokens of the target .*code.tsv, line .*'<', '\{'"):
        batches(Seq2SeqDataModule, "code.tsv", streaming, tokenizer=T5)


@pytest.mark.network
@both_modes
@pytest.mark.parametrize("tokenizer", [T5, BERT, "a vocabulary"])
def test_a_training_split_of_mostly_unknown_tokens_is_refused(tokenizer, streaming):
    Path("thai.csv").write_text("text,label\nสวัสดีครับ,0\nขอบคุณมาก,1\n", encoding="utf-8")
    tokenizer = vocabulary() if tokenizer == "a vocabulary" else tokenizer
    for _ in "cold", "warm":
        with pytest.raises(
            ValueError, match=r"train: 100.0% of the tokens of the text .*thai.csv, line \d.* kind of text"
        ):
            batches(ClassificationDataModule, "thai.csv", streaming, tokenizer=tokenizer)


def test_the_default_vocabulary_gives_a_target_back():
    targets = ["def f(x):\n\treturn  X\n", " 你好，\r\n世界。", "a ▁ b\u00a0!"]
    data = Seq2SeqDataModule([("a", target) for target in targets])
    assert sorted(text for batch in data.train_dataloader() for text in data.decode(batch)) == sorted(targets)


def test_the_default_vocabulary_knows_every_word_of_a_tagger():
    words = ["李", "，", "到", "。", "(京)", "New  York", "-", "ก!"]
    data = TokenClassificationDataModule([{"words": words, "tags": ["O"] * 7 + ["B-X"]}])
    (batch,) = data.train_dataloader()
    assert data.tokenizers["text"].unk_id not in batch["input_ids"]


@pytest.mark.network
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_few_unknown_tokens_are_not(corpora):
    Seq2SeqDataModule(corpora / "scitldr/dev.jsonl", tokenizer=T5, max_length=512).setup()
    data = ClassificationDataModule(labelled(9), val=[{"text": "all new words", "label": "a"}])
    assert data.report().fields["text"].unknown["val"] > 0.5


@pytest.mark.network
@both_modes
@pytest.mark.parametrize("padding", [False, "max_length"])
@pytest.mark.parametrize("tokenizer", [BERT, TokenIds(30522, bos_id=101, eos_id=102)], ids=["name", "TokenIds"])
def test_rows_that_are_already_tokenized_keep_their_segments(tokenizer, padding, streaming):
    bert, texts = hf.AutoTokenizer.from_pretrained(BERT), (["a b c", "d"], ["e f g h", "i"])
    rows = datasets.Dataset.from_dict({**bert(*texts, padding=padding, max_length=16), "label": [0, 1]})
    (batch,) = batches(ClassificationDataModule, rows, streaming, text="input_ids", tokenizer=tokenizer, max_length=8)
    theirs = bert(*texts, padding=True, truncation="only_second", max_length=8, return_tensors="pt")
    for key, expected in theirs.items():
        assert torch.equal(batch[key][batch.indices.argsort()], expected), key


def test_segments_must_fit_their_ids():
    rows = [{"input_ids": [1, 2], "token_type_ids": [0, 1][:count], "label": 0} for count in (2, 1)]
    with pytest.raises(ValueError, match="row 1: token_type_ids must have one integer for each token"):
        batches(ClassificationDataModule, rows, False, text="input_ids", tokenizer=TokenIds(9))


def test_markup_is_named_before_the_lack_of_a_vocabulary():
    Path("new.sgm").write_text('<srcset setid="t">\n<doc docid="1">\n<seg id="1">good day</seg>\n')
    with pytest.raises(ValueError, match="XML or SGML"):
        Seq2SeqDataModule(predict="new.sgm").setup()
