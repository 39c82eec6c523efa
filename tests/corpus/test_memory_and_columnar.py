import pickle
from collections import namedtuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_text_buckets.corpus import CorpusFile, Wanted
from tests.corpus.reading import PAIRS, TEXT_ONLY, corpus, labelled, places, read, refusal, write

RECORDS = [{"text": "é", "label": 1}, {"text": None, "label": 0}, {"text": "NA", "label": 1}]
ROWS = [("é", "1"), ("", "0"), ("NA", "1")]
TABLE = pa.Table.from_pylist(RECORDS)
Row = namedtuple("Row", ["text", "label"])


class Rows:
    def __iter__(self):
        return iter(RECORDS)


class IndexedRows:
    def __len__(self):
        return len(RECORDS)

    def __getitem__(self, index):
        return RECORDS[index % len(RECORDS)]


@pytest.mark.parametrize(
    "rows",
    [
        RECORDS,
        [Row(**record) for record in RECORDS],
        [{"text": record["text"], "label": np.int64(record["label"])} for record in RECORDS],
        Rows(),
        IndexedRows(),
        TABLE,
        pa.concat_tables([TABLE[:1], TABLE[1:1], TABLE[1:]]),
        TABLE.to_batches()[0],
        TABLE.cast(pa.schema({"text": pa.large_string(), "label": pa.float32()})),
        pd.DataFrame(RECORDS, index=[7, 3, 5]).assign(other=[object(), 1, "x"]),
        pd.DataFrame(RECORDS).astype("category"),
        pd.DataFrame(RECORDS).astype(object),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_the_same_rows_in_any_container(rows):
    assert read(rows) == ROWS
    assert corpus(rows).fingerprint() == corpus(RECORDS).fingerprint()
    assert places(rows)[2].endswith("in memory, row 2")


def test_hugging_face_datasets():
    from datasets import Dataset

    dataset = Dataset.from_list(RECORDS)
    assert read(dataset.select([2, 0])) == [ROWS[2], ROWS[0]]
    assert read(dataset.to_iterable_dataset()) == ROWS
    changed = dataset.with_transform(lambda batch: batch | {"text": ["x"] * len(batch["text"])})
    assert [text for text, _ in read(changed)] == ["x"] * 3


def test_rows_without_names():
    pairs = [("a", "b"), ("c", "d")]
    assert read(pairs, PAIRS) == read(pd.DataFrame(pairs), PAIRS) == read(np.array(pairs), PAIRS) == pairs
    assert read(pairs, labelled(1, 0)) == [("b", "a"), ("d", "c")]
    assert "position from 0 to 1" in refusal(pairs)
    assert "row 1: expected 2 values" in refusal([("a", "b"), ("c",)], PAIRS)


def test_texts_alone_in_a_series():
    assert read(pd.Series(["a", "b"]), TEXT_ONLY) == [("a",), ("b",)]


def test_token_ids_in_any_container():
    ids = [[1, 2], [3, 4]]
    for rows in (
        [{"text": np.array(row, np.int32)} for row in ids],
        [{"text": list(np.array(row))} for row in ids],
        pa.table({"text": pa.array([[0, 0], *ids], pa.list_(pa.uint16(), 2))})[1:],
        pd.DataFrame({"text": ids}),
    ):
        assert read(rows, TEXT_ONLY) == [([1, 2],), ([3, 4],)]
    assert "row 1" in refusal(pa.table({"text": [[1], [None]]}), TEXT_ONLY)


def test_fingerprints_tell_apart_where_texts_are_cut():
    splits = [["ab", "c"], ["a", "bc"], ["", ""], [["a"], ["bc"]], [["a", "bc"], []], [[], []], [[1], [2]]]
    found = {corpus([{"text": text} for text in texts], TEXT_ONLY).fingerprint() for texts in splits}
    assert len(found) == len(splits)


@pytest.mark.parametrize(
    ("split", "words"),
    [
        (iter(RECORDS), "only once"),
        (TABLE.to_reader(), "only once"),
        ({("a", "b")}, "fixed order"),
        (7, "but is 7"),
        ([], "holds no rows"),
        (["Some text to classify. " * 30], "list of dicts"),
        (["a.csv", {"text": "a"}], "only files"),
        ([*RECORDS, {"text": "a"}], "row 3: the key 'label' is missing"),
        ([*RECORDS, {"text": object(), "label": 1}], "row 3: `text` must be"),
        (pd.DataFrame({"sentence": ["a"]}), "The columns found are 'sentence'"),
    ],
)
def test_refusals(split, words):
    assert words in refusal(split)


def save(table, name):
    if name.endswith(".parquet"):
        pq.write_table(table, name, row_group_size=2000)
    else:
        with (pa.ipc.new_stream if name.endswith(".arrow") else pa.ipc.new_file)(name, table.schema) as writer:
            writer.write_table(table)
    return name


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
def test_columnar_files(name):
    assert read(save(TABLE, name)) == ROWS
    assert places(name)[1] == f"{name}, row 1"
    nested = pa.table({"id": [1, 2], "pair": [{"en": "cat", "de": ["Katze"]}, None]})
    assert read(save(nested, name), {"text": Wanted(("pair.en", "pair.de"))}) == [("cat", ["Katze"]), ("", [])]
    assert f"{name} cannot be read" in refusal(write(name, "not what its name says"))


@pytest.mark.parametrize("container", ["parquet", "table", "list"])
def test_blocks_are_bounded(container):
    records = [{"text": f"{n % 3}" * 4000, "label": n} for n in range(3000)]
    table = pa.Table.from_pylist(records)
    split = save(table, "a.parquet") if container == "parquet" else table if container == "table" else records
    copy = pickle.loads(pickle.dumps(corpus(split)))
    assert max(block.fields["text"][0].get_total_buffer_size() for block in copy.blocks()) <= 4 << 20
    assert [label for _, label in read(split)] == [str(n) for n in range(3000)]


def test_a_large_record_in_parquet_is_refused():
    name = save(pa.table({"text": ["a", "b" * 2000], "label": [1, 2]}), "a.parquet")
    assert "a.parquet, row 1: the record is longer" in refusal(CorpusFile(name, max_record_bytes=1000))
