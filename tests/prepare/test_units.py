"""A split is a view over units, which are built once, by whoever comes first."""

import json
import mmap
import os
import resource
import shutil
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from lightning_text_buckets import (
    CausalLMDataModule,
    CharVocab,
    ClassificationDataModule,
    CorpusError,
    ExampleTable,
    MaxTokens,
    QuestionAnsweringDataModule,
    Task,
    TextDataModule,
)
from lightning_text_buckets.corpus.sources import files
from lightning_text_buckets.store import joined, writer
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.store.inventory import list_entries, prune
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import OneWeight
from tests.tasks.test_every_task import TASKS
from tests.toys import labelled, pairs, rows_in, write_csv


@pytest.fixture
def small_units(monkeypatch):
    """A file of 20 kB is split, and a unit with a page of tokens is mapped."""
    monkeypatch.setattr("lightning_text_buckets.corpus.units.LEAST_BYTES_TO_SPLIT", 20_000)
    monkeypatch.setattr(joined, "_ALIGNMENT", mmap.PAGESIZE)
    monkeypatch.setattr(writer, "OWN_FILE_BYTES", mmap.PAGESIZE)


@dataclass(frozen=True)
class Logged(Task):
    """Notes the process and the first row of each block that it encodes. A file called `stop` ends it at a row."""

    seconds: float = 0.0

    def encode(self, block, context):
        if Path("stop").exists() and Path("stop").read_text() in block.locate(0):
            Path("stop").unlink()
            os._exit(1)
        time.sleep(self.seconds)
        with Path("encoded.log").open("a") as log:
            log.write(f"{os.getpid()} {block.locate(0)}\n")
        fields = context.tokenize(block)
        return ExampleTable(fields, fields["text"].lengths, {}, block.locate)


def encoded():
    """The process and the file of each block that was encoded since the last call."""
    lines = Path("encoded.log").read_text().splitlines() if Path("encoded.log").exists() else []
    Path("encoded.log").unlink(missing_ok=True)
    return [tuple(line.replace(",", "").split()[:2]) for line in lines]


