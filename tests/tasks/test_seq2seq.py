from pathlib import Path

import pytest
import torch

from lightning_text_buckets import Buckets, CharVocab, Field, MaxTokens, Seq2SeqDataModule, TokenIds, WordVocab
from tests.toys import pairs, rows_in, write_csv


def by_row(loader, value):
    found = {row: value(batch, at) for batch in loader for at, row in enumerate(batch.indices.tolist())}
    return [found[row] for row in sorted(found)]


def texts(data, loader, key="labels", field="target"):
    return by_row(loader, lambda batch, at: data.tokenizers[field].decode(batch[key][at]))


def references(loader):
    return by_row(loader, lambda batch, at: batch.references[at])


def write(**files):
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8")


def test_a_batch():
    data = Seq2SeqDataModule([("a b c", "x"), ("a", "x y")], batching=MaxTokens(99, sort_by="source"))
    (batch,) = data.train_dataloader()
    words = data.tokenizers["target"]
    (x, y, end), start, pad = words.encode("x y"), words.bos_id, data.pad_id
    assert batch["labels"].tolist() == [[x, end, -100], [x, y, end]]
    assert batch["decoder_input_ids"].tolist() == [[start, x, end], [start, x, y]]
    assert batch["input_ids"].tolist() == [words.encode("a b c"), [*words.encode("a"), pad, pad]]
    assert (batch.num_targets, batch.references, batch.corpus) == (5, None, None)


def test_a_real_end_token_survives_where_it_is_also_the_pad():
    rows = [{"source": [5, 6, 2], "target": [7, 2]}, {"source": [5, 2], "target": [2, 7, 2]}]
    tokenizer = TokenIds(9, pad_id=2, eos_id=2)
    (batch,) = Seq2SeqDataModule(rows, tokenizer=tokenizer, batching=MaxTokens(9, sort_by="source")).train_dataloader()
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert batch["labels"].tolist() == [[7, 2, -100], [2, 7, 2]]


def test_a_tsv_of_two_columns_needs_no_names():
    write(**{"pairs.tsv": "good day\tguten Tag\nthanks\tdanke\n"})
    data = Seq2SeqDataModule("pairs.tsv", val="pairs.tsv", predict="pairs.tsv")
    assert texts(data, data.train_dataloader()) == ["guten Tag", "danke"]
    assert references(data.val_dataloader()) == [["guten Tag"], ["danke"]]
    assert texts(data, data.predict_dataloader(), "input_ids") == ["good day", "thanks"]
    assert list(next(iter(data.predict_dataloader())).keys()) == ["input_ids", "attention_mask"]


def test_line_aligned_files_with_several_references():
    write(en="one\n\nthree\n", de="eins\nzwei\n drei \n", de2="Eins!\nZwei!\n\n")
    data = Seq2SeqDataModule({"source": "en", "target": "de"}, val={"source": "en", "references": ["de", "de2"]})
    assert rows_in(data.train_dataloader()) == [0, 2]
    assert references(data.val_dataloader()) == [["eins", "Eins!"], ["zwei", "Zwei!"], [" drei "]]
    assert texts(data, data.val_dataloader()) == ["eins", "zwei", " drei "]


def test_columns_of_lists():
    rows = [{"source": ["a b.", "c."], "target": ["x", "y z"]}]
    data = Seq2SeqDataModule(rows, rows)
    assert texts(data, data.train_dataloader(), "input_ids") == ["a b. c."]
    assert (texts(data, data.train_dataloader()), references(data.val_dataloader())) == (["x"], [["x", "y z"]])
    joined = Seq2SeqDataModule(rows, rows, target=Field(join=True))
    assert (texts(joined, joined.train_dataloader()), references(joined.val_dataloader())) == (["x y z"], [["x y z"]])


