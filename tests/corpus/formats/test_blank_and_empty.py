import gzip
import json

import pytest

from lightning_text_buckets import ClassificationDataModule, Seq2SeqDataModule
from lightning_text_buckets.corpus import CorpusFile
from lightning_text_buckets.corpus.formats import decoding
from tests.corpus.reading import LABELLED, PAIRS, TEXT_ONLY, corpus, labelled, read, refusal, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning:lightning_text_buckets")

TABLE = "text,label\ngood film,pos\nbad film,neg\n"
RECORD = json.dumps({"text": "a", "label": "b"})


def test_predictions_keep_the_place_of_blank_rows():
    name = write("new.csv", "text\nfirst\n \n\nlast\n")
    data = ClassificationDataModule([{"text": "first last", "label": "a"}], predict=name)
    rows = {}
    for batch in data.predict_dataloader():
        for index, ids, mask in zip(batch.indices.tolist(), batch["input_ids"], batch["attention_mask"], strict=True):
            rows[index] = ids[mask.bool()].tolist()
    assert sorted(rows) == [0, 1, 2, 3]
    assert [data.tokenizers["text"].decode(rows[index]) for index in (0, 3)] == ["first", "last"]


def test_a_file_that_is_both_scored_and_predicted_is_read_each_way():
    name = write("a.csv", "source,target\none,eins\n,\ntwo,zwei\n")
    data = Seq2SeqDataModule(name, test=name, predict=name)
    for loader, rows in (data.test_dataloader(), 2), (data.predict_dataloader(), 3):
        assert sum(len(batch.indices) for batch in loader) == rows


@pytest.mark.parametrize(
    ("file", "content", "texts"),
    [
        (CorpusFile("a.csv"), "text\nfirst\n \n\nlast\n\n\n", ["first", " ", "", "last"]),
        (
            CorpusFile("a.csv"),
            "Title\r\n\r\nid,text\r\n1,first\r\n,\r\n\r\n4,last\r\n,\r\n",
            ["first", "", "", "last", ""],
        ),
        (CorpusFile("a.csv"), "text\rfirst\r\rlast\r\r", ["first", "", "last"]),
        (CorpusFile("a.tsv"), 'id\ttext\n\n\t\n3\t"say ""hi"""\nid\ttext\n4\tlast', ["", "", 'say "hi"', "last"]),
        (CorpusFile("a.txt"), "__label__a first\n\n__label__b last\n\n", ["first", "", "last"]),
        (CorpusFile("a.txt", format="label_text"), "\n1 first\n \n0 last\n\n", ["", "first", "", "last"]),
    ],
)
def test_blank_rows_are_kept_in_each_format(file, content, texts):
    write(file.path, content)
    assert [row[0] for row in read(file, TEXT_ONLY, keep_blank=True)] == texts
    assert [row[0] for row in read(file, TEXT_ONLY)] == [text for text in texts if text.strip()]


def test_blank_rows_are_kept_without_a_header_and_across_blocks():
    texts = [f"row {number} {'.' * 100}" if number % 3 else "" for number in range(30_000)]
    name = write("a.csv", "".join(f"{text}\n" for text in texts))
    assert read(name, labelled(0, 1, required=False), keep_blank=True) == [(text,) for text in texts]


def test_a_blank_line_among_json_records_is_no_row_in_predict():
    assert len(read(write("a.jsonl", f"{RECORD}\n\n{RECORD}\n"), keep_blank=True)) == 2
    assert len(read(write("b.jsonl", f"{RECORD}\n{RECORD}\n\n"), keep_blank=True)) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("2.csv", b""),
        ("2.jsonl", b""),
        ("2.csv", "\ufeff\r\n"),
        ("2.csv.gz", b""),
        ("2.csv.gz", gzip.compress(b"", mtime=0)),
    ],
)
def test_an_empty_shard_is_named(name, content):
    with pytest.warns(UserWarning, match=f"{name} is empty"):
        assert len(read([write("1.csv", TABLE), write(name, content)])) == 2


def test_empty_aligned_shards_are_named():
    for name, content in {"1.en": "a\n", "1.de": "b\n", "2.en": "", "2.de": ""}.items():
        write(name, content)
    with pytest.warns(UserWarning, match="2.(en|de) is empty"):
        assert read({"source": "*.en", "target": "*.de"}, PAIRS) == [("a", "b")]


@pytest.mark.parametrize("streaming", [False, True])
def test_an_empty_shard_is_named_in_every_run(streaming):
    write("part-1.csv", TABLE)
    write("part-2.csv", "")
    tokenizer = ClassificationDataModule("part-1.csv").tokenizers["text"]
    for _cache in "cold", "warm":
        data = ClassificationDataModule("part-*.csv", classes=["neg", "pos"], tokenizer=tokenizer, streaming=streaming)
        with pytest.warns(UserWarning, match="part-2.csv is empty"):
            assert sum(len(batch.indices) for batch in data.train_dataloader()) == 2


@pytest.mark.parametrize(
    ("file", "start", "blank"),
    [
        (CorpusFile("a.csv.gz"), "", "\n"),
        (CorpusFile("a.csv.gz"), TABLE, " ,\r\n"),
        (CorpusFile("a.csv.gz"), TABLE, "\n" * 5000 + "one,row\n"),
        (CorpusFile("a.tsv.gz"), "text\tlabel\n", "\t\n"),
        (CorpusFile("a.gz", delimiter="#"), "text#label\n", "#\n"),
        (CorpusFile("a.jsonl.gz"), f"{RECORD}\n", "\n"),
        (CorpusFile("a.json.gz"), f"[{RECORD},", " "),
        (CorpusFile("a.json.gz", records="rows"), '{"rows":', "\t\n"),
        (CorpusFile("a.txt.gz"), "__label__a text\n", "  \n"),
        (CorpusFile("a.txt.gz", format="label_text"), "1 text\n", "\n"),
        (CorpusFile("a.txt.gz", format="lines"), "text\n", "\n"),
    ],
    ids=lambda value: repr(value)[:12] if isinstance(value, str) else None,
)
def test_blank_lines_past_the_limit_are_refused_before_they_are_parsed(file, start, blank):
    write(file.path, gzip.compress((start + blank * (36_000_000 // len(blank))).encode(), compresslevel=1))
    blocks = corpus(file, TEXT_ONLY, keep_blank=True).blocks()
    with pytest.raises(ValueError, match=r"more than 33,554,432 bytes of blank lines.*max_record_bytes="):
        next(blocks)


def test_the_limit_on_blank_lines_can_be_raised_and_spares_padding(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BLANK_BYTES", 100_000)
    blank = write("a.csv", TABLE + "\n" * 200_000 + "fine,pos\n")
    assert "blank lines" in refusal(CorpusFile(blank, max_record_bytes=1000))
    assert "blank lines" in refusal({"text": CorpusFile(blank, max_record_bytes=1000), "label": blank})
    assert len(read(CorpusFile(blank, max_record_bytes=300_000))) == 3
    padded = write("b.csv", "text,label\n" + f"{'short':<900},a\n" * 300)
    assert len(read(CorpusFile(padded, max_record_bytes=1000), LABELLED)) == 300
