"""An order of the rows in which neighbours are alike in every field at once.

Take each row as a point, with one axis for each field. Sorting by one field and then the next makes batches that
are narrow in the first field and as wide as the corpus in the second. Cutting the first field into ranges (slabs),
and sorting each slab by the second, makes them about square, which pads far less. Directions alternate from slab to
slab, so a batch that crosses into the next stays compact. Further fields nest the same way.

The slabs shift in each epoch. That gives rows new batch mates and costs no padding.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .arrays import Ints, map_lengths, sort_rows

_KNOTS = 24
# This many times as many slabs as would make a batch span the same range of lengths in each field. Padding barely
# changes from 1 to 1.5, on any corpus tried.
_FINENESS = 1.2
_GOLDEN_SECTION = (3 - math.sqrt(5)) / 2  # steps of this size stay furthest from all earlier ones


@dataclass(frozen=True, eq=False)
class SlabAxis:
    """Maps the lengths of one field onto a scale on which every slab is 1 wide."""

    field: int
    lengths: NDArray[np.float64]
    positions: NDArray[np.float64]

    def slab_of(self, shift: float, lengths: Ints) -> Ints:
        return (np.interp(lengths, self.lengths, self.positions) + shift).astype(np.int64)

    @property
    def limit(self) -> int:
        return int(self.positions[-1]) + 2


@dataclass(frozen=True, eq=False)
class SlabOrder:
    """Slabs along `axes`, each sorted by `last_field`.

    Before sorting, a length is scaled by up to `noise` either way, and raised by less than `jitter` tokens.
    """

    axes: tuple[SlabAxis, ...]
    last_field: int
    noise: float = 0.0
    jitter: float = 1.0

    @classmethod
    def fit(cls, sample: Ints, batches: float) -> "SlabOrder":
        """Size the slabs so that `batches` batches of rows like `sample` come out about square."""
        spreads = sample.std(axis=1) if sample.size else np.zeros(len(sample))
        fields = [int(field) for field in np.argsort(-spreads, kind="stable") if spreads[field] > 0]
        if len(fields) < 2:
            return cls((), fields[0] if fields else 0)
        # Where fields go together, a slab of one is narrow in the next as well: what counts is the spread
        # that each has left once those before it are known. That is the diagonal of the Cholesky factor.
        covariance = np.cov(sample[fields])
        left = np.linalg.cholesky(covariance + np.diag(1 / 12 + 1e-9 * covariance.diagonal())).diagonal()
        side = math.exp((np.log(left).sum() - math.log(max(batches, 1))) / len(fields))
        axes = (_axis(field, sample[field], _FINENESS * spreads[field] / side, len(fields)) for field in fields[:-1])
        return cls(tuple(axes), fields[-1])

    def sort(self, columns: Ints, phase: float, rng: np.random.Generator | None) -> Ints:
        """Order the rows. `phase` shifts the slabs; without an `rng`, nothing is random."""
        shift = phase * _GOLDEN_SECTION % 1
        last_limit = int(int(columns[self.last_field].max(initial=0)) * (1 + self.noise) + self.jitter) + 1
        limit, axes = last_limit, []
        for axis in self.axes:
            if limit * axis.limit < 2**62:  # with dozens of fields, those that vary least go unsorted
                limit *= axis.limit
                axes.append(axis)

        def keys_of(chunk: slice) -> Ints:
            keys = None
            for axis in axes:
                slabs = map_lengths(partial(axis.slab_of, shift), self._perturb(columns[axis.field, chunk], rng))
                keys = _alternating(keys, slabs, axis.limit)
            return _alternating(keys, self._perturb(columns[self.last_field, chunk], rng), last_limit)

        return sort_rows(columns.shape[1], keys_of, limit, rng)

    def _perturb(self, lengths: Ints, rng: np.random.Generator | None) -> Ints:
        if rng is not None and self.noise:
            return (lengths * rng.uniform(1 - self.noise, 1 + self.noise, len(lengths)) + 0.5).astype(np.int64)
        if rng is not None and self.jitter > 1:
            return lengths + (rng.random(len(lengths), np.float32) * self.jitter).astype(np.int64)
        return lengths


def _alternating(outer: Ints | None, inner: Ints, limit: int) -> Ints:
    """Keys that sort by `outer`, then by `inner`: upwards where `outer` is even, else downwards."""
    if outer is None:
        return inner.astype(np.int64, copy=False)
    odd = outer & 1
    return (outer + odd) * limit + (inner ^ -odd)  # x ^ -1 is -x - 1


def _axis(field: int, lengths: Ints, slabs: float, dimensions: int) -> SlabAxis:
    """Make the slabs narrower at lengths that hold many tokens, so that batches stay about square there too."""
    ordered = np.sort(lengths.astype(np.int32))
    tokens = np.cumsum(ordered + 1.0)
    knots = ordered[tokens.searchsorted(np.linspace(0, 1, _KNOTS + 1) * tokens[-1])].astype(float)
    knots, repeats = np.unique(knots, return_counts=True)
    mass = (repeats[:-1] + repeats[1:]) / 2
    shares = np.diff(knots) ** (1 - 1 / dimensions) * mass ** (1 / dimensions)
    widths = np.minimum(shares * (slabs / shares.sum()), np.diff(knots))  # no slab is thinner than one length
    return SlabAxis(field, knots, np.append(0, widths.cumsum()))
