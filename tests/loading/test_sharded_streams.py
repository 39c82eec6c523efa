"""Streams on many ranks, which are threads here. ``test_streaming.py`` has real ones."""

import itertools
import json
import pickle
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from lightning_text_buckets import (
    CausalLMDataModule,
    ClassificationDataModule,
    CorpusError,
    MaxTokens,
    Mix,
    Packed,
    TokenIds,
)
from lightning_text_buckets.corpus import Corpus
from lightning_text_buckets.loading import stream_units
from lightning_text_buckets.loading.feed import Run


class ThreadRun(Run):
    rank = world_size = None

    def __init__(self, rank, board, barrier):
        self.rank, self.world_size, self._board, self._barrier = rank, len(board), board, barrier

    def gather_from_processes(self, value):
        self._board[self.rank] = pickle.dumps(value)
        self._barrier.wait(60)
        values = list(map(pickle.loads, self._board))
        self._barrier.wait(60)
        return values


def read(data, world_size, state=None, steps=None):
    """Each rank's batches up to the end of the epoch or for so many steps, and the state after them."""
    board, barrier = [None] * world_size, threading.Barrier(world_size)
    loaders = [data.train_dataloader() for _ in board]

    def on_rank(rank):
        loader = loaders[rank]
        loader.sampler.run = ThreadRun(rank, board, barrier)
        if state:
            loader.load_state_dict(state)
        return list(itertools.islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))

    with ThreadPoolExecutor(world_size) as threads:
        batches, states = zip(*threads.map(on_rank, range(world_size)), strict=True)
    assert len(set(map(len, batches))) == 1
    assert all(each == states[0] for each in states)
    return batches, states[0]


def write_files(sizes, lengths=(3,), folder="", first=0):
    """Each row begins with its own number, and the rows of a file are about as long as each other."""
    numbers, paths = itertools.count(first), []
    for file, (size, length) in enumerate(zip(sizes, itertools.cycle(lengths))):
        rows = ({"text": [row + 2] + [1] * (length + row % 3), "label": "a"} for row in itertools.islice(numbers, size))
        paths.append(Path(folder, f"{first}-{file}.jsonl"))
        paths[-1].write_text("".join(json.dumps(row) + "\n" for row in rows))
    return paths


def stream(train, **options):
    defaults = {"tokenizer": TokenIds(50_000), "classes": ["a", "b"], "batching": MaxTokens(48), "buffer_size": 20}
    return ClassificationDataModule(train, streaming=True, **defaults | options)


def numbers_in(by_rank):
    """In order of step."""
    batches = itertools.chain(*zip(*by_rank, strict=True))
    return [number - 2 for batch in batches for number in batch["input_ids"][: batch.num_rows, 0].tolist()]


@pytest.fixture
def opened(monkeypatch):
    """The units that were opened."""
    units, blocks_of_unit = [], Corpus.blocks_of_unit

    def noting(corpus, unit):
        units.append((unit.part.name, unit.span))
        return blocks_of_unit(corpus, unit)

    monkeypatch.setattr(Corpus, "blocks_of_unit", noting)
    return units


@pytest.mark.filterwarnings("ignore:.*is empty")
@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.lists(st.sampled_from([0, 1, 5, 20, 21, 90]), min_size=1, max_size=7).filter(any),
    lengths=st.lists(st.sampled_from([1, 8, 20]), min_size=1, max_size=3),
    runs=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6)), min_size=2, max_size=4),
    unit_bytes=st.sampled_from([1000, 1 << 20]),
)
def test_each_row_once_with_one_weight_however_the_ranks_change(monkeypatch, sizes, lengths, runs, unit_bytes):
    monkeypatch.setattr(stream_units, "UNIT_BYTES", unit_bytes)
    data, state, seen, batches = stream(write_files(sizes, lengths, tempfile.mkdtemp(dir="."))), None, [], []
    for world_size, steps in [*runs, (2, None)]:
        by_rank, after = read(data, world_size, state, steps)
        if steps and len(by_rank[0]) > 1:  # a stop on the same ranks changes no batch
            first, between = read(data, world_size, state, 1)
            assert numbers_in(first) + numbers_in(read(data, world_size, between, steps - 1)[0]) == numbers_in(by_rank)
        state, seen, batches = after, seen + numbers_in(by_rank), [*batches, *itertools.chain(*by_rank)]
        if state["epoch"]:
            break
    assert sorted(seen) == list(range(sum(sizes)))
    assert len({index for batch in batches for index in batch.indices.tolist()}) == len(seen)
    weight = max(batch.loss_scale / batch.num_rows for batch in batches if batch.num_rows)
    assert [batch.loss_scale for batch in batches] == pytest.approx([weight * batch.num_rows for batch in batches])


