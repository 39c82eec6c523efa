import csv

import pytest

from lightning_text_buckets.corpus import CorpusFile, Wanted
from tests.corpus.reading import PAIRS, labelled, read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SENTENCES = ("sentence1", "sentence2")
E2E = {"source": Wanted(("mr",)), "target": Wanted(("ref",), required=False)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "wanted", "count"),
    [
        ("banking77/train.csv", labelled(label="category"), 10_003),
        ("banking77/test.csv", labelled(label="category"), 3_080),
        ("goemotions/train.tsv", labelled(0, 1), 43_410),
        ("goemotions/dev.tsv", labelled(0, 1), 5_426),
        ("goemotions/test.tsv", labelled(0, 1), 5_427),
        ("sms_spam/SMSSpamCollection", labelled(1, 0), 5_574),
        ("kornlu/xnli.dev.ko.tsv", labelled(SENTENCES, "gold_label"), 2_490),
        ("kornlu/sts-train.tsv", labelled(SENTENCES, "score"), 5_749),
        ("kornlu/sts-dev.tsv", labelled(SENTENCES, "score"), 1_500),
        ("kornlu/sts-test.tsv", labelled(SENTENCES, "score"), 1_379),
        ("jnli/valid-v1.3.json", labelled(SENTENCES), 2_434),
        ("jnli/test-v1.3.json", labelled(SENTENCES), 2_508),
        ("cooking/cooking.stackexchange.txt", labelled(), 15_404),
        ("scitldr/train.jsonl", PAIRS, 1_992),
        ("scitldr/dev.jsonl", PAIRS, 619),
        ("scitldr/test.jsonl", PAIRS, 618),
        ("e2e/devset.csv", E2E, 4_672),
        ("e2e/testset_w_refs.csv", E2E, 4_693),
        ("e2e/testset.csv", E2E, 630),
    ],
)
def test_true_row_count(corpora, name, wanted, count, stream):
    assert len(read(corpora / name, wanted, stream=stream)) == count


@pytest.mark.parametrize(
    ("name", "encoding", "header", "dialect"),
    [
        ("banking77/train.csv", "utf-8", True, {}),
        ("sms_spam/spam.csv", "latin-1", True, {}),
        ("goemotions/train.tsv", "utf-8", False, {"delimiter": "\t"}),
        ("sms_spam/SMSSpamCollection", "utf-8", False, {"delimiter": "\t", "quoting": csv.QUOTE_NONE}),
        ("kornlu/xnli.dev.ko.tsv", "utf-8", True, {"delimiter": "\t", "quoting": csv.QUOTE_NONE}),
    ],
)
def test_texts_equal_those_of_the_csv_module_when_it_is_told_the_dialect(corpora, name, encoding, header, dialect):
    with (corpora / name).open(encoding=encoding, newline="") as file:
        expected = [tuple(row[:2]) for row in csv.reader(file, **dialect)][header:]
    assert read(CorpusFile(corpora / name, encoding=encoding), {"text": Wanted((0, 1))}, header=header) == expected


def test_ntrex_with_two_references(corpora):
    folder = corpora / "ntrex"
    split = {
        "source": folder / "newstest2019-src.eng.txt",
        "target": folder / "newstest2019-ref.zho-CN.txt",
        "references": folder / "*.spa.txt",
    }
    rows = read(split, PAIRS)
    assert (len(rows), len(rows[0])) == (1_997, 4)
    assert not any("\r" in text for row in rows for text in row)
