"""`Packed` beside TRL's best fit and multipack: steps, efficiency, fullness and planning time.

    python -m benchmarks.packing [--data ../shared] [--ranks 8] [--millions 2 20] [--only flat fields fullness time]

Both peers are written out here from their descriptions. TRL packs each 1,000 rows of the file once, longest first,
each into the fullest sequence that has room, and shuffles the sequences in each epoch. Multipack shuffles the rows,
and for each step takes as many of the next ones as fit the ranks when the longest goes first to the emptiest rank.
It drops a last step that would leave a rank with no row. All are scored by the same code.
"""

import argparse
import heapq
from bisect import bisect_left, insort
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.planning import cpu_seconds, resampled
from lightning_text_buckets.batching import MaxTokens, Packed, Planner, mate_repeat, step_efficiency
from lightning_text_buckets.batching.measures import shared_pairs

FLAT = [("openchat", 32768), ("openchat", 4096), ("gsm8k", 4096), ("scitldr", 2048), ("banking77", 1024)]
FLAT += [("goemotions", 2048), ("ntrex", 1024)]
TWO_FIELDS = [("scitldr", 4096), ("ntrex", 2048), ("gsm8k", 4096)]
WIDTHS = [("openchat", 2048), ("gsm8k", 512), ("scitldr", 640), ("banking77", 128), ("goemotions", 384), ("ntrex", 256)]
EPOCHS = 3


def best_fit(lengths, width, rows_at_once=1000):
    sequences = []
    for first in range(0, len(lengths), rows_at_once):
        by_room = []
        for row in (first + np.argsort(-lengths[first : first + rows_at_once], kind="stable")).tolist():
            place = bisect_left(by_room, (lengths[row], 0))
            if place == len(by_room):
                by_room.append((width, len(sequences)))
                sequences.append([])
            room, sequence = by_room.pop(place)
            sequences[sequence].append(row)
            insort(by_room, (room - int(lengths[row]), sequence))
    return sequences


def trl(lengths, budget, ranks, epoch):
    sequences = best_fit(lengths, budget)
    shuffled = [sequences[each] for each in np.random.default_rng(epoch).permutation(len(sequences))]
    return [shuffled[start : start + ranks] for start in range(0, len(shuffled), ranks)]


def multipack(lengths, budget, ranks, epoch):
    order = np.random.default_rng(epoch).permutation(len(lengths))
    ends, order, lengths = lengths[order].cumsum(), order.tolist(), lengths.tolist()

    def one_step(start, count):
        loads, batches = [(0, rank) for rank in range(ranks)], [[] for _ in range(ranks)]
        for row in sorted(order[start : start + count], key=lengths.__getitem__, reverse=True):
            load, rank = loads[0]
            if load + lengths[row] > budget:
                return None
            batches[rank].append(row)
            heapq.heapreplace(loads, (load + lengths[row], rank))
        return batches

    steps, start = [], 0
    while len(order) - start >= ranks:
        most = int(ends.searchsorted((ends[start - 1] if start else 0) + ranks * budget, "right")) - start
        count = bisect_left(range(1, most + 1), True, key=lambda count: one_step(start, count) is None)
        steps.append(one_step(start, count))
        start += count
    return steps


def ours(lengths, budget, ranks, epoch):
    plan = Planner(lengths, Packed(budget, width=None), world_size=ranks).plan(epoch)
    return [[plan.batch(step, rank).rows for rank in range(ranks)] for step in range(plan.steps)]


def evenness(steps, costs, ranks):
    """The costs of all rows, as a share of those that the ranks compute or wait for."""
    loads = [[costs[rows].sum() for rows in step] for step in steps]
    return sum(map(sum, loads)) / (ranks * sum(map(max, loads)))