@pytest.mark.parametrize("source", ["files", "jsonl", "parquet"])
def test_a_rank_reads_only_its_share_and_a_resume_nothing_that_is_finished(source, opened, monkeypatch):
    paths = write_files([30] * 24 if source == "files" else [720], first=1000)
    if source == "parquet":
        pd.read_json(paths[0], lines=True).to_parquet(paths := Path("a.parquet"), row_group_size=30)
    if source != "files":
        monkeypatch.setattr(
            stream_units, "UNIT_BYTES", 500 if source == "parquet" else paths[0].stat().st_size // 24 + 1
        )
    data = stream(paths)
    data.setup("fit")
    opened.clear()
    first, state = read(data, 4, steps=17)
    assert len(set(opened)) == len(opened) >= 16
    opened.clear()
    rest, _ = read(data, 3, state)
    assert len(set(opened)) <= 12
    assert sorted(numbers_in(first) + numbers_in(rest)) == list(range(1000, 1720))


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [([3000, 40, 700, 5, 1200], [6]), ([2500, 600, 2500, 600], [2, 30]), ([300] * 14, [2, 30, 9])],
    ids=["sizes", "lengths", "small files"],
)
def test_no_rank_waits_where_the_files_differ(sizes, lengths):
    by_rank, _ = read(stream(write_files(sizes, lengths), buffer_size=500, batching=MaxTokens(128)), 4)
    assert sorted(numbers_in(by_rank)) == list(range(sum(sizes)))
    tokens = sum(int(batch["attention_mask"][: batch.num_rows].sum()) for batch in itertools.chain(*by_rank))
    assert tokens / (4 * 128 * len(by_rank[0])) > 0.75


def test_a_mix_keeps_its_proportions_and_its_cycles_on_any_ranks():
    corpora = {"large": write_files([400, 3, 60, 9, 128], [3, 12]), "small": write_files([50], first=1000)}
    data, state, seen = stream(Mix(corpora, weights=[3, 1]), steps_per_epoch=1000), None, []
    for world_size, steps in (3, 31), (2, 50), (5, 23), (1, 40):
        by_rank, state = read(data, world_size, state, steps)
        seen += numbers_in(by_rank)
    times = Counter(seen)
    for rows in range(600), range(1000, 1050):
        assert max(times[row] for row in rows) - min(times[row] for row in rows) <= 2
    assert min(times[row] for row in range(600)) >= 1
    assert sum(row < 600 for row in seen) / len(seen) == pytest.approx(0.75, abs=0.02)


def test_a_mix_finds_its_small_corpus_without_reading_all_on_each_rank(opened):
    corpora = {"large": write_files([400] * 12), "small": write_files([1500], first=10_000)}
    data = stream(Mix(corpora, weights=[1, 1]), steps_per_epoch=9, buffer_size=2000, batching=MaxTokens(4096))
    _, state = read(data, 2, steps=1)
    assert state["buffers"][0]["size"] == 3000


def test_packed_batches_are_handed_over_with_filler():
    data = stream(write_files([19, 18]), batching=Packed(48, width=None))
    first, state = read(data, 2, steps=1)
    rest, _ = read(data, 5, state)
    assert sorted(index for batch in itertools.chain(*first, *rest) for index in batch.indices.tolist()) == [
        *range(19),
        *range(2**32, 2**32 + 18),
    ]
    assert not all(batch.num_rows for batch in itertools.chain(*rest))


def test_other_batches_are_refused_unless_rows_may_repeat(monkeypatch):
    data = stream(write_files([40, 40]))
    _, state = read(data, 2, steps=1)
    state["buffers"][-1]["plans_digest"] = "of another release"
    with pytest.raises(ValueError, match="LTB_REPEAT_ROWS=1"):
        read(data, 1, state)
    monkeypatch.setenv("LTB_REPEAT_ROWS", "1")
    with pytest.warns(UserWarning, match="the current buffer starts again"):
        assert sorted(numbers_in(read(data, 1, state)[0])) == list(range(80))


def reverse_lines(path):
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))


@pytest.mark.parametrize("file", range(3))
def test_a_change_in_a_begun_file_is_refused_even_if_no_rank_has_it_open(file):
    data = stream(paths := write_files([90] * 3))
    _, state = read(data, 3, steps=2)
    _, state = read(data, 1, state, 9)
    reverse_lines(paths[file])
    with pytest.raises(ValueError, match="has changed since"):
        read(data, 1, state)


