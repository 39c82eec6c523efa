"""Labels mean what the data says."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_text_buckets import ClassificationDataModule, Mix, TokenIds
from tests.tasks.test_classification import labels_by_row, with_labels
from tests.toys import rows_in, write_csv

NAMES = ["entail", "neutral", "contra"]
BYTES = TokenIds(256, encode=lambda text: list(text.encode()))

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def class_labelled(labels=(0, 2), names=NAMES):
    label = datasets.ClassLabel(names=names)
    features = {"text": datasets.Value("string"), "label": [label] if isinstance(labels[0], list) else label}
    return datasets.Dataset.from_list(with_labels(*labels), datasets.Features(features))


def as_parquet(dataset):
    dataset.to_parquet("a.parquet")
    return "a.parquet"


def as_arrow(dataset):
    dataset.save_to_disk("saved")
    return "saved/*.arrow"


CONTAINERS = {
    "Dataset": lambda dataset: dataset,
    "IterableDataset": lambda dataset: dataset.to_iterable_dataset(),
    "transformed": lambda dataset: dataset.with_transform(lambda rows: rows),
    "Table": lambda dataset: pq.read_table(as_parquet(dataset)),
    "parquet": as_parquet,
    "arrow": as_arrow,
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_class_label_keeps_its_names_and_numbers_and_is_reordered_by_name(container, streaming):
    split, options = CONTAINERS[container](class_labelled()), {"streaming": streaming, "tokenizer": BYTES}
    data = ClassificationDataModule(split, **options)
    assert (data.classes, labels_by_row(data.train_dataloader())) == (NAMES, [0, 2])
    for classes in NAMES[::-1], ["CONTRA", "Neutral", "entail"]:
        assert labels_by_row(ClassificationDataModule(split, classes=classes, **options).train_dataloader()) == [2, 0]


def test_class_labels_agree_across_corpora_that_number_or_name_them():
    backwards = class_labelled([0, 1], NAMES[::-1])
    train = Mix({"a": class_labelled(), "b": backwards, "c": with_labels(1, 0)})
    data = ClassificationDataModule(train, val=backwards, test=with_labels("contra"))
    assert (data.classes, labels_by_row(data.train_dataloader())) == (NAMES, [0, 2, 2, 1, 1, 0])
    assert (labels_by_row(data.val_dataloader()), labels_by_row(data.test_dataloader())) == ([2, 1], [2])
    numbered = ClassificationDataModule(with_labels(0, 1, 2), val=class_labelled())
    assert labels_by_row(numbered.val_dataloader()) == [0, 2]


def test_the_same_numbers_under_other_names_share_no_cache_entry():
    for names, expected in (NAMES, [0, 2]), (NAMES[::-1], [2, 0]):
        data = ClassificationDataModule(class_labelled(names=names), classes=NAMES)
        assert labels_by_row(data.train_dataloader()) == expected


def test_the_name_of_a_class_label_may_mark_unlabelled_rows():
    data = ClassificationDataModule(class_labelled([0, 1, 2]), unlabelled=["neutral"])
    assert (data.classes, labels_by_row(data.train_dataloader())) == (NAMES, [0, 2])


def test_a_list_of_class_labels():
    data = ClassificationDataModule(class_labelled([[0, 2], []]), task="multilabel")
    assert (data.classes, labels_by_row(data.train_dataloader())) == (NAMES, [[1, 0, 1], [0, 0, 0]])


def test_other_names_stand_only_for_a_class_label_whose_names_are_numbers():
    classes = ["yes", "neutral", "no"]
    with pytest.raises(ValueError, match=r"calls its classes \['entail'.* in use are \['yes'"):
        ClassificationDataModule(class_labelled(), classes=classes).setup()
    numbered = class_labelled(names=["LABEL_0", "LABEL_1", "LABEL_2"])
    assert labels_by_row(ClassificationDataModule(numbered, classes=classes).train_dataloader()) == [0, 2]
    with pytest.raises(ValueError, match="row 0: the label 'entail' is not among"):
        ClassificationDataModule(class_labelled(), classes=["neutral", "yes", "no"]).setup()


@pytest.mark.parametrize("mark", [-100, "-100.0", -1])
def test_a_number_that_marks_unlabelled_rows_is_refused(mark):
    path = write_csv("a.csv", with_labels(0, 1, mark))
    with pytest.raises(ValueError, match=rf"a.csv, line 4: the label {float(mark):g} often marks.*unlabelled=\["):
        ClassificationDataModule(path).setup()
    assert ClassificationDataModule(path, unlabelled=[int(float(mark))]).class_counts == {"0": 1, "1": 1}


@pytest.mark.parametrize("mark", ["-", "NaN", "nan", "N/A", "?", "None", "null", "<NA>", "-999", "#REF!", "#DIV/0!"])
def test_another_mark_is_refused_and_can_be_dropped(mark, caplog):
    path = write_csv("a.csv", with_labels("yes", mark, "no"))
    with pytest.raises(ValueError, match=r"a.csv, line 3: the label .* often marks.*unlabelled=.*classes="):
        ClassificationDataModule(path).setup()
    assert ClassificationDataModule(path, classes=["yes", "no", mark]).class_counts[mark] == 1
    data = ClassificationDataModule(path, test=path, predict=path, unlabelled=[mark])
    assert (data.classes, labels_by_row(data.train_dataloader())) == (["no", "yes"], [1, 0])
    assert (rows_in(data.test_dataloader()), rows_in(data.predict_dataloader())) == ([0, 2], [0, 1, 2])
    assert "test: of 3 rows, 1 dropped for being unlabelled" in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("rows", "options", "labels"),
    [
        (with_labels("a", "", "b"), {"unlabelled": [""], "classes": list("ab")}, [0, 1]),
        (pd.DataFrame(with_labels(0, None, 1)), {"unlabelled": [float("nan")], "classes": [0, 1]}, [0, 1]),
        (class_labelled([0, -1, 2]), {"unlabelled": [-1]}, [0, 2]),
        (with_labels(0, -100, 1), {"unlabelled": np.array([-1, -100]), "classes": [0, 1]}, [0, 1]),
        (with_labels(0.5, "-", 2), {"unlabelled": ["-"], "task": "regression"}, [0.5, 2]),
        (with_labels("a", "?", ""), {"unlabelled": ["?"], "task": "multilabel", "classes": ["a"]}, [[1], [0]]),
    ],
)
def test_unlabelled_rows_are_dropped_in_every_task_and_mode(rows, options, labels, streaming, caplog):
    loader = ClassificationDataModule(rows, streaming=streaming, tokenizer=BYTES, **options).train_dataloader()
    assert (rows_in(loader), labels_by_row(loader)) == ([0, 2], labels)
    assert "1 dropped for being unlabelled" in caplog.text


def test_val_fraction_is_a_share_of_the_labelled_rows():
    data = ClassificationDataModule(with_labels(*"ab--" * 10), val_fraction=0.2, unlabelled=["-"])
    assert (sorted(labels_by_row(data.val_dataloader())), data.class_counts) == ([0, 0, 1, 1], {"a": 8, "b": 8})


@pytest.mark.parametrize(
    "labels",
    [["+", "-"], ["none", "some"], ["C#", "C", "C++", "R&D"], ["A", "A-", "A+"], [".net", "net"], ["label", "other"]],
)
def test_real_classes_load(labels):
    assert ClassificationDataModule(with_labels(*labels)).num_classes == len(labels)


@pytest.mark.parametrize("other", "#;| /:~、，")
@pytest.mark.parametrize("labels", [["a,b", "a", "b"], ["a,b", "b,c", "c,a"]])
def test_another_separator_is_refused(labels, other):
    path = write_csv("a.csv", with_labels(*(label.replace(",", other) for label in labels)))
    with pytest.raises(ValueError, match=rf"a.csv, line 2: .*label_separator='\{other}'"):
        ClassificationDataModule(path, task="multilabel").setup()
    data = ClassificationDataModule(path, task="multilabel", label_separator=other)
    assert labels_by_row(data.train_dataloader())[0][:2] == [1, 1]


SAVED_AS = [str, json.dumps, lambda row: str(tuple(row)), lambda row: str(set(row)), lambda row: str(np.array(row))]


@pytest.mark.parametrize("save", [*SAVED_AS, lambda row: str(list(np.array(row)))])
@pytest.mark.parametrize("classes", [["a, b", "it's", "é"], [1, 2, 30]])
def test_a_list_saved_as_text_is_read(save, classes):
    path = write_csv("a.csv", with_labels(save(classes[:2]), save(classes[2:]), save([])))
    data = ClassificationDataModule(path, task="multilabel")
    assert data.classes == list(map(str, classes))
    assert labels_by_row(data.train_dataloader()) == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("labels", [["('a', 'b')", "('b')"], ["[u'a', u'b']", "[u'b']"]])
def test_a_list_from_python_2_and_a_tuple_without_its_comma_are_read(labels):
    data = ClassificationDataModule(with_labels(*labels), task="multilabel")
    assert (data.classes, labels_by_row(data.train_dataloader())) == (["a", "b"], [[1, 1], [0, 1]])


@pytest.mark.parametrize("label", ["frozenset({'a', 'b'})", "array(['a', 'b'], dtype=object)", "food (hot, cold)"])
def test_a_label_that_is_cut_inside_its_brackets_is_refused(label):
    with pytest.raises(ValueError, match=r"row 1: .* was cut at ',' inside its brackets.*label_separator="):
        ClassificationDataModule(with_labels(":(,:)", label), task="multilabel").setup()


def test_brackets_in_the_name_of_a_class_stay():
    data = ClassificationDataModule(with_labels("(other)", "(a) x,y (b)"), task="multilabel")
    assert data.classes == ["(a) x", "(other)", "y (b)"]


@pytest.mark.parametrize(
    "save", [list, *SAVED_AS[:3], lambda row: str(np.array(row, float)), lambda row: str(row)[1:-1]]
)
@pytest.mark.parametrize("hot", [[[0, 1], [1, 0]], [[1, 1, 0], [0, 0, 0], [0, 1, 0]]])
def test_zeros_and_ones_are_refused_until_they_are_declared(hot, save):
    rows = with_labels(*map(save, hot))
    for classes in None, list("zyx")[: len(hot)]:
        with pytest.raises(ValueError, match=r"row 0: .*a 0 or 1 for each class.*multi_hot=True"):
            ClassificationDataModule(rows, task="multilabel", classes=classes).setup()
        data = ClassificationDataModule(rows, task="multilabel", multi_hot=True, classes=classes)
        assert (labels_by_row(data.train_dataloader()), data.num_classes) == (hot, len(hot))


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ([[0, 1], [1]], None, "row 1: expected 2 values"),
        ([[0, 1], [2, 0]], None, "row 1: expected a 0 or 1 for each class, got '2'"),
        ([[0, 1]], list("abc"), "row 0: the row has 2 values, and there are 3 classes"),
    ],
)
def test_bad_zeros_and_ones_are_named(labels, classes, message):
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule(with_labels(*labels), task="multilabel", multi_hot=True, classes=classes).setup()


@pytest.mark.parametrize("streaming", [False, True])
def test_a_column_for_each_class(streaming):
    Path("a.csv").write_text(
        "text,toxic,insult,threat\nyou fool,1,1,0\nnice,0,0,0\nwatch out,1.0,False,1\nhm,-1,-1,-1\n"
    )
    columns = ["toxic", "insult", "threat"]
    options = {"task": "multilabel", "label": columns, "streaming": streaming, "tokenizer": BYTES}
    with pytest.raises(ValueError, match=r"a.csv, line 5: .*unlabelled=\['-1'\]"):
        list(ClassificationDataModule("a.csv", **options).train_dataloader())
    data = ClassificationDataModule("a.csv", predict=[{"text": "new"}], unlabelled=[-1], **options)
    assert (data.classes, labels_by_row(data.train_dataloader())) == (columns, [[1, 1, 0], [0, 0, 0], [1, 0, 1]])
    assert rows_in(data.predict_dataloader()) == [0]
    backwards = ClassificationDataModule("a.csv", classes=columns[::-1], unlabelled=[-1], **options)
    assert labels_by_row(backwards.train_dataloader())[0] == [0, 1, 1]


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        (["1,5", "4,25", "-3"], {}, [1.5, 4.25, -3]),
        (["1,125", "0,250"], {}, [1.125, 0.25]),
        (["1,125"], {"decimal_comma": True}, [1.125]),
        (["1,234"], {}, "line 2: .*got '1,234'.*decimal_comma=True"),
        (["1,5", "1.234"], {"decimal_comma": True}, "line 3: .*such as 2,5, got '1.234'"),
    ],
)
def test_decimal_commas(scores, options, expected):
    Path("a.csv").write_text("text;score\n" + "".join(f"some text;{score}\n" for score in scores))
    data = ClassificationDataModule("a.csv", label="score", task="regression", **options)
    if isinstance(expected, list):
        assert labels_by_row(data.train_dataloader()) == expected
    else:
        with pytest.raises(ValueError, match=expected):
            data.setup()


def test_a_damaged_page_of_parquet_is_refused():
    table = pa.Table.from_pylist(with_labels("a", "b"))
    pq.write_table(table, "a.parquet", compression="none", write_page_checksum=True, write_statistics=False)
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes().replace(b"row 1", b"row 7"))
    with pytest.raises(ValueError, match=r"a.parquet cannot be read: .*checksum"):
        ClassificationDataModule("a.parquet").setup()


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("banking77/train.csv", {"label": "category"}),
        ("goemotions/dev.tsv", {"text": 0, "label": 1, "task": "multilabel"}),
        ("cooking/cooking.stackexchange.txt", {"task": "multilabel"}),
        ("jnli/valid-v1.3.json", {"text": ["sentence1", "sentence2"]}),
    ],
)
def test_real_corpora_load(corpora, path, options):
    assert ClassificationDataModule(corpora / path, **options).num_classes > 2


def test_lists_of_two_class_labels_are_no_rows_of_zeros_and_ones():
    data = ClassificationDataModule(class_labelled([[0, 1], [1, 0]]), task="multilabel")
    assert labels_by_row(data.train_dataloader()) == [[1, 1, 0]] * 2
