import csv
import json
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_text_buckets import Buckets, ClassificationDataModule, MaxTokens, OrderedPredictions, Seq2SeqDataModule
from tests.ranks import make_trainer
from tests.toys import labelled, pairs


def predict(step, data, path=None, package=pl, **options):
    class Model(package.LightningModule):
        def predict_step(self, batch, batch_idx):
            return step(batch)

    gatherer = OrderedPredictions(path)
    make_trainer(package, callbacks=[gatherer], **options).predict(Model(), data)
    return gatherer.predictions


def texts(count=50, **options):
    return ClassificationDataModule(labelled(count), predict=labelled(count), **{"batching": MaxTokens(64)} | options)


@pytest.mark.parametrize("package", [pl, lightning.pytorch])
def test_class_numbers_become_names_in_file_order(package):
    assert predict(lambda batch: batch.indices % 3, texts(), package=package) == [row["label"] for row in labelled(50)]


def test_ids_become_text_after_a_transform_and_without_filler():
    rows = pairs(50)
    static = Buckets(3, batch_size=16, static_shapes=True)
    data = Seq2SeqDataModule(rows, predict=rows, batching=static, transform=lambda batch: (batch["input_ids"],))
    assert predict(lambda batch: batch[0], data) == [row["source"] for row in rows]


def test_spawned_ranks_need_a_path():
    with pytest.raises(Exception, match="give OrderedPredictions a path"):
        predict(lambda batch: batch.indices % 3, texts(), strategy="ddp_fork")


def test_truth_values_become_lists_of_names():
    def step(batch):
        return batch.indices[:, None] % torch.tensor([2, 3, 5]) == 1

    assert predict(step, texts(4, task="multilabel"), "out.txt") == [[], ["a", "b", "c"], [], ["a"]]
    assert Path("out.txt").read_text() == "\na,b,c\n\na\n"


def test_floats_and_dicts_stay_as_they_are():
    assert predict(lambda batch: batch.indices / 2, texts(3)) == [0.0, 0.5, 1.0]
    found = predict(lambda batch: {"row": batch.indices, "half": (batch.indices / 2).numpy()}, texts(3))
    assert found == [{"row": row, "half": row / 2} for row in range(3)]


@pytest.mark.parametrize("name", ["out.jsonl", "new/folder/out.txt"])
def test_no_line_break_shifts_the_rows(name):
    said = [f"é{row}{mark}end" for row, mark in enumerate(["\n", "\r", "\r\n", "\x0b", "\x1c", "\x85", "\u2028", " "])]
    predict(lambda batch: [said[row] for row in batch.indices], texts(len(said)), name)
    lines = Path(name).read_text(encoding="utf-8").splitlines()
    if name.endswith(".jsonl"):
        assert list(map(json.loads, lines)) == [{"index": row, "prediction": text} for row, text in enumerate(said)]
    else:
        assert lines == [f"é{row} end" for row in range(len(said))]


def test_rows_that_were_left_out_keep_their_places():
    found = predict(lambda batch: batch.indices.double(), texts(), "out.txt", limit_predict_batches=2)
    assert None in found
    assert all(value in (None, row) for row, value in enumerate(found))
    assert len(Path("out.txt").read_text().splitlines()) == len(found) == 50


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda batch: None, "an item for each"),
        (lambda batch: [0] * (batch.num_rows + 1), "an item for each"),
        (lambda batch: (batch.indices,) * batch.num_rows, "an item for each"),
        (lambda batch: [-1] * batch.num_rows, "class -1, but there are 3"),
    ],
)
def test_outputs_that_do_not_match_the_rows_are_refused(step, message):
    with pytest.raises(ValueError, match=message):
        predict(step, texts())


def test_another_loader_or_a_folder_is_refused_before_any_step():
    with pytest.raises(ValueError, match="one loader of a text DataModule"):
        predict(pytest.fail, DataLoader([1, 2]))
    with pytest.raises(IsADirectoryError):
        predict(pytest.fail, texts(), ".")


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.CSV", ","), ("out.tsv", "\t")])
def test_in_a_table_text_stays_text_and_numbers_stay_numbers(name, delimiter):
    cases = [
        *((text, [text]) for text in ["a,b", "a\tb", '"a', 'say "é"', "", "1=1", "-", "+", "-1", "+2.5e3", "a;=1+1"]),
        *((text, [f"'{text}"]) for text in ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =1", "\t=1"]),
        ("\n=1\r\n+1", ["'\n=1\r\n+1"]),
        ("def f():\n\n    return\r1\n", ["def f():\n\n    return\r1\n"]),
        (-1.5, ["-1.5"]),
        ([-0.5, 1e-9], ["-0.5", "1e-09"]),
        (["=a", "b"], ["'=a,b"]),
        ([], [""]),
        (None, [""]),
        ({"p": 0.5, "q": "x"}, ['{"p": 0.5, "q": "x"}']),
    ]
    predict(lambda batch: [cases[row][0] for row in batch.indices], texts(len(cases)), name)
    with Path(name).open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file, delimiter=delimiter, strict=True)) == [cells for _, cells in cases]
    assert '"a;=1+1"' in Path(name).read_text(encoding="utf-8")  # some spreadsheets split at a semicolon


def test_a_file_of_the_datamodule_is_not_overwritten():
    Path("new.csv").write_text("text\nw1\n")
    with pytest.raises(ValueError, match="would be overwritten"):
        predict(lambda batch: [0], ClassificationDataModule(labelled(9), predict="n*.csv"), "new.csv")
    assert Path("new.csv").read_text() == "text\nw1\n"


@pytest.mark.parametrize("values", [[2.0, -1.0, 0.0], [0.9, 0.9, 0.9], [0.5, 0.5]])
def test_scores_that_are_no_probabilities_of_the_classes_are_refused(values):
    with pytest.raises(ValueError, match="a probability for each of the 3 classes"):
        texts().read_scores(values)


@pytest.mark.parametrize("name", ["out.json", "out.xlsx", "out.csv.gz"])
def test_a_name_that_promises_another_format_is_refused(name):
    with pytest.raises(ValueError, match="are not written as"):
        OrderedPredictions(name)


def test_labels_that_hold_a_comma_stay_apart():
    predict(lambda batch: [[["a,b", "c"], ["a", "b"]][row] for row in batch.indices], texts(2), "out.txt")
    assert Path("out.txt").read_text().splitlines() == ['["a,b", "c"]', "a,b"]
