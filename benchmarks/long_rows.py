"""Sets up one long row and runs an epoch over it, at two lengths, for each task that has windows.

Each line gives how many times as much CPU time and memory the longer row takes, which has ten times the words. The row
is random words under a `WordVocab`, in windows of 128 tokens that share 32, and the cache starts empty. Time is the
least of three runs. Memory is the peak of Python, NumPy and Arrow in a further run.
"""

import argparse
import logging
import re
import tempfile
import time
import tracemalloc
from functools import partial

import numpy as np
import pyarrow as pa

import lightning_text_buckets as ltb

POOLS = []  # Arrow's pools must outlive their buffers
TASKS = {
    "Plain text": (partial(ltb.CausalLMDataModule, text="text"), lambda text, count: {"text": text}),
    "Classification": (
        partial(ltb.ClassificationDataModule, overlong="split", extras="id"),
        lambda text, count: {"text": text, "label": "a", "id": 1},
    ),
    "Classification of a pair": (
        partial(ltb.ClassificationDataModule, overlong="split", text=["first", "second"]),
        lambda text, count: {"first": text, "second": text, "label": "a"},
    ),
    "Tagging": (
        ltb.TokenClassificationDataModule,
        lambda text, count: {"words": text, "tags": "B-X O " * (count // 2)},
    ),
    "Spans": (
        partial(ltb.TokenClassificationDataModule, spans="spans"),
        lambda text, count: {"text": text, "spans": [[*word.span(), "X"] for word in re.finditer(r"w\d*0\b", text)]},
    ),
    "Question answering": (
        ltb.QuestionAnsweringDataModule,
        lambda text, count: {"question": "w1 w2", "context": f"{text} end", "answers": "end"},
    ),
}


def run(module, row):
    with tempfile.TemporaryDirectory() as cache:
        for _ in module(
            [row], max_length=128, overlap=32, batching=ltb.MaxTokens(4096), cache_dir=cache
        ).train_dataloader():
            pass


def seconds(job):
    began = time.process_time()
    job()
    return time.process_time() - began


def peak_bytes(job):
    usual = pa.default_memory_pool()
    POOLS.append(pool := pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    tracemalloc.stop()
    pa.set_memory_pool(usual)
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=50_000, help="in the shorter row")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"| Task | Time ratio | Memory ratio | MB at {10 * options.words:,} words |\n|---|---:|---:|---:|")
    for name, (module, make_row) in TASKS.items():
        costs = []
        for count in options.words, 10 * options.words:
            text = " ".join(f"w{word}" for word in np.random.default_rng(0).integers(1000, size=count))
            job = partial(run, module, make_row(text, count))
            costs.append((min(seconds(job) for _ in range(3)), peak_bytes(job)))
        time_ratio, memory_ratio = np.divide(costs[1], costs[0])
        print(f"| {name} | {time_ratio:.1f} | {memory_ratio:.1f} | {costs[1][1] / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
