"""Tokens a second from a packed train loader, against `DataCollatorWithFlattening` given the same batches.

Both sides make one flat sequence with its labels, positions and bounds, and must make the same. Our time includes
planning the epoch. The peer is handed the plan, and reads its rows from `datasets` or from lists in memory.
"""

import argparse
import statistics
import tempfile
import time

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorWithFlattening

from benchmarks.loader import VOCAB_SIZE, random_side
from lightning_text_buckets import CausalLMDataModule, Packed, TokenIds

SIZES = [(30, 4096), (160, 4096), (1500, 32768)]  # a row's mean length and the budget: sentences, problems and chats


def cpu_seconds_for(loader):
    began = time.process_time()
    for _ in loader:
        pass
    return time.process_time() - began


def require_same(ours, theirs):
    for our_batch, their_batch in zip(ours, theirs, strict=True):
        for key, value in their_batch.items():
            if not torch.equal(torch.as_tensor(our_batch[key]), torch.as_tensor(value)):
                raise AssertionError(f"the two sides made different {key}")


def speeds(mean_length, budget, tokens, epochs, cache):
    """Million tokens a second of our loader, and then of each peer."""
    rng = np.random.default_rng(0)
    lengths = rng.gamma(4, mean_length / 4, tokens // mean_length).round().clip(2, budget).astype(int)
    table = pa.table({"input_ids": random_side(rng, lengths)})
    options = {"tokenizer": TokenIds(VOCAB_SIZE), "max_length": budget, "cache_dir": cache}
    ours = CausalLMDataModule(table, text="input_ids", batching=Packed(budget, width=None), **options)
    ours, collator = ours.train_dataloader(), DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    sources, seconds = (datasets.Dataset(table), table.to_pylist()), []
    for epoch in range(1, epochs + 1):
        ours.sampler.set_epoch(epoch)
        our_seconds, batches = cpu_seconds_for(ours), list(ours.sampler)
        peers = [DataLoader(rows, batch_sampler=batches, collate_fn=collator) for rows in sources]
        seconds.append([our_seconds, *map(cpu_seconds_for, peers)])
    ours.sampler.set_epoch(epochs)
    require_same(ours, peers[-1])
    return [lengths.sum() / statistics.median(times) / 1e6 for times in zip(*seconds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=3_000_000)
    parser.add_argument("--epochs", type=int, default=5, help="the median of these is reported")
    options = parser.parse_args()

    torch.set_num_threads(1)
    print("Million tokens a second of CPU time, and how many times as fast ours is:\n")
    print(f"| Mean length, budget | Ours | The collator, from `datasets` | From lists in memory |\n|---{'|---:' * 3}|")
    for mean_length, budget in SIZES:
        with tempfile.TemporaryDirectory() as cache:
            ours, *peers = speeds(mean_length, budget, options.tokens, options.epochs, cache)
        cells = " | ".join(f"{speed:.1f} ({ours / speed:.1f}×)" for speed in peers)
        print(f"| {mean_length}, {budget} | {ours:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