def write_jsonl(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def write_shards(count, rows=5, first=0):
    if not Path("words.json").exists():
        ClassificationDataModule(labelled(99), cache_dir="other").tokenizers["text"].save("words.json")
    for number in range(first, first + count):
        write_jsonl(f"{number}.jsonl", labelled(rows, seed=number))


def shards(seconds=0.0, **options):
    return TextDataModule(Logged(seconds), "*.jsonl", tokenizer="words.json", batching=MaxTokens(2048), **options)


def batches_of(data):
    def plain(value):
        return value.tolist() if isinstance(value, torch.Tensor) else repr(value)

    loaders = filter(None, [data.train_dataloader(), data.val_dataloader()])
    return [
        (batch.indices.tolist(), batch.num_targets, [(key, plain(each)) for key, each in batch.items()], batch.extras)
        for loader in loaders
        for batch in loader
    ]


def mapped_units():
    folder = Cache().directory / "tokens-v3"
    metas = (json.loads(each.read_text())["manifest"]["meta"] for each in folder.glob("*/manifest.json"))
    return [folder / name for meta in metas if "layouts" in (meta or ()) for name, _ in meta["units"]]


@pytest.mark.parametrize("task", [task for task in TASKS if task != "dataset"])
def test_every_task_has_the_batches_of_one_file_over_units_that_workers_built(task, small_units):
    module, more, options = TASKS[task]
    sides = zip(labelled(1250), pairs(1250), strict=True)
    rows = [text | pair | more(row) | {"id": f"n{row}"} for row, (text, pair) in enumerate(sides)]
    cuts = [0, 7, 607, 620, 640, 1240, 1250]
    paths = [write_csv(f"{start}.csv", rows[start:stop]) for start, stop in pairwise(cuts)]
    options = {key: each for key, each in options.items() if key != "classes" or task != "multiclass"}
    options |= {"extras": "id", "val_fraction": 0.1, "batching": MaxTokens(4096)}
    whole, data = module(train=write_csv("all.csv", rows), **options), module(train=paths, **options)
    with ProcessPoolExecutor(1) as executor:
        data.fill_cache(executor)
    assert len(set(mapped_units())) >= 2
    assert batches_of(data) == batches_of(whole)
    if data.known_classes:
        assert data.class_counts == whole.class_counts


def test_windows_of_a_split_file_keep_their_rows_and_its_digest(small_units, monkeypatch):
    def make(**options):
        return CausalLMDataModule("a.jsonl", text="text", tokenizer=CharVocab(), max_length=32, **options)

    write_jsonl("a.jsonl", labelled(1500))
    data = make()
    batches, state = batches_of(data), data.state_dict()
    assert len(mapped_units()) > 3
    monkeypatch.setattr("lightning_text_buckets.corpus.units.LEAST_BYTES_TO_SPLIT", 1 << 30)
    assert (batches_of(whole := make(cache_dir="whole")), whole.state_dict()) == (batches, state)


def test_errors_in_a_split_file_are_those_of_the_whole(small_units):
    rows = [row | {"label": 2} for row in labelled(1500)]
    write_jsonl("a.jsonl", [*rows, {"text": "Total", "label": 3000}])
    with pytest.raises(CorpusError, match=r"a\.jsonl, line 1501: .*(total|sum)"):
        ClassificationDataModule("a.jsonl", task="regression").setup()
    rows[1200]["label"] = rows[1400]["label"] = "much"
    write_jsonl("a.jsonl", rows)
    with ThreadPoolExecutor(2) as executor, pytest.raises(CorpusError, match=r"a\.jsonl, line 1201: "):
        ClassificationDataModule("a.jsonl", task="regression").fill_cache(executor)


def test_a_new_file_costs_only_itself_and_copies_no_large_unit(small_units, monkeypatch):
    monkeypatch.setattr("lightning_text_buckets.corpus.units.LEAST_BYTES_TO_SPLIT", 1 << 30)
    write_shards(3, rows=500, first=1)
    shards().setup()
    assert len(encoded()) == 3
    write_shards(1)
    batches = batches_of(shards())
    assert [file for _, file in encoded()] == ["0.jsonl"]
    assert (len(mapped_units()), len(set(mapped_units()))) == (6, 3)
    assert batches == batches_of(shards(cache_dir="fresh"))


def test_many_tiny_files_share_entries_and_a_new_one_costs_only_its_group(monkeypatch):
    write_shards(100, rows=2, first=1)
    apart = batches_of(shards(cache_dir="apart"))
    monkeypatch.setattr("lightning_text_buckets.prepare.units.MANY_FILES", 100)
    monkeypatch.setattr("lightning_text_buckets.prepare.units._USUAL_GROUP", 8)
    assert batches_of(shards()) == apart
    assert 4 < len(list_entries(Cache())) < 30
    encoded()
    write_shards(1)
    shards().setup()
    assert len(encoded()) == 1
    write_jsonl("50.jsonl", [{"text": "w1", "label": "a"}, {"text": "w1", "label": "d"}])
    with pytest.raises(CorpusError, match=r"50\.jsonl, line 2: "):
        ClassificationDataModule("*.jsonl", classes=list("abc")).setup()


def test_a_killed_build_keeps_its_finished_units():
    write_shards(5)
    Path("stop").write_text("3.jsonl")
    if not (child := os.fork()):
        shards().setup()
    os.waitpid(child, 0)
    assert len(encoded()) == 3
    assert rows_in(shards().train_dataloader()) == list(range(25))
    assert [file for _, file in encoded()] == ["3.jsonl", "4.jsonl"]
    assert not list(Cache().directory.rglob("*.partial"))


def test_a_mapped_unit_is_spared_while_in_use_and_built_again_if_pruned_or_damaged(small_units):
    write_shards(2, rows=3000)
    batches, data = batches_of(shards()), shards()
    data.setup()
    prune(Cache(), max_size=0)
    units = mapped_units()
    assert {each.path for each in list_entries(Cache())} > set(units) != set()
    del data
    encoded()
    shutil.rmtree(units[0])
    (units[1] / "0.bin").write_bytes(b"damage")
    with pytest.warns(UserWarning, match="is damaged"):
        assert batches_of(shards()) == batches


def test_many_units_keep_no_file_open_and_stay_within_the_mappings(small_units, monkeypatch):
    monkeypatch.setattr("lightning_text_buckets.corpus.units.LEAST_BYTES_TO_SPLIT", 1 << 30)
    monkeypatch.setattr(joined, "MOST_MAPPINGS", 60)
    write_shards(40, rows=500)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 25, hard))  # noqa: PTH208
    try:
        data = shards()
        batch = next(iter(data.train_dataloader()))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert len(mapped_units()) == 30
    texts = [row["text"] for number in range(40) for row in labelled(500, seed=number)]
    assert data.decode(batch) == [texts[row] for row in batch.indices]


