"""What it costs to fill the cache and to start from it: a further file, a second worker, small files, and a row.

    python -m benchmarks.preparing                  # all parts
    python -m benchmarks.preparing --only workers   # needs two idle cores; the others take CPU time

The files are those of `tokenizing`, with T5's tokenizer on one thread.
"""

import argparse
import gc
import json
import os
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

from benchmarks.tokenizing import MAX_LENGTH, MODEL, generate
from lightning_text_buckets import ClassificationDataModule, MaxTokens, Seq2SeqDataModule
from lightning_text_buckets.loading.feed import Run

FILES = 12
RANKS, BILLION = 512, 10**9


def write_files(folder, lines, data):
    generate(folder / "all.tsv", (FILES + 1) * lines, data)
    rows = (folder / "all.tsv").read_text(encoding="utf-8").split("\n")
    paths = [folder / f"{number}.tsv" for number in range(FILES + 1)]
    for number, path in enumerate(paths):
        path.write_text("\n".join(rows[number * lines : (number + 1) * lines]), encoding="utf-8")
    return paths


def pairs(paths, cache):
    options = {"tokenizer": MODEL, "max_length": MAX_LENGTH, "batching": MaxTokens(4096), "header": False}
    return Seq2SeqDataModule(paths, cache_dir=cache, **options)


def seconds_for(work, clock=time.process_time):
    gc.collect()
    began = clock()
    work()
    return clock() - began


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.bin"))


def further_file(paths, folder):
    cache = folder / "cache"
    assert pairs(paths, cache).vocab_size  # so that reading the tokenizer is not counted for the twelve
    before = bytes_in(cache)
    cold = seconds_for(pairs(paths[:FILES], cache).setup)
    size = bytes_in(cache) - before
    further = seconds_for(pairs(paths, cache).setup)
    growth = (bytes_in(cache) - before - size) / size
    print(f"Twelve files take {cold:.2f} s, and a thirteenth {further:.2f} s: {further / cold:.3f} of the time.")
    print(f"The cache grows by {growth:.2f}.")
    return cold, size


def row(paths, folder, lines, cold, size, copies=16):
    """Listing each file many times makes a long split of units that are there already."""
    cache, many = folder / "cache", paths[:FILES] * copies
    rows = len(many) * lines
    with mock.patch.object(Run, "world_size", RANKS):
        first = seconds_for(pairs(many, cache).setup)
        warm = min(seconds_for(pairs(many, cache).setup) for _ in range(2))
        gc.collect()
        tracemalloc.start()
        data = pairs(many, cache)
        next(iter(data.train_dataloader()))
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    seconds = {"Tokenizing": cold / (FILES * lines), "Joining": (first - warm) / rows, "Planning": warm / rows}
    for name, each in seconds.items():
        shared_by = RANKS if name == "Tokenizing" else 1
        print(f"{name}: {each * 1e6:.3f} µs a row, and {each * BILLION / shared_by:,.0f} s for a billion.")
    sizes = {"Peak heap": peak / rows, "Heap in training": held / rows, "Cache": size / (FILES * lines)}
    for name, each in sizes.items():
        print(f"{name}: {each:.0f} bytes a row.")


def loader(paths, folder):
    """The view over units against the same rows in one unit."""
    (folder / "one.tsv").write_bytes(b"\n".join(path.read_bytes() for path in paths[:4]))
    loaders = [pairs(files, folder / "cache").train_dataloader() for files in (paths[:4], folder / "one.tsv")]
    view, whole = zip(
        *([seconds_for(lambda each=each: sum(1 for _ in each)) for each in loaders] for _ in range(7)), strict=True
    )
    print(
        f"An epoch over four units takes {statistics.median(view) / statistics.median(whole):.2f} of the time over one."
    )


def workers(paths, folder, repeats):
    from lightning_text_buckets.cli.cluster.engines import LocalEngine, dask_engine

    warm_up = [folder / f"small{number}.tsv" for number in range(8)]
    for number, path in enumerate(warm_up):
        path.write_text(f"One {number}.\tEins.\n")

    def timed(engine, count):
        with tempfile.TemporaryDirectory() as cache, engine(workers=count) as executor:
            pairs(warm_up, cache).fill_cache(executor)  # Dask's workers import the library here
            data = pairs(paths[:FILES], cache)
            return seconds_for(lambda: data.fill_cache(executor), time.perf_counter)

    for name, engine in {"local": LocalEngine, "dask": dask_engine}.items():
        times = [[timed(engine, count) for count in (1, 2)] for _ in range(repeats)]
        one, two = map(statistics.median, zip(*times, strict=True))
        print(f"{name}: {one:.1f} s on one worker, {two:.1f} s on two: {one / two:.2f} times as fast.")


def small_files(folder, count):
    (folder / "small").mkdir()
    for number in range(count):
        rows = ({"text": f"row {row} of file {number}", "label": "ab"[row % 2]} for row in range(50))
        (folder / "small" / f"{number}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    for name in "cold", "warm":
        data = ClassificationDataModule(folder / "small/*.jsonl", tokenizer=MODEL, cache_dir=folder / "cache")
        assert data.vocab_size
        print(f"A small file, {name}: {seconds_for(data.setup) / count * 1e3:.2f} ms.")


def main():
    parts = ["files", "workers", "small"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--lines", type=int, default=25_000, help="in each of the thirteen files")
    parser.add_argument("--small-files", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=3, help="of the runs on workers, whose median is reported")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [] if options.only == ["small"] else write_files(folder, options.lines, options.data)
        if "workers" in options.only:
            workers(paths, folder, options.repeats)
        if "files" in options.only:
            row(paths, folder, options.lines, *further_file(paths, folder))
            loader(paths, folder)
        if "small" in options.only:
            small_files(folder, options.small_files)


if __name__ == "__main__":
    main()
