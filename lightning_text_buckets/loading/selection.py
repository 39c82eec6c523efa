"""Which rows make up an epoch: all that passed the filters, or a mix of corpora in given shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_text_buckets.loading.examples import Array, Examples


class Selection:
    """An epoch is a fixed number of slots, each of which holds a row. Here, always the same one.

    Attributes:
        bounds: ``[slots, fields]``, the greatest lengths that each slot ever holds. Planning on
            these is what keeps the number of steps constant when the rows change.
    """

    varies = False

    def __init__(self, examples: Examples, rows: Array) -> None:
        self._rows = rows
        self.bounds = examples.lengths(rows)

    def __len__(self) -> int:
        return len(self.bounds)

    def rows(self, epoch: int, seed: int) -> Array:
        """The row in each slot."""
        return self._rows


class MixedSelection(Selection):
    """As many slots as the corpora have rows together, shared out among them.

    A corpus fills its slots with whole copies of itself and then with a sample that rotates, so that
    after any number of epochs no row of it has been seen twice more than another.
    """

    varies = True

    def __init__(self, examples: Examples, corpora: Sequence[Array], shares: Sequence[float]) -> None:
        total = sum(map(len, corpora))
        quotas = np.diff(np.rint(np.cumsum(shares) * total).astype(np.int64), prepend=0)
        copies = []
        self._samples = []
        for rows, quota in zip(corpora, quotas.tolist(), strict=True):
            whole, rest = divmod(quota, len(rows))
            copies.append(np.tile(rows, whole))
            if rest:
                self._samples.append(_RotatingSample(rows[np.lexsort(examples.lengths(rows).T)], rest))
        super().__init__(examples, np.concatenate(copies))
        self.bounds = np.concatenate([self.bounds, *(sample.bounds(examples) for sample in self._samples)])

    def rows(self, epoch: int, seed: int) -> Array:
        return np.concatenate([self._rows, *(sample.draw(seed + epoch) for sample in self._samples)])


@dataclass(frozen=True)
class _RotatingSample:
    """Evenly spaced rows in order of length, so that a slot always holds rows of about one length."""

    by_length: Array
    size: int

    def _positions(self, phase: int) -> Array:
        return (np.arange(self.size, dtype=np.int64) * len(self.by_length) + phase) // self.size

    def draw(self, turn: int) -> Array:
        # Moving the phase by `size` moves every pick on by one row.
        return self.by_length[self._positions(turn * self.size % len(self.by_length))]

    def bounds(self, examples: Examples) -> Array:
        lengths = examples.lengths(self.by_length)
        first, last = self._positions(0), self._positions(len(self.by_length) - 1)
        return np.maximum(np.maximum.reduceat(lengths, first), lengths[last])