def score(sampler, lengths, budget, ranks):
    """Steps, step efficiency, attention balance, mate repeat and rows lost, each as a mean over epochs."""
    epochs = [sampler(lengths, budget, ranks, epoch) for epoch in range(EPOCHS + 1)]
    batches = [[rows for step in steps for rows in step] for steps in epochs]
    groupings = [(np.concatenate(each), np.array(list(map(len, each)))) for each in batches]
    scores = [
        [
            len(steps),
            evenness(steps, lengths, ranks),
            evenness(steps, lengths**2, ranks),
            shared_pairs(grouping, next_grouping),
            len(lengths) - len(grouping[0]),
        ]
        for steps, grouping, next_grouping in zip(epochs, groupings, groupings[1:], strict=False)
    ]
    return np.mean(scores, axis=0)


def flat_table(load, options):
    yield ["Steps, step efficiency, attention balance, mate repeat", "TRL", "multipack", "`Packed(width=None)`"]
    for name, budget in FLAT:
        scores = (score(sampler, load(name).sum(axis=1), budget, options.ranks) for sampler in (trl, multipack, ours))
        cells = (
            f"{steps:.4g}, {efficiency:.4f}, {balance:.3f}, {repeat:.2f}" + (f"; {lost:.1f} rows lost" if lost else "")
            for steps, efficiency, balance, repeat, lost in scores
        )
        yield [f"{name}, {budget}", *cells]


def fields_table(load, options):
    yield ["Two fields: steps, step efficiency, mate repeat", "`MaxTokens`", "`Packed`", "`Packed(width=None)`"]
    for name, budget in TWO_FIELDS:
        lengths, cells = load(name), []
        for policy in MaxTokens(budget), Packed(budget), Packed(budget, width=None):
            plans = list(map(Planner(lengths, policy, world_size=options.ranks).plan, range(EPOCHS)))
            efficiency = np.mean([step_efficiency(plan, lengths) for plan in plans])
            cells.append(f"{plans[0].steps}, {efficiency:.4f}, {mate_repeat(*plans[:2]):.2f}")
        yield [f"{name}, {budget}", *cells]


def fullness_table(load, options):
    yield ["Share of real tokens in sequences of a width", "TRL", "`Packed(8 * width, width=width)`"]
    for name, width in WIDTHS:
        lengths = load(name).sum(axis=1)
        plan = Planner(lengths, Packed(8 * width, width=width), world_size=options.ranks).plan(0)
        counts = len(best_fit(lengths, width)), plan.sizes.sum()
        yield [f"{name}, {width}", *(f"{lengths.sum() / (count * width):.4f}" for count in counts)]


def time_table(load, options):
    def first_epoch(lengths, policy):
        return Planner(lengths, policy, world_size=options.ranks).plan(0)

    yield ["CPU time for set-up and epoch 0, at 4096", "`MaxTokens`", "`Packed`", "`Packed(width=None)`"]
    corpora = {"openchat": load("openchat"), "gsm8k": load("gsm8k").sum(axis=1), "ntrex, two fields": load("ntrex")}
    for millions in options.millions:
        for name, real in corpora.items():
            lengths = resampled(real, int(millions * 1e6))
            padded, *packed = (
                cpu_seconds(partial(first_epoch, lengths, policy), 3 if millions <= 10 else 1)
                for policy in (MaxTokens(4096), Packed(4096), Packed(4096, width=None))
            )
            cells = (f"{seconds:.2f} s ({seconds / padded:.1f}×)" for seconds in packed)
            yield [f"{millions:g} million like {name}", f"{padded:.2f} s", *cells]


TABLES = {"flat": flat_table, "fields": fields_table, "fullness": fullness_table, "time": time_table}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--millions", type=float, nargs="+", default=[2, 20], help="100 need about 6 GB of memory")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()

    def load(name):
        return np.load(options.data / "lengths" / f"{name}.npy").astype(np.int64)

    for table in options.only:
        for number, cells in enumerate(TABLES[table](load, options)):
            print("|", " | ".join(cells), "|", flush=True)
            if not number:
                print("|---" * len(cells) + "|")
        print()


if __name__ == "__main__":
    main()