def test_references_as_repeated_rows():
    rows = [("a", "x"), ("b", "y"), ("a", "z")]
    data = Seq2SeqDataModule(rows, rows, predict=rows, group_references=True)
    assert references(data.val_dataloader()) == [["x", "z"], ["y"]]
    assert rows_in(data.train_dataloader()) == rows_in(data.predict_dataloader()) == [0, 1, 2]


def test_further_fields_have_their_own_tokenizers_limits_and_directions():
    rows = [{"source": "a b", "target": "x y z", "topic": "sports"}]
    data = Seq2SeqDataModule(
        rows,
        predict=rows,
        fields={"topic": Field(end=[]), "backward": Field("target", target=True, reverse=True, start="x")},
        tokenizer={"source": WordVocab(), "target": WordVocab(), "topic": CharVocab()},
        max_length={"topic": 4},
    )
    (batch,) = data.train_dataloader()
    assert data.tokenizers["topic"].decode(batch["topic_ids"][0]) == "spor"
    assert data.decode(batch["backward_ids"][0]) == "x z y x"
    assert batch["backward_mask"].tolist() == [[1] * 5]
    assert data.tokenizers["backward"] is data.tokenizers["target"] is not data.tokenizers["source"]
    assert data.tokenizers["source"].encode("x")[0] == data.tokenizers["source"].unk_id
    assert set(next(iter(data.predict_dataloader())).keys()) == {
        "input_ids",
        "attention_mask",
        "topic_ids",
        "topic_mask",
    }


def test_separate_vocabularies_come_back_from_a_state():
    trained = Seq2SeqDataModule([("a b", "x")], tokenizer={"source": WordVocab(), "target": CharVocab()})
    restored = Seq2SeqDataModule(predict=[{"source": "b"}])
    restored.load_state_dict(trained.state_dict())
    for field in "source", "target":
        assert restored.tokenizers[field].fingerprint == trained.tokenizers[field].fingerprint


LOPSIDED = [("a", "x"), ("a b c d e f", "x y z"), ("a b", "x y z u v w"), ("a b", "x y"), ("", "x")]


@pytest.mark.parametrize(
    ("options", "kept", "logged"),
    [
        ({}, [0, 1, 2, 3], "train: of 5 rows, 1 dropped for an empty source"),
        ({"max_length": 4}, [0, 1, 2, 3], "1 with the source truncated to 4 tokens"),
        ({"max_length": {"target": 4}, "overlong": "drop"}, [0, 1, 3], "1 dropped for a target over max_length=4"),
        ({"min_length": {"source": 3}}, [1, 2, 3], "1 dropped for a source under min_length=3"),
        ({"max_length_ratio": 2}, [0, 1, 3], "1 dropped for lengths beyond max_length_ratio=2"),
    ],
)
def test_filters_apply_to_training_only_and_are_logged(caplog, options, kept, logged):
    data = Seq2SeqDataModule(LOPSIDED, LOPSIDED, **options)
    assert rows_in(data.train_dataloader()) == kept
    assert logged in caplog.text
    assert rows_in(data.val_dataloader()) == list(range(5))


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_evaluation_truncates_and_a_source_keeps_its_end_token(overlong):
    data = Seq2SeqDataModule(LOPSIDED[:1], LOPSIDED, max_length=3, overlong=overlong)
    (batch,) = data.val_dataloader()
    assert batch["input_ids"].shape == (5, 3)
    last = batch["input_ids"][torch.arange(5), batch.lengths["source"] - 1]
    assert (last == data.tokenizers["source"].eos_id).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 5, "overlong": "error"}, "train.csv, line 3: the source has 7 tokens, over max_length=5"),
        ({"batching": MaxTokens(6), "max_length": 9}, "train.csv, line 3: the row has 7 tokens.*max_length"),
        ({"min_length": 50}, "no row of .*train.csv is left.*4 dropped for a source under min_length=50"),
        ({"val": [{"source": "a"}]}, "neither a target nor references"),
    ],
)
def test_what_cannot_be_trained_on_is_an_error_in_setup(options, message):
    path = write_csv("train.csv", [{"source": source, "target": target} for source, target in LOPSIDED])
    with pytest.raises(ValueError, match=message):
        Seq2SeqDataModule(path, **options).setup("fit")


