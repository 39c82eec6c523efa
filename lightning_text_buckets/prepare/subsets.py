"""Which rows of the training split are trained on, and which are set aside to validate on."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_text_buckets.batching.arrays import stable_generator
from lightning_text_buckets.common.arguments import fraction, whole_number
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array, Ragged

_SCORE_RANGES = 10
_ADVICE = ". Rows with equal inputs stay on one side. Choose another share, or pass val="


class Masks(NamedTuple):
    train: Array
    val: Array


class Subsets:
    """Seeded shares of the rows, to which each stratum gives its part to within about one row.

    Integer strata are classes, and floats are scores. Rows with equal inputs form a group, which is held out whole.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        val_fraction: float | None = None,
        fold: Sequence[int] | None = None,
        train_fraction: float | None = None,
    ) -> None:
        if val_fraction is not None and not (isinstance(val_fraction, float) and 0 < val_fraction < 1):
            raise ValueError(f"val_fraction must be between 0 and 1, got {val_fraction!r}")
        if val_fraction is not None and fold is not None:
            raise ValueError("val_fraction and fold each choose the rows to validate on, so give only one")
        if train_fraction is not None and not fraction("train_fraction", train_fraction):
            raise ValueError(f"train_fraction must be above 0, got {train_fraction!r}")
        self._seed, self._val_fraction = whole_number("seed", seed, 0), val_fraction
        self._fold = None if fold is None else _checked_fold(fold)
        self.train_fraction = None if train_fraction in (None, 1) else float(train_fraction or 0)

    @property
    def holdout_option(self) -> str | None:
        """The argument by which rows are set aside, if any."""
        return "fold" if self._fold else "val_fraction" if self._val_fraction else None

    def __bool__(self) -> bool:
        return bool(self.holdout_option or self.train_fraction)

    def settings(self) -> dict[str, Any]:
        return {
            "val_fraction": self._val_fraction and {"fraction": float(self._val_fraction), "seed": self._seed},
            "fold": self._fold and {"fold": list(self._fold), "seed": self._seed},
            "train_fraction": self.train_fraction and {"fraction": self.train_fraction, "seed": self._seed},
        }

    def masks(self, strata: Array, inputs: Array | None = None) -> Masks:
        """Rows with the same number in ``inputs`` stay on one side.

        `train_fraction` is a share of what validation leaves, so it does not change the rows validated on.
        """
        shuffled = stable_generator(self._seed).permutation(len(strata))
        order = shuffled[np.argsort(strata[shuffled], kind="stable")]
        train, val = np.zeros((2, len(strata)), dtype=bool)
        if self.holdout_option:
            val[order] = self._held_out(strata[order], order if inputs is None else inputs[order])
        train[self._sample(order[~val[order]], strata)] = True
        return Masks(train, val)

    def stream_mask(self, row_numbers: Array) -> Array:
        """A stream cannot count its strata, so each row is kept or not by a hash of its number."""
        if self.train_fraction is None:
            return np.ones(len(row_numbers), dtype=bool)
        hashed = row_numbers.astype(np.uint64) + stable_generator(self._seed).randint(2**63, dtype=np.uint64)
        for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
            hashed = (hashed ^ (hashed >> np.uint64(31))) * np.uint64(multiplier)
        return hashed / 2**64 < self.train_fraction

    def _held_out(self, strata: Array, inputs: Array) -> Array:
        """The rows to validate on, of rows in order of stratum."""
        _, group_of_row, sizes = np.unique(inputs, return_inverse=True, return_counts=True)
        has_repeats, rows = len(sizes) < len(strata), f"{len(strata):,} rows"
        if has_repeats:
            rows += f" with {len(sizes):,} different inputs"
        if self._fold and len(sizes) < self._fold[1]:
            raise CorpusError(f"fold={self._fold} needs a row for each fold, and there are {rows}{_ADVICE}")
        taken = self._whole_groups(strata, group_of_row, sizes) if has_repeats else self._evenly_spaced(len(strata))
        if self._val_fraction and strata.dtype.kind == "i":  # each class keeps a training row
            firsts = np.unique(strata, return_index=True)[1]
            taken &= ~np.isin(group_of_row, group_of_row[firsts[np.logical_and.reduceat(taken, firsts)]])
        if not taken.any():
            raise CorpusError(f"val_fraction={self._val_fraction} of {rows} leaves none to validate on{_ADVICE}")
        return taken

    def _evenly_spaced(self, count: int) -> Array:
        taken = np.zeros(count, dtype=bool)
        if self._fold:
            taken[self._fold[0] :: self._fold[1]] = True
        elif self._val_fraction:
            size = round(self._val_fraction * count)
            taken[(2 * np.arange(size) + 1) * count // max(2 * size, 1)] = True
        return taken

    def _whole_groups(self, strata: Array, group_of_row: Array, sizes: Array) -> Array:
        """A group has the stratum of its middle row. Large groups go first, so that small ones even out the share."""
        middles = group_of_row.argsort(kind="stable")[sizes.cumsum() - 1 - sizes // 2]
        ranges = strata[middles] if strata.dtype.kind == "i" else middles * _SCORE_RANGES // len(strata)
        # Sizes count only by their power of two, which leaves the seed a choice among groups of unequal size.
        order = np.lexsort((middles, -np.frexp(sizes)[1], ranges))
        taken = np.zeros(len(sizes), dtype=bool)
        if self._fold:
            taken[order] = np.equal(_emptiest_folds(sizes[order].tolist(), self._fold[1]), self._fold[0])
        elif self._val_fraction:
            taken[order] = _nearest_share(sizes[order].tolist(), self._val_fraction)
        return taken[group_of_row]

    def _sample(self, rows: Array, strata: Array) -> Array:
        """Some of ``rows``, which are in order of stratum. A larger fraction has all the rows of a smaller one."""
        if self.train_fraction is None:
            return rows
        groups = strata[rows] if strata.dtype.kind == "i" else np.arange(len(rows)) * _SCORE_RANGES // len(rows)
        drawn = stable_generator(self._seed, 1).permutation(len(rows))
        by_group = np.lexsort((drawn, groups))
        _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
        rank, size = np.arange(len(rows)) - np.repeat(firsts, sizes), np.repeat(sizes, sizes)
        # One row of each stratum comes first, the largest stratum's before the others'. The rest are evenly spread.
        order = np.lexsort((drawn[by_group], np.where(rank > 0, (rank + 0.5) / size, -size)))
        return rows[by_group[order[: max(round(self.train_fraction * len(rows)), 1)]]]


def linked_groups(identities: Array, links: Ragged) -> Array:
    """A number for each row, which is the same for rows that any chain of identities and links connects."""
    groups, order = np.unique(identities, return_inverse=True)[1], links.values.argsort()
    owners, is_shared = groups.repeat(links.lengths)[order], np.diff(links.values[order]) == 0
    edges, roots = np.stack([owners[:-1], owners[1:]])[:, is_shared], np.arange(len(groups))
    while (edges := roots[edges[:, roots[edges[0]] != roots[edges[1]]]]).size:
        np.minimum.at(roots, edges.max(0), edges.min(0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots[groups]


def _nearest_share(sizes: list[int], share: float) -> list[bool]:
    """Take each group in turn if that brings the rows taken nearer to their share of the rows seen."""
    taken, owed = [], 0.0
    for size in sizes:
        owed += share * size
        taken.append(is_taken := 2 * owed >= size)
        owed -= size * is_taken
    return taken


def _emptiest_folds(sizes: list[int], folds: int) -> list[int]:
    """Give each group in turn to the fold with the fewest rows."""
    chosen, loads = [], [(0, fold) for fold in range(folds)]
    for size in sizes:
        load, fold = loads[0]
        heapq.heapreplace(loads, (load + size, fold))
        chosen.append(fold)
    return chosen


def _checked_fold(fold: Any) -> tuple[int, int]:
    if not isinstance(fold, Sequence) or len(fold) != 2:
        raise ValueError(f"fold takes the fold's number and the number of folds, as in (0, 5), got {fold!r}")
    number, folds = whole_number("the number of the fold", fold[0], 0), whole_number("the number of folds", fold[1], 2)
    if number >= folds:
        raise ValueError(f"folds are numbered from 0, so the last of {folds} is {folds - 1}, got fold={fold!r}")
    return number, folds
