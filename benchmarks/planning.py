"""Time and memory to plan an epoch of pairs, beside the sorting that fairseq does for the same job.

    python -m benchmarks.planning [--data ../shared] [--millions 1 10 100]
    python -m benchmarks.planning --shared [--millions 1 3]

The baseline is a NumPy permutation and two stable argsorts; fairseq's cut into batches would come on top. Ours is
everything from the lengths to every rank's batches. The baseline is timed on 32-bit lengths, as fairseq stores
them, and on 16-bit ones, which NumPy sorts by radix. 100 million rows need about 5 GB of memory.

With `--shared`, it times `Packed(share_prefixes=True)` beside `MaxTokens`, on made-up rows of several kinds. Finding
their prefixes, which is done once and cached, is timed apart.
"""

import argparse
import time
import tracemalloc
from pathlib import Path

import numpy as np

from lightning_text_buckets.batching import MaxTokens, Packed, Planner
from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.inputs import PerToken
from lightning_text_buckets.loading.keys import find_prefixes
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.table import ExampleTable

# The tokens of a prefix that all rows have, and how many rows have each passage.
KINDS = {"one system prompt": (64, 0), "5 rows a passage": (8, 5), "200 rows a passage": (8, 200), "by chance": (0, 1)}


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


def prefixed_table(count, system, rows_a_passage):
    """Each row is the system prompt, a passage of 40 to 120 tokens if it has one, a question and 4 learned tokens."""
    rng = np.random.default_rng(0)
    words = rng.integers(1, 30_000, 1 << 22, dtype=np.int16)
    passages = rng.integers(len(words) - 200, size=count // max(rows_a_passage, 1) + 1)
    passages = passages[rng.permutation(count) // max(rows_a_passage, 1)]
    starts = np.column_stack([np.zeros(count, int), passages, rng.integers(len(words) - 200, size=count)])
    sizes = np.column_stack(
        [np.full(count, system), (40 + passages % 81) * bool(rows_a_passage), 10 + starts[:, 2] % 31]
    )
    parts = zip(*(np.array_split(each.ravel(), 64) for each in (starts, sizes)), strict=True)
    ids, lengths = np.concatenate([words[spans(*part)] for part in parts]), sizes.sum(axis=1)
    labels = np.full_like(ids, IGNORED_LABEL)
    labels[spans(lengths.cumsum() - 4, np.full(count, 4))] = 1
    column = TokenColumn(ids, lengths.cumsum() - lengths, lengths, lengths, lengths == 0, {"labels": labels})
    return ExampleTable({"text": column}, lengths, {}, str)


def shared_row(count, kind):
    table, rows = prefixed_table(count, *KINDS[kind]), np.arange(count)
    lengths, start = table.lengths(rows), time.process_time()
    prefixes = find_prefixes(table, {"labels": PerToken("text", "labels", causal=True)}, rows)
    finding = time.process_time() - start

    def new_sharing_planner():
        return Planner(lengths, Packed(4096, share_prefixes=True), world_size=8, keys=prefixes)

    def beside(ours, padded):
        seconds = cpu_seconds(ours, 3)
        return f"{seconds:.2f} s ({seconds / cpu_seconds(padded, 3):.1f}×)"

    sharing, padding = new_sharing_planner(), new_planner(lengths)
    first = beside(lambda: new_sharing_planner().plan(0), lambda: new_planner(lengths).plan(0))
    later, plan = beside(lambda: sharing.plan(1), lambda: padding.plan(1)), sharing.plan(0)
    saving = lengths.sum() / (plan.sizes * plan.widths[..., 0]).sum()
    return [kind, f"{count:,}", f"{finding:.1f} s", first, later, f"{saving:.2f}"]


def print_shared(millions):
    print("CPU time for Packed(4096, share_prefixes=True) on 8 ranks, and its ratio to MaxTokens':\n")
    print("| Shared | Rows | Finding prefixes | Set-up and epoch 0 | A later epoch | Tokens of rows ÷ computed |")
    print("|---" * 6 + "|")
    for kind in KINDS:
        for each in millions:
            print("|", " | ".join(shared_row(int(each * 1e6), kind)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--corpus", default="ntrex", choices=["ntrex", "scitldr"])
    parser.add_argument("--millions", type=float, nargs="+")
    parser.add_argument("--shared", action="store_true", help="time the sharing of prefixes")
    parser.add_argument("--baseline-up-to", type=float, default=10, help="in millions; it takes minutes at 100")
    options = parser.parse_args()
    if options.shared:
        print_shared(options.millions or [1, 3])
        return

    pairs = np.load(options.data / "lengths" / f"{options.corpus}.npy")
    print(f"CPU time for pairs like {options.corpus}'s, MaxTokens(4096), 8 ranks:\n")
    print("| Pairs | Set-up and epoch 0 | A later epoch | ns a row | Peak bytes a row | Baseline | On 16 bits |")
    print("|---" * 7 + "|")
    for millions in options.millions or [1, 10, 100]:
        cells = table_row(resampled(pairs, int(millions * 1e6)), millions <= options.baseline_up_to)
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
