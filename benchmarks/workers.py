"""Rows a second from a `DatasetDataModule` whose `__getitem__` sleeps, as a slow disk would, by number of workers."""

import argparse
import statistics
import time

import numpy as np
import torch

from lightning_text_buckets import DatasetDataModule, MaxTokens, PadCollate


class SlowClips:
    def __init__(self, count, seconds):
        self.lengths = np.random.default_rng(0).integers(100, 1000, count)
        self.seconds = seconds

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, row):
        time.sleep(self.seconds)
        return {"frames": torch.zeros(self.lengths[row], 80), "labels": row % 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--milliseconds", type=float, default=10, help="the time that one example takes")
    parser.add_argument("--epochs", type=int, default=3, help="the median of these is reported")
    options = parser.parse_args()

    torch.set_num_threads(1)  # as in a worker
    clips = SlowClips(options.rows, options.milliseconds / 1000)
    shared = {"lengths": {"train": clips.lengths}, "collate": PadCollate(), "batching": MaxTokens(8000)}
    loaders = {count: DatasetDataModule(clips, **shared, num_workers=count).train_dataloader() for count in (0, 2, 4)}
    rates = {count: [] for count in loaders}
    for _ in range(options.epochs):
        for count, loader in loaders.items():
            began = time.perf_counter()
            rows = sum(batch.num_rows for batch in loader)
            rates[count].append(rows / (time.perf_counter() - began))

    print("| Workers | Rows a second | Speed-up |\n|---:|---:|---:|")
    for count, each in rates.items():
        rate = statistics.median(each)
        print(f"| {count} | {rate:.0f} | {rate / statistics.median(rates[0]):.1f} |")


if __name__ == "__main__":
    main()
