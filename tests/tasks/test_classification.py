import pickle
import random
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_text_buckets import Buckets, ClassificationDataModule, CorpusFile, FixedSize, MaxTokens
from tests.toys import labelled, rows_in, write_csv


def with_labels(*labels):
    return [{"text": f"row {row}", "label": label} for row, label in enumerate(labels)]


def labels_by_row(loader):
    found = {row: label for b in loader for row, label in zip(b.indices.tolist(), b["labels"].tolist(), strict=True)}
    return [found[row] for row in sorted(found)]


def test_each_row_keeps_its_text_and_label():
    rows = labelled(200)
    data = ClassificationDataModule(write_csv("train.csv", rows), batching=MaxTokens(100))
    for batch in data.train_dataloader():
        assert torch.equal(batch["attention_mask"].sum(1), batch.lengths["text"])
        for row, ids, label in zip(batch.indices, batch["input_ids"], batch["labels"], strict=True):
            assert {"text": data.decode(ids), "label": data.classes[label]} == rows[row]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["b", "NO", "007", "1e5"], ["007", "1e5", "NO", "b"]),
        (list(range(12)), [str(number) for number in range(12)]),
        ([4, 1, 10], ["1", "4", "10"]),
        ([True, False], ["false", "true"]),
    ],
)
def test_classes_do_not_depend_on_the_order_of_rows(labels, classes):
    for seed in range(3):
        shuffled = random.Random(seed).sample(labels, len(labels))
        data = ClassificationDataModule(with_labels(*shuffled), test=with_labels(shuffled[0]))
        assert (data.classes, data.num_classes) == (classes, len(classes))
        assert labels_by_row(data.test_dataloader()) == labels_by_row(data.train_dataloader())[:1]


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        ([1, -1], [-1, 1], [1, 0]),
        (["neg", "pos"], ["pos", "neutral", "neg"], [2, 0]),
        ([2, 0], ["joy", "anger", "fear"], [2, 0]),
        (["1.0", "0"], [0, 1], [1, 0]),
        (["True", "FALSE"], [False, True], [1, 0]),
    ],
)
def test_declared_classes(labels, classes, numbers):
    assert labels_by_row(ClassificationDataModule(with_labels(*labels), classes=classes).train_dataloader()) == numbers


@pytest.mark.parametrize(
    ("train", "test", "options", "message"),
    [
        ([0, 1, -1], [0], {}, r"train.csv, line 4: the label -1 .*classes="),
        ([0, 1], [0, -1], {}, r"test.csv, line 3: the label '-1' is not among .*predict"),
        (["a", "b"], ["a", "a", "c"], {}, r"test.csv, line 4: the label 'c' is not among the 2 classes \(a, b\)"),
        (["a", "b"], [0, 1], {}, "test.csv, line 2: the label '0' is not among"),
        (["a", [["a"], "b"]], ["a"], {"task": "multilabel"}, "train.csv, line 3: .*a list saved as text"),
        (["0,1,0"], ["1"], {"task": "multilabel"}, "train.csv, line 2: .*a 0 or 1 for each class"),
        (["a", " "], ["a"], {}, "train.csv, line 3: the label is empty"),
        ([1.5, "2,5"], [1], {"task": "regression"}, "train.csv, line 3: .* got '2,5'"),
        ([1.5], ["1e999"], {"task": "regression"}, "test.csv, line 2: .*finite"),
    ],
)
def test_a_bad_label_is_named_with_its_line(train, test, options, message):
    files = write_csv("train.csv", with_labels(*train)), None, write_csv("test.csv", with_labels(*test))
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule(*files, **options).setup()


@pytest.mark.parametrize("labels", [["a, c", "", "b"], [["a", "c"], [], ["b"]]])
def test_multilabel(labels):
    data = ClassificationDataModule(with_labels(*labels), task="multilabel")
    assert labels_by_row(data.train_dataloader()) == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert data.class_counts == {"a": 1, "b": 1, "c": 1}


def test_several_labels_need_the_multilabel_task():
    with pytest.raises(ValueError, match="2 labels; pass task='multilabel'"):
        ClassificationDataModule(with_labels(["a"], ["a", "b"])).setup("fit")


def test_regression_on_pairs():
    frame = pd.DataFrame({"a": ["one", "two"], "b": ["three four", "five"], "score": [0.5, -1.0]})
    data = ClassificationDataModule(frame, text=("a", "b"), label="score", task="regression")
    assert (data.num_classes, data.classes) == (1, None)
    assert labels_by_row(data.train_dataloader()) == [0.5, -1.0]
    (batch,) = data.train_dataloader()
    assert sorted(map(data.decode, batch["input_ids"])) == ["one three four", "two five"]


def test_val_fraction_is_stratified_seeded_and_unseen_by_the_vocabulary():
    labels = ["common"] * 150 + ["rare"] * 49 + ["once"]
    rows = [{"text": f"word{row}", "label": label} for row, label in enumerate(labels)]

    def held_out(seed):
        data = ClassificationDataModule(rows, val_fraction=0.2, seed=seed)
        train, val = rows_in(data.train_dataloader()), rows_in(data.val_dataloader())
        assert sorted(train + val) == list(range(200))
        assert data.class_counts == Counter(labels[row] for row in train)
        assert all((batch["input_ids"] == data.tokenizers["text"].unk_id).any() for batch in data.val_dataloader())
        return val

    assert Counter(labels[row] for row in held_out(0)) == {"common": 30, "rare": 10}
    assert held_out(0) == held_out(0) != held_out(1)


