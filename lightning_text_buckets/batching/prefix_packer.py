"""`Packed(share_prefixes=True)`, fitted to a corpus."""

from dataclasses import replace

import numpy as np

from .arrays import Ints, round_up
from .groups import Groups
from .packers import SequencePacker
from .policy import Fitting, RowKeys
from .prefixes import Prefixes
from .trie import Trie

_WIDTH_MULTIPLE = 8
_BANDS = 32  # of size. Finer ones would save little padding, and bring the same sequences together in each epoch
_ATTENTION_WIDTH = 2048  # in a sequence this wide, attention costs a small decoder as much as all else does
_STEP_TOKENS = 512  # an optimizer's step costs about as much as this many tokens
_SAMPLE_ROWS, _SAMPLE_RUNS = 4096, 16


class PrefixPacker(SequencePacker):
    """Packs the trie of the rows. Sequences of like sizes make a batch, which is as wide as the fullest."""

    count_varies = True

    def __init__(self, fitting: Fitting, widths: Ints, max_sequences: int, static: bool) -> None:
        super().__init__(fitting, widths, max_sequences, static)
        assert isinstance(fitting.keys, Prefixes)
        self._trie = Trie(fitting.columns[0], fitting.keys, int(widths[0]))

    @property
    def _pads_to_width(self) -> bool:
        return self._static

    def for_rows(self, columns: Ints, keys: RowKeys) -> "PrefixPacker":
        fitting = replace(self._fitting, columns=columns, keys=keys)
        return PrefixPacker(fitting, self._widths, self._max_sequences, self._static)

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        rng = self._in_force(rng)
        sequences = self._trie.pack(rng)
        if columns is not self._fitting.columns:
            sequences = replace(sequences, lengths=columns.take(sequences.rows, axis=1))
        chosen = self._shuffled(len(sequences), rng)
        if not self._static:
            gaps = self._widths[0] - self._rounded(sequences.sequence_tokens()[0, chosen])
            bands = gaps * _BANDS // self._widths[0]
            chosen = chosen[np.argsort(bands.astype(np.int16), kind="stable")]
        return self._in_batches(sequences, chosen)

    def shapes(self, groups: Groups) -> Ints:
        shapes = super().shapes(groups)
        shapes[:, 1] = self._rounded(shapes[:, 1])
        return shapes

    def _rounded(self, tokens: Ints) -> Ints:
        """A batch of one sequence needs no padding."""
        return np.minimum(round_up(tokens, _WIDTH_MULTIPLE if self._max_sequences > 1 else 1), self._widths[0])


def cheapest_width(lengths: Ints, prefixes: Prefixes, narrowest: int, budget: int) -> int:
    """A wider sequence repeats fewer prefixes, but attends over more. Widths are tried on a sample of the trie."""
    period = 1 << (len(prefixes.common) // _SAMPLE_RUNS).bit_length()
    rows = np.flatnonzero(prefixes.ranks & (period - 1) <= period * _SAMPLE_ROWS // max(len(prefixes), 1))
    order, prefixes = prefixes.take(rows).sorted()
    lengths, costs = lengths[rows[order]], dict[int, int]()
    fewest = int(lengths.sum() - prefixes.common.sum())
    for width in _widths_from(narrowest, budget):
        if costs and fewest * _token_cost(width, budget) >= min(costs.values()):
            break
        tokens = Trie(lengths, prefixes, width).pack(np.random.default_rng(0), roughly=True).sequence_tokens()
        costs[width] = int(tokens.sum()) * _token_cost(width, budget // width * width)
    return min(costs, key=costs.__getitem__)


def _widths_from(narrowest: int, budget: int) -> list[int]:
    """The narrowest, and those above it of which as many sequences, or 1, 2, 3, 4, 6, 8, 12, ..., fill the budget."""
    counts = [budget // narrowest, *(count << power for power in range(budget.bit_length()) for count in (1, 3))]
    widths = {budget // count // _WIDTH_MULTIPLE * _WIDTH_MULTIPLE for count in counts}
    return [narrowest, *sorted(width for width in widths if width > narrowest)]


def _token_cost(width: int, batch_tokens: int) -> int:
    """A token's own work, its attention, and its share of the step. In whole numbers, so that all ranks agree."""
    return _ATTENTION_WIDTH + width + _ATTENTION_WIDTH * _STEP_TOKENS // batch_tokens
