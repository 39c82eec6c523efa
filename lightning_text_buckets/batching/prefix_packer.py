"""`Packed(share_prefixes=True)`, fitted to a corpus."""

from dataclasses import replace

import numpy as np

from lightning_text_buckets.common.spans import spans

from .arrays import Ints, gather, round_up
from .groups import Groups
from .packers import SequencePacker
from .policy import Fitting, RowKeys
from .prefixes import Prefixes
from .trie import Trie

_WIDTH_MULTIPLE = 8
_ATTENTION_WIDTH = 2048  # in a sequence this wide, attention costs a small decoder as much as all else does
_SAMPLE_RUNS, _RUN_ROWS = 16, 256


class PrefixPacker(SequencePacker):
    """Packs the trie of the rows. Sequences of like sizes make a batch, which is as wide as the fullest."""

    count_varies = True

    def __init__(self, fitting: Fitting, widths: Ints, max_sequences: int, static: bool) -> None:
        super().__init__(fitting, widths, max_sequences, static)
        assert isinstance(fitting.keys, Prefixes)
        self._prefixes, self._trie = fitting.keys, Trie(fitting.columns[0], fitting.keys, int(widths[0]))

    @property
    def _pads_to_width(self) -> bool:
        return self._static

    def for_rows(self, columns: Ints, keys: RowKeys) -> "PrefixPacker":
        fitting = replace(self._fitting, columns=columns, keys=keys)
        return PrefixPacker(fitting, self._widths, self._max_sequences, self._static)

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        rng = self._in_force(rng)
        rows, bounds = self._trie.pack(rng)
        shared = self._prefixes.take(rows).shared(bounds)
        sequences = Groups(rows, gather(columns, rows), bounds, sequence_bounds=bounds, shared=shared)
        chosen = self._shuffled(len(sequences), rng)
        if not self._static:
            chosen = chosen[np.argsort(-self._rounded(sequences.sequence_tokens()[0, chosen]), kind="stable")]
        return self._in_batches(sequences, chosen)

    def shapes(self, groups: Groups) -> Ints:
        shapes = super().shapes(groups)
        shapes[:, 1] = self._rounded(shapes[:, 1])
        return shapes

    def _rounded(self, tokens: Ints) -> Ints:
        """A batch of one sequence needs no padding."""
        return np.minimum(round_up(tokens, _WIDTH_MULTIPLE if self._max_sequences > 1 else 1), self._widths[0])


def cheapest_width(lengths: Ints, prefixes: Prefixes, widths: list[int]) -> int:
    """A wider sequence repeats fewer prefixes, but attends over more. Each width is tried on a sample of the trie."""
    rows = prefixes.order()
    if len(rows) > _SAMPLE_RUNS * _RUN_ROWS:
        starts = np.arange(_SAMPLE_RUNS) * (len(rows) - _RUN_ROWS) // (_SAMPLE_RUNS - 1)
        rows = rows[spans(starts, np.full(_SAMPLE_RUNS, _RUN_ROWS))]
    lengths, prefixes = lengths[rows], prefixes.take(rows)

    def cost(width: int) -> int:
        packed, bounds = Trie(lengths, prefixes, width).pack(np.random.default_rng(0))
        return int(lengths.sum() - prefixes.take(packed).shared(bounds).sum()) * (_ATTENTION_WIDTH + width)

    return min(widths, key=cost)