def test_a_split_file_must_stay_as_it_was_cut(monkeypatch):
    monkeypatch.setattr(stream_units, "UNIT_BYTES", 1000)
    (path,) = write_files([400])
    batches = iter(stream(path).train_dataloader())
    next(batches)
    _, state = read(stream(path), 2, steps=2)
    Path("new").write_bytes(path.read_bytes())
    reverse_lines(Path("new"))
    Path("new").replace(path)
    with pytest.raises(ValueError, match="has changed while it was in use"):
        list(batches)
    with pytest.raises(ValueError, match="has changed since"):
        read(stream(path), 2, state)


def test_a_file_may_be_mended_or_added_before_it_is_begun():
    paths = write_files([30, 30, 30, 30])
    first, state = read(stream("0-*.jsonl"), 1, steps=1)
    last = next(path for at, path in enumerate(paths) if at != numbers_in(first)[0] // 30)
    reverse_lines(last)
    rest, state = read(stream("0-*.jsonl"), 2, state)
    assert sorted(numbers_in(first) + numbers_in(rest)) == list(range(120))
    write_files([30] * 5)
    assert len(numbers_in(read(stream("0-*.jsonl"), 2, state)[0])) == 150


def test_a_file_may_be_renamed_but_not_swapped_for_another():
    paths = write_files([30, 31, 32, 33])
    _, state = read(stream("*.jsonl", batching=MaxTokens(48, shuffle=False)), 1, steps=1)
    paths = [path.rename(f"new-{path}") for path in paths]
    assert read(stream("*.jsonl", batching=MaxTokens(48, shuffle=False)), 1, state)[0][0]
    paths[2].unlink()
    write_files([9], first=500)[0].rename("z.jsonl")
    with pytest.raises(ValueError, match="has changed since"):
        read(stream("*.jsonl", batching=MaxTokens(48, shuffle=False)), 1, state)


@pytest.mark.parametrize("mend", ["last line deleted", "line blanked", "cell of Parquet"])
def test_a_run_that_met_a_bad_row_in_a_split_file_goes_on_once_it_is_mended(mend, monkeypatch):
    monkeypatch.setattr(stream_units, "UNIT_BYTES", 1000 if "Parquet" in mend else 5000)
    (path,) = write_files([400])
    lines, bad = path.read_text().splitlines(keepends=True), 399 if "last" in mend else 150
    before, after = "".join(lines[:bad]), "".join(lines[bad + 1 :])
    if "Parquet" in mend:
        rows, path = pd.read_json(path, lines=True), Path("a.parquet")
        rows.assign(label=["a"] * bad + ["c"] + ["a"] * 249).to_parquet(path, row_group_size=100)
    else:
        path.write_text(before + "{" * len(lines[bad].strip()) + "\n" + after)
    options = {"batching": MaxTokens(48, shuffle=False)}
    first, state = read(stream(path, **options), 1, steps=2)
    with pytest.raises(CorpusError, match=r"line 151|line 400|row 150"):
        read(stream(path, **options), 1, state)
    if "Parquet" in mend:
        rows.to_parquet(path, row_group_size=100)
    else:
        path.write_text(before + after)
    if "blanked" in mend:
        with pytest.raises(ValueError, match="with spaces"):
            read(stream(path, **options), 1, state)
        path.write_text(before + " " * len(lines[bad].strip()) + "\n" + after)
    rest, _ = read(stream(path, **options), 2, state)
    assert sorted(numbers_in(first) + numbers_in(rest)) == [n for n in range(400) if n != bad or "Parquet" in mend]


def test_a_column_that_a_split_file_lacks_is_refused_but_one_unit_may_lack_it(monkeypatch):
    def rows_read(*columns):
        options = {
            "completion": "answer",
            "tokenizer": TokenIds(64, eos_id=1, encode=lambda text: [5]),
            "streaming": True,
        }
        data = CausalLMDataModule("a.jsonl", prompt=list(columns), **options)
        return sum(batch.num_rows for batch in data.train_dataloader())

    monkeypatch.setattr(stream_units, "UNIT_BYTES", 2000)
    rows = [{"task": "add", "answer": "two"} | ({"input": "one"} if row == 290 else {}) for row in range(300)]
    Path("a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert rows_read("task", "input") == 300
    with pytest.raises(CorpusError, match="no row has the column 'inputs'"):
        rows_read("task", "inputs")