def test_val_fraction_leaves_every_class_a_training_row():
    data = ClassificationDataModule(with_labels(*"aaaaaabcde"), val_fraction=0.5)
    assert min(data.class_counts.values()) == 1


def test_prediction_needs_no_labels():
    Path("lines.txt").write_text("w1 w2\n\nw3\n")
    for split in "lines.txt", with_labels(-1, -1, -1):
        (batch,) = ClassificationDataModule(labelled(9), predict=split).predict_dataloader()
        assert (sorted(batch.indices.tolist()), list(batch.keys())) == ([0, 1, 2], ["input_ids", "attention_mask"])


def test_static_shapes_are_filled_with_masked_copies():
    data = ClassificationDataModule(labelled(101), batching=Buckets(3, batch_size=16, static_shapes=True))
    batches = list(data.train_dataloader())
    assert len({batch["input_ids"].shape for batch in batches}) <= 3
    assert rows_in(batches) == list(range(101))
    assert any(not batch.row_mask.all() for batch in batches)
    for batch in batches:
        assert torch.equal(batch["labels"] != -100, batch.row_mask)
        assert batch["attention_mask"].any(1).all()


def test_drop_last_applies_to_training_only():
    data = ClassificationDataModule(labelled(10), labelled(10), batching=FixedSize(4, drop_last=True))
    assert [(batch.num_rows, batch.loss_scale) for batch in data.train_dataloader()] == [(4, 1.0)] * 2
    assert rows_in(data.val_dataloader()) == list(range(10))


def test_eval_batching_and_transform():
    data = ClassificationDataModule(
        labelled(10), labelled(10), eval_batching=FixedSize(5), transform=lambda batch: batch.pop("labels").tolist()
    )
    assert [list(map(len, loader)) for loader in (data.train_dataloader(), data.val_dataloader())] == [[10], [5, 5]]
    loader = data.val_dataloader()
    for step, labels in enumerate(loader):
        assert loader.batch_at(step)["labels"].tolist() == labels


def test_a_loader_goes_on_to_the_next_epoch_unless_told_which():
    loader = ClassificationDataModule(labelled(60), batching=MaxTokens(64)).train_dataloader()
    first, second = ([batch.indices.tolist() for batch in loader] for _ in range(2))
    assert first != second
    loader.sampler.set_epoch(1)
    assert (
        list(loader.sampler) == [b.indices.tolist() for b in loader] == [b.indices.tolist() for b in loader] == second
    )


def test_a_second_run_reads_no_row(monkeypatch):
    path = write_csv("train.csv", labelled(30))
    first = ClassificationDataModule(path, val_fraction=0.2)
    expected = labels_by_row(first.train_dataloader())
    monkeypatch.setattr("lightning_text_buckets.corpus.Corpus.blocks", lambda _: pytest.fail("rows were read"))
    for data in ClassificationDataModule(path, val_fraction=0.2), pickle.loads(pickle.dumps(first)):
        assert labels_by_row(data.train_dataloader()) == expected


def test_an_edited_file_is_read_again():
    for labels in ("a", "b"), ("b", "a"):
        data = ClassificationDataModule(write_csv("train.csv", with_labels(*labels)))
        assert [data.classes[number] for number in labels_by_row(data.train_dataloader())] == list(labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": ["a", "b", "c"]}, "text takes one column or two"),
        ({"task": "binary"}, "task must be one of"),
        ({"classes": "classes.txt"}, "classes must list"),
        ({"classes": {"pos": 1, "neg": 0}}, "classes must list"),
        ({"classes": ["a", "a"]}, "each once"),
        ({"val_fraction": 10}, "between 0 and 1, got 10"),
        ({"val_fraction": 0.1, "val": "val.csv"}, "neither val="),
        ({"batching": 4096}, "batching must be a policy"),
        ({"max_length": {"source": 5}}, r"max_length names \['source'\]"),
        ({"overlong": "cut"}, "overlong must be one of"),
        ({"seed": -1}, "seed must be"),
        ({"steps_per_epoch": 5}, "needs streaming=True"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule("train.csv", **options)


@pytest.mark.parametrize(
    ("path", "options", "rows", "classes"),
    [
        ("banking77/train.csv", {"label": "category"}, 10_003, 77),
        ("goemotions/dev.tsv", {"text": 0, "label": 1, "task": "multilabel"}, 5_426, 28),
        ("sms_spam/SMSSpamCollection", {"text": 1, "label": 0}, 5_574, 2),
        ("sms_spam/spam.csv", {"text": "v2", "label": "v1"}, 5_572, 2),
        ("kornlu/xnli.dev.ko.tsv", {"text": ["sentence1", "sentence2"], "label": "gold_label"}, 2_490, 3),
        (
            "kornlu/sts-train.tsv",
            {"text": ["sentence1", "sentence2"], "label": "score", "task": "regression"},
            5_749,
            1,
        ),
        ("jnli/valid-v1.3.json", {"text": ["sentence1", "sentence2"]}, 2_434, 3),
        ("cooking/cooking.stackexchange.txt", {"task": "multilabel"}, 15_404, 736),
    ],
)
def test_real_corpora(corpora, path, options, rows, classes):
    split = CorpusFile(corpora / path, encoding="latin-1") if path.endswith("spam.csv") else corpora / path
    data = ClassificationDataModule(split, **options)
    assert (rows_in(data.train_dataloader()), data.num_classes) == (list(range(rows)), classes)
