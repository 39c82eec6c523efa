"""Which rows make up an epoch: all that passed the filters, or a mix of corpora in given shares."""

from collections.abc import Sequence

import numpy as np

from lightning_text_buckets.loading.examples import Array, Examples


class Selection:
    """An epoch is a fixed number of slots, each of which holds a row. Here, always the same one.

    Attributes:
        bounds: ``[slots, fields]``, the greatest lengths that each slot ever holds. Planning on
            these is what keeps the number of steps constant when the rows change.
        cycle_starts: The slots at which rows begin to repeat.
    """

    varies = False
    cycle_starts: Sequence[int] = ()

    def __init__(self, examples: Examples, rows: Array) -> None:
        self._rows = rows
        self.bounds = examples.lengths(rows)

    def __len__(self) -> int:
        return len(self.bounds)

    def rows(self, epoch: int, seed: int) -> Array:
        """The row in each slot."""
        return self._rows


class MixedSelection(Selection):
    """As many slots as the corpora have rows together, shared out among them and interleaved evenly.

    A corpus fills its slots with whole copies of itself and then with a sample that rotates, so that
    after any number of epochs no row of it has been seen twice more than another.
    """

    varies = True

    def __init__(self, examples: Examples, corpora: Sequence[Array], shares: Sequence[float]) -> None:
        total = sum(map(len, corpora))
        quotas = np.diff(np.rint(np.cumsum(shares) * total).astype(np.int64), prepend=0).tolist()
        self._parts: list[_Part] = []
        for rows, quota in zip(corpora, quotas, strict=True):
            whole, rest = divmod(quota, len(rows))
            sizes = [(len(rows), whole), (rest, 1)]
            self._parts += [_Part(examples, rows, size, copies) for size, copies in sizes if size and copies]

        progress = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in quotas if quota])
        self._order = np.argsort(progress, kind="stable")
        self.bounds = np.concatenate([np.tile(part.bounds, (part.copies, 1)) for part in self._parts])[self._order]
        cycles = max(quota / len(rows) for rows, quota in zip(corpora, quotas, strict=True))
        self.cycle_starts = np.searchsorted(progress[self._order], np.arange(1, cycles) / cycles).tolist()

    def rows(self, epoch: int, seed: int) -> Array:
        return np.concatenate([np.tile(part.draw(epoch, seed), part.copies) for part in self._parts])[self._order]


class _Part:
    """``size`` rows of a corpus, evenly spaced in order of length, so that a slot's rows are all about as long."""

    def __init__(self, examples: Examples, rows: Array, size: int, copies: int) -> None:
        self._by_length = rows[np.lexsort(examples.lengths(rows).T)]
        self._size = size
        self.copies = copies
        lengths = examples.lengths(self._by_length)
        first, last = self._positions(0), self._positions(len(rows) - 1)
        bounds = np.maximum(np.maximum.reduceat(lengths, first), lengths[last])
        self._run_of_equals = np.cumsum(np.diff(bounds, axis=0, prepend=0).any(axis=1))
        self._scatter = frozen_generator(0).permutation(size)
        self.bounds = bounds[self._scatter]

    def draw(self, epoch: int, seed: int) -> Array:
        # Moving the phase by `size` moves every pick on by one row.
        picks = self._by_length[self._positions((seed + epoch) * self._size % len(self._by_length))]
        # Slots with equal bounds exchange their rows, so that a row does not keep its place in the epoch.
        exchanged = np.argsort(self._run_of_equals + frozen_generator(seed, epoch).random(self._size), kind="stable")
        return picks[exchanged[self._scatter]]

    def _positions(self, phase: int) -> Array:
        return (np.arange(self._size, dtype=np.int64) * len(self._by_length) + phase) // self._size


def frozen_generator(seed: int, *place: int) -> np.random.RandomState:
    """For choices that a checkpoint relies on: unlike ``Generator``, its stream is the same in every NumPy."""
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence(seed, spawn_key=place)))
