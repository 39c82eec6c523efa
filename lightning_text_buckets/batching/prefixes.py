"""How many tokens any two rows have in common from their start, without their tokens.

Only a row's *stem* can be shared: its tokens before the one that predicts its first label. So each term of the loss
has a place of its own. With the stems in sorted order, two have in common the least that any neighbours between do.
"""

from dataclasses import dataclass, replace

import numpy as np

from .arrays import Ints, sort_rows

PREFIXES = "prefixes"  # their name among the keys that a policy may ask for


@dataclass(frozen=True, eq=False)
class Prefixes:
    """Some rows of a corpus, in the sorted order of all its stems.

    Attributes:
        ranks: Each row's place in that order.
        stems: For each place, the length of its stem.
        common: For each place, the tokens that its stem has in common with the one before.
    """

    ranks: Ints
    stems: Ints
    common: Ints

    def __len__(self) -> int:
        return len(self.ranks)

    def take(self, rows: Ints) -> "Prefixes":
        return replace(self, ranks=self.ranks.take(rows))

    def order(self) -> Ints:
        """The rows in sorted order, which visits their trie depth first."""
        return sort_rows(len(self), lambda chunk: self.ranks[chunk], len(self.common), None)

    def shared(self, bounds: Ints | None = None) -> Ints:
        """The tokens that each row has in common with the row before it: none for the first, or one at a bound."""
        low, high = np.minimum(self.ranks[:-1], self.ranks[1:]), np.maximum(self.ranks[:-1], self.ranks[1:])
        if bounds is not None:
            low[bounds[1:-1] - 1] = high[bounds[1:-1] - 1]  # which spares the search
        shared = np.zeros(len(self), self.common.dtype)
        shared[1:] = self._least_between(low, high)
        if bounds is not None:
            shared[bounds[:-1]] = 0
        return shared

    def _least_between(self, low: Ints, high: Ints) -> Ints:
        """Two windows of a power of two cover each range. The minima of one size of window are held at a time."""
        sizes = np.frexp((high - low).astype(np.float64))[1].astype(np.int8)  # in bits
        least, minima = np.empty(len(low), self.common.dtype), self.common
        same = np.flatnonzero(sizes == 0)
        least[same] = self.stems[low[same]]
        for bits in range(1, int(sizes.max(initial=0)) + 1):
            window = 1 << bits - 1
            if bits > 1:
                minima = np.minimum(minima[: -(window // 2)], minima[window // 2 :])
            at = np.flatnonzero(sizes == bits)
            least[at] = np.minimum(minima.take(low[at] + 1), minima.take(high[at] - (window - 1)))
        return least