def test_a_warm_start_reads_no_file_and_a_change_of_the_same_size_and_time_is_found(monkeypatch):
    def write(label):
        return write_jsonl("1.jsonl", [{"text": "w1", "label": label, "unread": "x" * (1 << 20)}] * 2)

    def classes():
        data = ClassificationDataModule("*.jsonl")
        data.setup()
        return data.classes

    write_shards(1)
    Path("2.jsonl").touch()
    before = Path(write("d")).stat()
    assert classes() == list("abcd")
    opened, open_local = [], files.StoredFile._open_local
    monkeypatch.setattr(files.StoredFile, "_open_local", lambda file: opened.append(file.name) or open_local(file))
    with pytest.warns(UserWarning, match="2.jsonl is empty"):
        assert (classes(), opened) == (list("abcd"), ["2.jsonl"])

    begun = ClassificationDataModule("*.jsonl", max_length=7)
    assert begun.classes
    os.utime(write("e"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert classes() == list("abce")
    with pytest.raises(CorpusError, match=r"1\.jsonl has changed"):
        begun.setup()


def test_what_a_task_learns_from_the_rows_is_not_read_again(monkeypatch):
    write_jsonl("a.jsonl", [{"question": "w1", "context": "w1 w2", "answers": "w2"}] * 3)
    QuestionAnsweringDataModule("a.jsonl").setup()
    monkeypatch.setattr("lightning_text_buckets.prepare.splits.Split.blocks", lambda *_: iter(()))
    assert QuestionAnsweringDataModule("a.jsonl").context().learned.facts == {"no_answer": False}


def test_the_file_for_the_workers_is_private_since_a_url_may_have_a_password():
    Cache().clear_up()
    with Cache().scratch_file(b"secret") as path:
        assert (path.read_bytes(), path.stat().st_mode & 0o077) == (b"secret", 0)


def test_a_worker_that_does_not_see_the_cache_says_so():
    class Elsewhere(ThreadPoolExecutor):
        def map(self, *arguments):
            shutil.rmtree(Cache().directory)
            return super().map(*arguments)

    write_shards(2)
    with Elsewhere() as executor, pytest.raises(ValueError, match=r"does not see the cache.*cache_dir="):
        shards().fill_cache(executor)


class Impatient(TextDataModule):
    def setup(self, stage):
        torch.distributed.barrier()
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2.5))
        super().setup(stage)
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=60))


def fit_with_short_timeout():
    """First the ranks share a cache. Then each has its own, and only one of them is warm."""
    for cache_dir in "0", os.environ["RANK"]:
        shared = Path("encoded.log").read_text() if Path("encoded.log").exists() else ""
        data = Impatient(Logged(0.3), "*.jsonl", tokenizer="words.json", cache_dir=cache_dir)
        make_trainer(max_steps=1).fit(OneWeight(), datamodule=data)
    return shared


@pytest.mark.ranks
def test_ranks_share_the_units_and_wait_longer_than_a_collective_would():
    write_shards(12)
    processes, paths = zip(
        *(line.split()[:2] for line in on_ranks(2, fit_with_short_timeout)[1].splitlines()), strict=True
    )
    assert (len(set(processes)), len(set(paths)), len(paths)) == (2, 12, 12)
    assert len(encoded()) == 24
