"""Time and memory to plan an epoch of pairs, beside the sorting that fairseq does for the same job.

    python -m benchmarks.planning [--data ../shared] [--millions 1 10 100]

The baseline is a NumPy permutation and two stable argsorts; fairseq's cut into batches would come on top. Ours is
everything from the lengths to every rank's batches. The baseline is timed on 32-bit lengths, as fairseq stores
them, and on 16-bit ones, which NumPy sorts by radix. 100 million rows need about 5 GB of memory.
"""

import argparse
import time
import tracemalloc
from pathlib import Path

import numpy as np

from lightning_text_buckets.batching import MaxTokens, Planner


def resampled(pairs, count):
    """Real pairs drawn with replacement, each length moved by up to 3 tokens so that few are copies."""
    rng = np.random.default_rng(0)
    lengths = pairs.astype(np.int32)[rng.integers(len(pairs), size=count, dtype=np.int32)]
    lengths += rng.integers(-3, 4, lengths.shape, dtype=np.int8)
    return np.maximum(lengths, 1, out=lengths)


def fairseq_order(source, target):
    order = np.random.default_rng(0).permutation(len(source))
    order = order[np.argsort(target[order], kind="stable")]
    return order[np.argsort(source[order], kind="stable")]


def new_planner(lengths):
    return Planner(lengths, MaxTokens(4096), world_size=8)


def cpu_seconds(work, repeats):
    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def peak_bytes(lengths):
    """The peak while building a planner and planning two epochs, with the first plan still held."""
    tracemalloc.start()
    planner = new_planner(lengths)
    plans = [planner.plan(0), planner.plan(1)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del plans
    return peak


def table_row(lengths, with_baseline):
    count = len(lengths)
    repeats = 3 if count <= 10_000_000 else 1
    peak = peak_bytes(lengths)
    first = cpu_seconds(lambda: new_planner(lengths).plan(0), repeats)
    planner = new_planner(lengths)
    later = cpu_seconds(lambda: planner.plan(1), repeats)

    def baseline(dtype):
        columns = np.ascontiguousarray(lengths.T, dtype)
        seconds = cpu_seconds(lambda: fairseq_order(*columns), repeats)
        return f"{seconds:.2f} s ({seconds / max(first, later):.1f}×)"

    ours = [f"{first:.2f} s", f"{later:.2f} s", f"{later / count * 1e9:.0f}", f"{peak / count:.1f}"]
    return [f"{count:,}", *ours, *(baseline(dtype) if with_baseline else "" for dtype in (np.int32, np.int16))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--corpus", default="ntrex", choices=["ntrex", "scitldr"])
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10, 100])
    parser.add_argument("--baseline-up-to", type=float, default=10, help="in millions; it takes minutes at 100")
    options = parser.parse_args()

    pairs = np.load(options.data / "lengths" / f"{options.corpus}.npy")
    print(f"CPU time for pairs like {options.corpus}'s, MaxTokens(4096), 8 ranks:\n")
    print("| Pairs | Set-up and epoch 0 | A later epoch | ns a row | Peak bytes a row | Baseline | On 16 bits |")
    print("|---" * 7 + "|")
    for millions in options.millions:
        cells = table_row(resampled(pairs, int(millions * 1e6)), millions <= options.baseline_up_to)
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
