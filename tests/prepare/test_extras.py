import json
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_text_buckets import Buckets, ClassificationDataModule, Seq2SeqDataModule, TokenIds
from lightning_text_buckets.loading.batch import exact_extras
from tests.ranks import make_trainer
from tests.toys import Toy, write_csv

COLUMNS = {
    "id": ["007", 'a "b"', "é"],
    "count": [2**62 + 1, -2, 3],
    "price": [19.99, 2, None],
    "flag": [True, False, True],
    "features": [[0.5, 1], [2, 3], [4, 5]],
    "tags": [["a"], [], ["b", "c"]],
}
ROWS = [
    {"text": "w " * (row + 1), "label": "a", **{name: values[row] for name, values in COLUMNS.items()}}
    for row in range(3)
]


def saved_as(kind):
    if kind == "parquet":
        pd.DataFrame(ROWS).to_parquet("rows.parquet")
    elif "json" in kind:
        Path(f"rows.{kind}").write_text(json.dumps(ROWS) if kind == "json" else "\n".join(map(json.dumps, ROWS)))
    return {"list": ROWS, "pandas": pd.DataFrame(ROWS)}.get(kind, f"rows.{kind}")


@pytest.mark.parametrize("kind", ["list", "pandas", "parquet", "json", "jsonl"])
def test_a_file_with_types_gives_tensors_for_numbers_and_lists_for_the_rest(kind):
    static = Buckets(1, batch_size=4, static_shapes=True, shuffle=False)
    data = ClassificationDataModule(saved_as(kind), extras=list(COLUMNS), batching=static)
    (batch,) = data.train_dataloader()
    assert list(batch.keys()) == ["input_ids", "attention_mask", "labels"]
    assert exact_extras(batch) == COLUMNS
    assert (batch.extras["id"], batch.extras["tags"]) == (COLUMNS["id"], COLUMNS["tags"])
    for name, expected in {
        "count": [2**62 + 1, -2, 3, 3],
        "price": [19.99, 2, torch.nan, torch.nan],
        "flag": [True, False, True, True],
        "features": [[0.5, 1], [2, 3], [4, 5], [4, 5]],
    }.items():
        torch.testing.assert_close(batch.extras[name], torch.tensor(expected), equal_nan=True)
    assert batch.to("meta").extras["price"].is_meta


def test_a_csv_gives_text_unless_a_type_is_declared():
    rows = [{"text": "a", "id": "007", "n": " +007", "x": "1e2"}, {"text": "b", "id": "1", "n": "-3.0", "x": ""}]
    extras = {"id": None, "n": int, "x": "float"}
    data = ClassificationDataModule(predict=write_csv("new.csv", rows), extras=extras, tokenizer=lambda text: [1])
    (batch,) = data.predict_dataloader()
    assert (batch.extras["id"], batch.extras["n"].tolist()) == (["007", "1"], [7, -3])
    torch.testing.assert_close(batch.extras["x"], torch.tensor([100, torch.nan]), equal_nan=True)


def test_a_stream_of_pairs_keeps_each_extra_with_its_row():
    rows = [{"source": [1] * (row % 5 + 1), "target": [2], "id": row} for row in range(40)]
    data = Seq2SeqDataModule(rows, extras="id", tokenizer=TokenIds(3), streaming=True, buffer_size=16)
    assert [batch.extras["id"].tolist() == batch.indices.tolist() for batch in data.train_dataloader()] == [True] * 3


def test_a_declared_type_is_part_of_the_caches_key():
    path = write_csv("train.csv", [{"text": "a", "label": "a", "n": "1"}])
    found = [
        next(iter(ClassificationDataModule(path, extras={"n": kind}).train_dataloader())) for kind in (None, "int")
    ]
    assert [type(batch.extras["n"]) for batch in found] == [list, torch.Tensor]


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"n": "int"}, r"train\.csv, line 3: the extra 'n' must be a whole number.* but is '1,5'"),
        ({"n": "float"}, r"train\.csv, line 3: the extra 'n' must be a number"),
        ({"n": "date"}, "extras maps a column to"),
        (["m"], "no column 'm' for `extras`"),
    ],
)
def test_refusals(extras, message):
    path = write_csv("train.csv", [{"text": "a", "label": "a", "n": n} for n in ("1", "1,5")])
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule(path, extras=extras).setup("fit")


@pytest.mark.filterwarnings("error:Trying to infer the `batch_size`")
def test_logging_still_finds_the_batch_size():
    class Logs(Toy):
        def test_step(self, batch, batch_idx):
            self.log("count", batch.extras["flag"].sum().float())

    data = ClassificationDataModule(ROWS, test=ROWS, extras=["flag", "id"])
    assert make_trainer().test(Logs(), data, verbose=False) == [{"count": 2}]
