"""Which rows make up an epoch: all that passed the filters, or a mix of corpora in given shares."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from .arrays import Ints, stable_generator
from .policy import RowKeys

LengthsOf = Callable[[Ints], Ints]


class EpochRows:
    """The rows of each epoch. An epoch is a fixed number of slots, each of which holds a row: here, always the same.

    Attributes:
        lengths_of: Gives the lengths of some rows, as `[rows, fields]`.
        fields: The names of the fields.
        find_keys: Gives the keys of a name for the whole table, or is None where rows have only lengths.
        longest: `[slots, fields]`, the greatest lengths that each slot ever holds. Counting the steps from these
            keeps their number constant when the rows change.
        cycle_starts: The slots at which rows begin to repeat.
    """

    varies = False
    cycle_starts: Sequence[int] = ()
    find_keys: Callable[[str], RowKeys] | None = None

    def __init__(self, rows: Ints, lengths_of: LengthsOf, fields: Sequence[str]) -> None:
        self._rows, self.lengths_of, self.fields = rows, lengths_of, fields
        self.longest = lengths_of(rows)

    def __len__(self) -> int:
        return len(self.longest)

    def of_epoch(self, epoch: int, seed: int) -> Ints:
        """The row in each slot."""
        return self._rows

    def keys_of(self, name: str | None, rows: Ints) -> RowKeys | None:
        """The keys that a policy asks for, of some rows."""
        if name is None or self.find_keys is None:
            return None
        if name not in self._keys:
            self._keys[name] = self.find_keys(name)
        return self._keys[name].take(rows)

    @cached_property
    def _keys(self) -> dict[str, RowKeys]:
        return {}


class MixedRows(EpochRows):
    """As many slots as the corpora have rows together, shared out among them and interleaved evenly.

    A corpus fills its slots with whole copies of itself, and then with a sample that moves on each epoch. So after
    any number of epochs, the times that its rows have been seen differ by at most one.
    """

    varies = True

    def __init__(
        self, corpora: Sequence[Ints], shares: Sequence[float], lengths_of: LengthsOf, fields: Sequence[str]
    ) -> None:
        self.lengths_of, self.fields = lengths_of, fields
        total = sum(map(len, corpora))
        quotas = np.diff(np.rint(np.cumsum(shares) * total).astype(np.int64), prepend=0).tolist()
        self._samples: list[_EvenSample] = []
        for rows, quota in zip(corpora, quotas, strict=True):
            whole, rest = divmod(quota, len(rows))
            sizes = [(len(rows), whole), (rest, 1)]
            self._samples += [_EvenSample(rows, lengths_of, size, copies) for size, copies in sizes if size and copies]

        progress = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in quotas if quota])
        self._order = np.argsort(progress, kind="stable")
        self.longest = np.concatenate([np.tile(each.longest, (each.copies, 1)) for each in self._samples])[self._order]
        cycles = max(quota / len(rows) for rows, quota in zip(corpora, quotas, strict=True))
        self.cycle_starts = np.searchsorted(progress[self._order], np.arange(1, cycles) / cycles).tolist()

    def of_epoch(self, epoch: int, seed: int) -> Ints:
        return np.concatenate([np.tile(each.draw(epoch, seed), each.copies) for each in self._samples])[self._order]


class _EvenSample:
    """`size` rows of a corpus, evenly spaced in order of length, so that a slot's rows are all about as long."""

    def __init__(self, rows: Ints, lengths_of: LengthsOf, size: int, copies: int) -> None:
        self._by_length = rows[np.lexsort(lengths_of(rows).T)]
        self._size = size
        self.copies = copies
        lengths = lengths_of(self._by_length)
        first, last = self._picks(0), self._picks(len(rows) - 1)
        longest = np.maximum(np.maximum.reduceat(lengths, first), lengths[last])
        self._run_of_equals = np.cumsum(np.diff(longest, axis=0, prepend=0).any(axis=1))
        self._scatter = stable_generator(0).permutation(size)
        self.longest = longest[self._scatter]

    def draw(self, epoch: int, seed: int) -> Ints:
        # Adding `size` to the offset moves every pick on by one row.
        picked = self._by_length[self._picks((seed + epoch) * self._size % len(self._by_length))]
        # Slots of equal lengths exchange their rows, so that a row does not keep its place in the epoch.
        exchanged = np.argsort(self._run_of_equals + stable_generator(seed, epoch).random(self._size), kind="stable")
        return picked[exchanged[self._scatter]]

    def _picks(self, offset: int) -> Ints:
        return (np.arange(self._size, dtype=np.int64) * len(self._by_length) + offset) // self._size