def test_loss_scale_counts_label_tokens():
    batches = list(Seq2SeqDataModule(pairs(100), batching=MaxTokens(100)).train_dataloader())
    tokens = [(batch["labels"] != -100).sum().item() for batch in batches]
    assert [batch.loss_scale for batch in batches] == pytest.approx([n * len(tokens) / sum(tokens) for n in tokens])


def test_real_corpora(corpora):
    e2e = Seq2SeqDataModule(
        corpora / "e2e/devset.csv",
        test=corpora / "e2e/testset_w_refs.csv",
        predict=corpora / "e2e/testset.csv",
        source="mr",
        target="ref",
        group_references=True,
    )
    grouped = references(e2e.test_dataloader())
    assert (len(rows_in(e2e.train_dataloader())), len(rows_in(e2e.predict_dataloader()))) == (4_672, 630)
    assert (len(grouped), sum(map(len, grouped))) == (630, 4_693)

    scitldr = Seq2SeqDataModule(corpora / "scitldr/train.jsonl", corpora / "scitldr/dev.jsonl")
    assert (len(rows_in(scitldr.train_dataloader())), len(references(scitldr.val_dataloader()))) == (1_992, 619)

    english, *spanish = (corpora / f"ntrex/newstest2019-{name}.txt" for name in ("src.eng", "ref.spa", "ref-2.spa"))
    ntrex = Seq2SeqDataModule({"source": english, "target": spanish[0]}, {"source": english, "references": spanish})
    assert len(rows_in(ntrex.train_dataloader())) == 1_997
    assert list(map(len, references(ntrex.val_dataloader()))) == [2] * 1_997


def test_a_state_brings_back_how_rows_were_encoded():
    trained = Seq2SeqDataModule(LOPSIDED, LOPSIDED, source=Field(reverse=True), max_length=4, decoder_start_id=7)
    restored = Seq2SeqDataModule(val=LOPSIDED)
    restored.load_state_dict(trained.state_dict())
    (before,), (after,) = trained.val_dataloader(), restored.val_dataloader()
    torch.testing.assert_close(after.inputs, before.inputs)
    with pytest.raises(ValueError, match="have changed: the fields"):
        Seq2SeqDataModule(fields={"topic": 2}, tokenizer=TokenIds(9)).load_state_dict(trained.state_dict())


@pytest.mark.parametrize(
    "batching",
    [
        MaxTokens(99, per_field={"target": 40, 0: 50}),
        MaxTokens(99, field="target", sort_by=1),
        Buckets(2, batch_size=4, field="target"),
    ],
    ids=repr,
)
def test_a_policy_that_names_the_target_also_predicts(batching):
    data = Seq2SeqDataModule(pairs(20), predict=pairs(20), batching=batching)
    assert rows_in(data.predict_dataloader()) == list(range(20))


def test_the_order_of_further_fields_does_not_come_from_the_cache():
    rows = [pair | {"short": "a", "long": " ".join("a" * 19)} for pair in pairs(30)]
    Seq2SeqDataModule(rows, fields={"short": "short", "long": "long"}).setup()
    data = Seq2SeqDataModule(rows, fields={"long": "long", "short": "short"}, batching=MaxTokens(60, field=2))
    assert {batch["long_ids"].numel() for batch in data.train_dataloader()} == {60}


def test_references_follow_a_changed_decode_function():
    def references(decode):
        data = Seq2SeqDataModule(val=[{"source": [1], "target": [2, 3]}], tokenizer=TokenIds(9, decode=decode))
        return next(iter(data.val_dataloader())).references

    assert references(lambda ids: "-".join(map(str, ids))) == [["2-3"]]
    assert references(lambda ids: "+".join(map(str, ids))) == [["2+3"]]
