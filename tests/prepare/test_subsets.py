import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from lightning_text_buckets import ClassificationDataModule, CorpusFile, Seq2SeqDataModule, TokenIds
from tests.ranks import make_trainer
from tests.toys import Toy, labelled, pairs, rows_in, write_csv

LABELS = "a" * 70 + "b" * 25 + "c" * 5
ROWS = [
    {"text": f"{pair['source']} {row}", "source": f"{pair['source']} {row}", "target": pair["target"], "label": label}
    for row, (pair, label) in enumerate(zip(pairs(100), LABELS, strict=True))
]
MODULES = [ClassificationDataModule, Seq2SeqDataModule]


def classes_of(rows):
    return Counter(LABELS[row] for row in rows)


@pytest.mark.parametrize("module", MODULES)
def test_each_row_is_validated_on_in_one_fold_and_trained_on_in_the_others(module):
    validated = []
    for number in range(5):
        data = module(ROWS, fold=(number, 5))
        train, val = rows_in(data.train_dataloader()), rows_in(data.val_dataloader())
        assert sorted(train + val) == list(range(100))
        assert classes_of(val) == {"a": 14, "b": 5, "c": 1} or module is Seq2SeqDataModule
        validated += val
    assert sorted(validated) == list(range(100))


def test_a_train_fraction_is_stratified_seeded_nested_and_leaves_validation_alone():
    def rows(fraction, split="train", **options):
        data = ClassificationDataModule(ROWS, train_fraction=fraction, **options)
        return rows_in(getattr(data, f"{split}_dataloader")())

    assert classes_of(rows(0.2)) == {"a": 14, "b": 5, "c": 1}
    assert classes_of(rows(0.03)) == {"a": 1, "b": 1, "c": 1}
    assert set(rows(0.2)) < set(rows(0.5)) < set(rows(1))
    assert rows(0.2) != rows(0.2, seed=1)
    assert rows(0.5, "val", val_fraction=0.2) == rows(None, "val", val_fraction=0.2)
    assert len(rows(0.5, val_fraction=0.2)) == 40


def test_a_streams_fraction_is_the_same_rows_in_each_epoch():
    rows = [{"source": [1], "target": [2]}] * 2000
    loader = Seq2SeqDataModule(rows, tokenizer=TokenIds(3), streaming=True, train_fraction=0.25).train_dataloader()
    first = rows_in(loader)
    assert (len(first), rows_in(loader)) == (pytest.approx(500, abs=60), first)


def test_pairs_hold_out_whole_groups_that_the_vocabulary_never_sees():
    rows = [{"source": f"s{row // 3}", "target": f"t{row}"} for row in range(30)]
    data = Seq2SeqDataModule(rows, val_fraction=0.2, group_references=True)
    (val,), (train,) = data.val_dataloader(), data.train_dataloader()
    assert (train.num_rows, list(map(len, val.references))) == (24, [3, 3])
    assert val["input_ids"][:, 0].tolist() == [data.tokenizers["source"].unk_id] * 2


@pytest.mark.parametrize("module", MODULES)
def test_another_seed_or_fold_tokenizes_nothing(module):
    ClassificationDataModule(ROWS).tokenizers["text"].save("words.json")
    path = write_csv("train.csv", ROWS)
    module(path, tokenizer="words.json", fold=(0, 5)).setup("fit")
    before = set(Path("ltb-cache").rglob("*.json"))
    for options in {"fold": (1, 5)}, {"val_fraction": 0.1, "seed": 3, "train_fraction": 0.5}:
        module(path, tokenizer="words.json", **options).setup("fit")
    assert set(Path("ltb-cache").rglob("*.json")) == before != set()


def test_each_fold_has_the_vocabulary_of_its_own_training_rows():
    rows = [{"text": f"w{row}", "label": "a"} for row in range(4)]
    for number in 0, 1:
        data = ClassificationDataModule(rows, fold=(number, 2))
        assert next(iter(data.val_dataloader()))["input_ids"][:, 0].tolist() == [data.tokenizers["text"].unk_id] * 2


