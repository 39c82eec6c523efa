"""What ``ltb-test`` writes about each class: a table of scores, and a plot of which were taken for which."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.common.spreadsheets import write_rows
from lightning_text_buckets.tasks.classification.metrics import ClassCounts

_MOST_PLOTTED = 100
_MOST_WITH_NUMBERS = 20


def write_class_scores(folder: Path, suffix: str, classes: Sequence[str], counts: ClassCounts) -> None:
    """``classes.csv`` and ``confusion.png``, with ``suffix`` added to their stems."""
    by_class = counts.hits, counts.predicted, counts.true
    hits, predicted, true = (np.pad(each.numpy(), (0, len(classes) - len(each))) for each in by_class)
    shares = hits / predicted.clip(1), hits / true.clip(1), 2 * hits / (predicted + true).clip(1)
    rows = zip(classes, *(each.tolist() for each in (*shares, true)), strict=True)
    write_rows(folder / f"classes{suffix}.csv", [("class", "precision", "recall", "f1", "support"), *rows])
    if counts.pairs is not None and counts.pair_counts is not None:
        # Of very many classes, those that take part in most mistakes.
        shown = np.sort(np.argsort(2 * hits - predicted - true, kind="stable")[:_MOST_PLOTTED])
        pairs = counts.pairs.numpy()
        among = np.isin(pairs, shown).all(1)
        confusion = np.zeros((len(shown), len(shown)), np.int64)
        confusion[tuple(shown.searchsorted(pairs[among]).T)] = counts.pair_counts.numpy()[among]
        names = [f"{classes[number]:.40}" for number in shown]
        _plot(folder / f"confusion{suffix}.png", confusion, true[shown], names, len(classes))


def _plot(path: Path, confusion: np.ndarray, totals: np.ndarray, names: Sequence[str], of: int) -> None:
    from matplotlib.figure import Figure

    side, shares = max(5, 3.5 + 0.13 * len(names)), confusion / totals.clip(1)[:, None]
    figure = Figure(figsize=(side + 1, side), dpi=120, layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="Share of the true class", shrink=0.6)
    is_small = len(names) <= _MOST_WITH_NUMBERS
    axes.set_xticks(range(len(names)), names, rotation=90, size=9 if is_small else 7, parse_math=False)
    axes.set_yticks(range(len(names)), names, size=9 if is_small else 7, parse_math=False)
    title = "" if len(names) == of else f"The {len(names)} of {of:,} classes with most mistakes"
    axes.set(xlabel="Predicted class", ylabel="True class", title=title)
    for row, column in np.argwhere(confusion) if is_small else ():
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(confusion[row, column]), ha="center", va="center", size=8, color=color)
    with atomic_write(path) as new:
        figure.savefig(new)
