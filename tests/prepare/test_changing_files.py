"""All parts of a split come from one version of its files. A change is an error, and leaves nothing in the cache."""

import gzip
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lightning_text_buckets import ClassificationDataModule, Seq2SeqDataModule, TokenIds
from lightning_text_buckets.corpus import CorpusError
from tests.releases import cases
from tests.toys import labelled, pairs, write_csv

ROWS = labelled(40)


def aligned(rows):
    for field in "text", "label":
        Path(field).write_text("".join(f"{row[field]}\n" for row in rows))
    return {"text": "text", "label": "label"}


def compressed(rows):
    Path("a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode(), mtime=0))
    return "a.jsonl.gz"


def in_place(rows, held=[]):  # noqa: B006 - the same list each time
    held[:] = rows
    return held


WRITERS = {
    "csv": lambda rows: write_csv("a.csv", rows),
    "compressed": compressed,
    "parquet": lambda rows: pd.DataFrame(rows).to_parquet("a.parquet") or "a.parquet",
    "aligned": aligned,
    "memory": in_place,
}


def rows_read(data):
    found = {}
    for loader in filter(None, [data.train_dataloader(), data.val_dataloader()]):
        for batch in loader:
            for row, ids, label in zip(batch.indices.tolist(), batch["input_ids"], batch["labels"], strict=True):
                found[row] = {"text": data.decode(ids), "label": data.classes[label]}
    return [found[row] for row in sorted(found)]


@pytest.mark.parametrize("edited", [ROWS[::-1], ROWS * 2, ROWS[:9]], ids=["reordered", "longer", "shorter"])
@pytest.mark.parametrize("asked", [["num_classes"], ["num_classes", "vocab_size"]], ids=" and ".join)
@pytest.mark.parametrize("kind", WRITERS)
def test_a_change_between_two_passes_is_refused_and_poisons_no_later_run(kind, asked, edited):
    write = WRITERS[kind]
    data = ClassificationDataModule(write(ROWS), val_fraction=0.1)
    assert all(getattr(data, name) for name in asked)
    write(edited)
    with pytest.raises(CorpusError, match="has changed while it was in use"):
        data.train_dataloader()
    assert rows_read(ClassificationDataModule(write(ROWS), val_fraction=0.1)) == ROWS


def test_a_change_that_keeps_the_size_and_the_time_is_found():
    data = ClassificationDataModule(write_csv("a.csv", ROWS))
    assert data.num_classes == 3
    before = Path("a.csv").stat()
    os.utime(write_csv("a.csv", ROWS[::-1]), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CorpusError, match=r"a\.csv has changed"):
        data.train_dataloader()


def test_the_same_bytes_written_again_are_no_change():
    data = ClassificationDataModule(write_csv("a.csv", ROWS))
    assert data.num_classes == 3
    write_csv("a.csv", ROWS)
    assert rows_read(data) == ROWS


def test_a_split_that_is_prepared_needs_its_file_no_more():
    data = ClassificationDataModule(write_csv("a.csv", ROWS))
    data.setup("fit")
    write_csv("a.csv", ROWS[::-1])
    assert rows_read(data) == ROWS


def test_a_copy_for_another_process_holds_to_the_version_that_it_has_learned_from():
    data = ClassificationDataModule(write_csv("a.csv", ROWS))
    assert data.vocab_size
    write_csv("a.csv", ROWS[::-1])
    with pytest.raises(CorpusError, match=r"a\.csv has changed"):
        pickle.loads(pickle.dumps(data)).train_dataloader()


def overwrite_once(text):
    if text == pairs(100)[0]["source"] and Path("next.csv").exists():  # a row, and no probe of the function
        shutil.copyfile("next.csv", "a.csv")
        Path("next.csv").unlink()
    return [1]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_file_that_is_written_to_during_a_pass_is_refused(streaming):
    rows = [row | {"other": "x" * 30_000} for row in pairs(100)]  # several blocks
    write_csv("a.csv", rows)
    write_csv("next.csv", rows[::-1])
    data = Seq2SeqDataModule("a.csv", tokenizer=TokenIds(2, encode=overwrite_once), streaming=streaming)
    with pytest.raises(CorpusError, match=r"a\.csv has changed"):
        list(data.train_dataloader())
    manifests = Path(os.environ["LTB_CACHE_DIR"]).rglob("manifest.json")
    assert not any("train: tokens" in each.read_text() for each in manifests)


def test_entries_of_version_1_are_not_read(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lightning_text_buckets.store.cache.VERSION", 1)
        patch.setattr("lightning_text_buckets.tokens.WordVocab.fit", lambda *_: cases.vocabulary())
        assert ClassificationDataModule([{"text": "new words", "label": "a"}]).vocab_size > 6
    assert ClassificationDataModule([{"text": "new words", "label": "a"}]).vocab_size == 6


def test_a_new_reader_retires_cache_entries_and_no_checkpoint(monkeypatch):
    stored = cases.FIXTURES / "v1"
    (steps,) = json.loads((stored / "resumed.json").read_text())["mix"]
    entries = []
    for version in 1, 2:
        monkeypatch.setattr("lightning_text_buckets.prepare.pipeline.READER_VERSION", version)
        monkeypatch.setattr("lightning_text_buckets.corpus.splits.READER_VERSION", version)
        assert cases.train("mix", stored / "mix.ckpt") == steps
        entries.append(len(list(Path(os.environ["LTB_CACHE_DIR"]).rglob("manifest.json"))))
    assert entries[1] == 2 * entries[0]


def test_rows_that_come_in_a_new_order_each_time_are_read_once():
    class Shuffling:
        def __iter__(self):
            return iter(random.sample(ROWS, len(ROWS)))

    assert sorted(rows_read(ClassificationDataModule(Shuffling())), key=str) == sorted(ROWS, key=str)


def test_a_label_that_came_with_a_change_is_blamed_on_the_change():
    write_csv("train.csv", labelled(9))
    data = ClassificationDataModule("train.csv")
    assert (data.num_classes, data.vocab_size > 3) == (3, True)
    write_csv("train.csv", [*labelled(9), {"text": "w1", "label": "new"}])
    with pytest.raises(ValueError, match=r"train\.csv has changed while it was in use"):
        data.train_dataloader()
