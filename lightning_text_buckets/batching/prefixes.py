"""How many tokens any two rows have in common from their start, without their tokens.

Only a row's *stem* can be shared: its tokens before the one that predicts its first label. So each term of the loss
has a place of its own. With the stems in sorted order, two have in common the least that any neighbours between do.
"""

from dataclasses import dataclass, replace

import numpy as np

from .arrays import Ints, chunks, row_numbers, sort_rows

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

    def sorted(self) -> tuple[Ints, "Prefixes"]:
        """The rows in sorted order, which visits their trie depth first, and their prefixes as a corpus of its own."""
        order, places = np.full(len(self.common), -1, self.ranks.dtype), row_numbers(len(self))
        order[self.ranks] = places
        if len(order) == len(self) and order.min(initial=0) == 0:  # each row of the corpus is here once
            return order, replace(self, ranks=places)
        order = sort_rows(len(self), lambda chunk: self.ranks[chunk], len(self.common), None)
        in_order = self.take(order)
        return order, Prefixes(places, self.stems.take(in_order.ranks), in_order.shared())

    def shared(self, bounds: Ints | None = None) -> Ints:
        """The tokens that each row has in common with the row before it: none for the first, or one at a bound."""
        shared = np.zeros(len(self), self.common.dtype)
        low, high = np.minimum(self.ranks[:-1], self.ranks[1:]), np.maximum(self.ranks[:-1], self.ranks[1:])
        sizes = np.empty(len(low), np.int8)  # of the ranges between, in bits
        for chunk in chunks(len(low)):
            sizes[chunk] = np.frexp(high[chunk] - low[chunk])[1]
        if bounds is not None:
            sizes[bounds[1:-1] - 1] = -1
        least, minima = shared[1:], self.common
        same = np.flatnonzero(sizes == 0)
        least[same] = self.stems[low[same]]
        # Two windows of a power of two cover each range. The minima of one size of window are held at a time.
        for bits in range(1, int(sizes.max(initial=0)) + 1):
            window = 1 << bits - 1
            if bits > 1:
                minima = np.minimum(minima[: -(window // 2)], minima[window // 2 :])
            at = np.flatnonzero(sizes == bits)
            least[at] = np.minimum(minima[1:].take(low.take(at)), minima.take(high.take(at) - (window - 1)))
        return shared
