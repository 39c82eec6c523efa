"""The CPU time that a row of its own costs one rank of a stream, as the ranks grow in number.

The stream is 1,024 links to one file of generated pairs, under T5's tokenizer. One rank is run, and each of its peers
is taken to send what it sends itself, which it unpickles once for each. The time is that of all threads, from listing
the files to the end of the rank's fourth buffer, and the least of two runs.
"""

import argparse
import pickle
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.tokenizing import MODEL, generate
from lightning_text_buckets import Seq2SeqDataModule
from lightning_text_buckets.loading.feed import Run

FILES, ROWS_PER_FILE, BUFFERS, BUFFER_SIZE = 1024, 20_480, 4, 16_384


class SimulatedRun(Run):
    rank = world_size = 0

    def __init__(self, world_size):
        self.world_size = world_size

    def gather(self, value):
        sent = pickle.dumps(value)
        return [pickle.loads(sent) for _ in range(self.world_size)]

    gather_from_processes = gather


def microseconds_a_row(files, world_size):
    data = Seq2SeqDataModule(files, header=False, source=0, target=1, tokenizer=MODEL, streaming=True)
    data.tokenizers["source"].encode("the tokenizer is loaded")
    idle, began, rows = set(threading.enumerate()), time.process_time(), 0
    loader = data.train_dataloader()
    loader.sampler.run = SimulatedRun(world_size)
    batches = iter(loader)
    while rows < BUFFERS * BUFFER_SIZE:
        rows += next(batches).num_rows
    batches.close()
    for thread in set(threading.enumerate()) - idle:  # it is at the next buffer, on any number of ranks
        thread.join(60)
    return (time.process_time() - began) / rows * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 256])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        generate(first := Path(scratch, "0.tsv"), ROWS_PER_FILE, options.data)
        for number in range(1, FILES):
            Path(scratch, f"{number}.tsv").hardlink_to(first)
        print("| Ranks | µs for a row of its own | Against the first |\n|---:|---:|---:|")
        costs = []
        for ranks in options.ranks:
            costs.append(min(microseconds_a_row(f"{scratch}/*.tsv", ranks) for _ in range(2)))
            print(f"| {ranks} | {costs[-1]:.1f} | {costs[-1] / costs[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