@pytest.mark.parametrize("change", [{"fold": (1, 5)}, {"train_fraction": 0.5}, {"class_weights": {"a": 2}}])
def test_training_is_not_resumed_on_other_rows_or_with_other_weights(change):
    options = {"fold": (0, 5), "tokenizer": "words.json"}
    ClassificationDataModule(labelled(100)).tokenizers["text"].save("words.json")
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Toy(), ClassificationDataModule(ROWS, **options))
    trainer.save_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match=f"have changed: {next(iter(change))}"):
        make_trainer(max_epochs=2).fit(Toy(), ClassificationDataModule(ROWS, **options | change), ckpt_path="a.ckpt")


def parts(suffix):
    rows = [row | {"split": ["train", "dev", "test"][at % 3], "part": at % 2} for at, row in enumerate(labelled(12))]
    Path("all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).astype({"part": float}).to_parquet("all.parquet")
    write_csv("all.csv", rows)
    return f"all.{suffix}", rows


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("streaming", [False, True])
def test_where_keeps_the_rows_with_these_values(suffix, streaming):
    path, rows = parts(suffix)
    ClassificationDataModule(rows).tokenizers["text"].save("words.json")
    train, val = (
        CorpusFile(path, where={"split": ["train", "test"], "part": 1}),
        CorpusFile(path, where={"split": "dev"}),
    )
    data = ClassificationDataModule(train, val, classes=list("abc"), tokenizer="words.json", streaming=streaming)
    for loader, kept in (data.train_dataloader(), (3, 5, 9, 11)), (data.val_dataloader(), (1, 4, 7, 10)):
        assert sorted(text for batch in loader for text in data.decode(batch)) == sorted(
            rows[at]["text"] for at in kept
        )


@pytest.mark.parametrize("near", ["café.", "ｃafé", "Café"])
def test_where_finds_an_accent_however_it_is_encoded_and_refuses_a_near_miss(near):
    rows = [{"text": "a", "label": "a", "kind": value} for value in ("caf\u00e9", "cafe\u0301", "tea", near)]
    clean, mixed = (CorpusFile(write_csv(f"{end}.csv", rows[:end]), where={"kind": "café"}) for end in (3, 4))
    assert ClassificationDataModule(clean).class_counts == {"a": 2}
    with pytest.raises(ValueError, match=f"where= leaves out the rows with '{near}'"):
        ClassificationDataModule(mixed).setup("fit")


def test_a_small_fraction_favours_no_class_for_its_name():
    rows = [{"text": "a", "label": label} for label in "abcdef" * 4]
    counts = [ClassificationDataModule(rows, train_fraction=0.375, seed=seed).class_counts for seed in range(20)]
    assert {name for each in counts for name, count in each.items() if count == 2} == set("abcdef")
    rows += [{"text": "a", "label": "a"}] * 76
    assert ClassificationDataModule(rows, train_fraction=0.01).class_counts["a"] == 1


def test_where_says_what_the_file_has_if_nothing_matches():
    path, _ = parts("csv")
    with pytest.raises(ValueError, match="'split' to be 'nope', and its first rows have 'train', 'dev', 'test'"):
        ClassificationDataModule(CorpusFile(path, where={"split": "nope"})).setup("fit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": (5, 5)}, "numbered from 0"),
        ({"fold": 3}, r"as in \(0, 5\)"),
        ({"fold": (0, 101)}, "needs a row for each fold"),
        ({"fold": (0, 5), "val_fraction": 0.1}, "give only one"),
        ({"fold": (0, 5), "streaming": True}, "fold takes a pass over train"),
        ({"train_fraction": 0}, "train_fraction must be above 0"),
        ({"train_fraction": 10}, "train_fraction must be a number from 0 to 1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        Seq2SeqDataModule(ROWS, **options).setup("fit")
