"""`Packed`, fitted to a corpus: as flat batches, or as batches of sequences of a fixed width."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lightning_text_buckets.common.spans import spans

from .arrays import Ints, gather
from .balance import share_evenly
from .best_fit import SMALL_CORPUS, Slots
from .groups import Groups
from .policy import Fitting, Grouper
from .slabs import SlabOrder

_LIKE_COST = 2048  # batches that differ by less than one part in this many count as equal in tokens
_SAMPLE_BATCHES = 1024
_SAMPLE_SEQUENCES = 50_000
_TRIALS = 3
_ATTEMPTS = 6


class _Packer(Grouper):
    keeps_order = False
    count_varies = False

    def __init__(self, fitting: Fitting, widths: Ints, max_sequences: int, static: bool) -> None:
        self._fitting, self._widths, self._max_sequences, self._static = fitting, widths, max_sequences, static

    @property
    @abstractmethod
    def _pads_to_width(self) -> bool: ...

    def shapes(self, groups: Groups) -> Ints:
        assert groups.sequence_bounds is not None
        firsts = groups.sequence_bounds.searchsorted(groups.bounds)
        shapes = np.empty((len(groups), 1 + len(self._widths)), np.int64)
        shapes[:, 0] = self._max_sequences if self._static else np.diff(firsts)
        if self._pads_to_width:
            shapes[:, 1:] = self._widths
        else:
            tokens = groups.sequence_tokens()
            shapes[:, 1:] = np.maximum(np.maximum.reduceat(tokens, firsts[:-1], axis=1), 1).T
        return shapes

    def filler_shape(self, columns: Ints) -> Ints:
        if not self._pads_to_width:
            return super().filler_shape(columns)
        return np.append(self._max_sequences if self._static else 1, self._widths)

    def costliest_first(self, groups: Groups, shapes: Ints) -> Ints:
        """By tokens, and among batches with about as many, by the cost of attention within each row."""
        areas = shapes[:, 0] * shapes[:, 1:].sum(axis=1)
        largest = int(areas.max(initial=0))
        bands = (largest - areas) // (largest // _LIKE_COST + 1)
        attention = sum(np.add.reduceat(np.square(each, dtype=np.int64), groups.bounds[:-1]) for each in groups.lengths)
        # Directions alternate, so that a step which takes from two bands takes like batches from both.
        odd = np.unique(bands, return_inverse=True)[1] & 1
        return np.lexsort((np.where(odd, attention, -attention), bands))

    def _in_force(self, rng: np.random.Generator) -> np.random.Generator:
        """Packing needs random choices even without `shuffle`. They then do not depend on the seed."""
        return rng if self._fitting.shuffle else np.random.default_rng(0)


class FlatPacker(_Packer):
    """Finds the fewest steps that hold the rows, and in each epoch shares the rows evenly among their batches."""

    def __init__(self, fitting: Fitting, widths: Ints, max_sequences: int, static: bool) -> None:
        super().__init__(fitting, widths, max_sequences, static)
        multiple = 1 if fitting.drop_last else fitting.world_size
        self._first = self._fewest_batches(multiple, self._in_force(fitting.rng))

    @property
    def _pads_to_width(self) -> bool:
        return self._static

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        first, rng = self._first, self._in_force(rng)
        if phase == 0 and columns is self._fitting.columns:
            return first
        for _ in range(_ATTEMPTS):
            if (groups := self._pack(columns, len(first), rng)) is not None:
                return groups
        # The first epoch's batches still fit when rows of equal lengths exchange their places.
        rows = np.empty_like(first.rows)
        rows[np.lexsort(first.lengths)] = first.rows[np.lexsort([rng.random(len(rows)), *first.lengths])]
        return replace(first, rows=rows, lengths=gather(columns, rows))

    def spread(self, groups: Groups, count: int, world_size: int) -> Groups:
        if len(groups) >= min(count, len(groups.rows)):
            return groups
        smaller = self._pack(groups.lengths, count, np.random.default_rng(0))  # the rows' order is random already
        return groups if smaller is None else replace(smaller, rows=groups.rows[smaller.rows])

    def _pack(self, columns: Ints, count: int, rng: np.random.Generator) -> Groups | None:
        if (packed := share_evenly(columns, count, self._widths, rng)) is None:
            return None
        rows, bounds = packed
        return Groups(rows, gather(columns, rows), bounds, sequence_bounds=bounds)

    def _lower_bound(self, columns: Ints) -> int:
        return int((-(-np.maximum(columns, 1).sum(axis=1) // self._widths)).max(initial=1))

    def _fewest_batches(self, multiple: int, rng: np.random.Generator) -> Groups:
        """The rows in about as few batches as hold them, of a number that `multiple` divides."""
        columns = self._fitting.columns
        rows, fewest = columns.shape[1], self._lower_bound(columns)
        # A small corpus must fit several times, or the first draw may be a lucky one that no epoch can repeat.
        trials = _TRIALS if self._fitting.shuffle and rows <= SMALL_CORPUS else 1

        def pack(steps: int) -> Groups | None:
            draws = (self._pack(columns, steps * multiple, rng) for _ in range(trials))
            return None if any(next(draws) is None for _ in range(trials - 1)) else next(draws)

        if rows <= SMALL_CORPUS or (scale := fewest // _SAMPLE_BATCHES) < 2:
            return _least(pack, -(-fewest // multiple))

        # A large corpus is packed only once, if possible: with the room that a sample needs to spare, and a margin.
        sample = columns[:, rng.integers(rows, size=rows // scale)]
        bound = self._lower_bound(sample)
        spare = len(_least(lambda count: self._pack(sample, count, rng), bound)) - bound
        if len(columns) > 1:  # fields are less even than totals, so the fullest of many batches exceeds that of few
            spare += 1 + spare // 4
        elif spare:
            spare += 1
        steps, increase = -(-(fewest + spare * scale + scale // 4) // multiple), -(-scale // multiple)
        while (groups := pack(steps)) is None:
            steps, increase = steps + increase, increase * 2
        return groups


class SequencePacker(_Packer):
    """Shares sequences evenly among the batches. A subclass packs them."""

    def spread(self, groups: Groups, count: int, world_size: int) -> Groups:
        assert groups.sequence_bounds is not None
        sequences = len(groups.sequence_bounds) - 1
        if not (count := min(count, sequences)):
            return groups
        each, more = divmod(sequences, count)
        batches = np.arange(count + 1)
        return replace(groups, bounds=groups.sequence_bounds[batches * each + np.minimum(batches, more)])

    def _shuffled(self, sequences: int, rng: np.random.Generator, most: int | None = None) -> Ints:
        """The sequences in random order. Under `drop_last`, only as many as fill whole batches."""
        chosen, most = rng.permutation(sequences), sequences if most is None else most
        return chosen[: most // self._max_sequences * self._max_sequences] if self._fitting.drop_last else chosen

    def _in_batches(self, sequences: Groups, chosen: Ints) -> Groups:
        """The `chosen` sequences, in that order, in as few batches as hold them."""
        sizes = sequences.counts[chosen]
        places, bounds = spans(sequences.bounds[chosen], sizes), np.append(0, sizes.cumsum())
        rows, lengths = sequences.rows[places], sequences.lengths.take(places, axis=1)
        shared = None if sequences.shared is None else sequences.shared[places]
        in_order = Groups(rows, lengths, bounds, sequence_bounds=bounds, shared=shared)
        return self.spread(in_order, -(-len(chosen) // self._max_sequences), 1)


class FixedWidthPacker(SequencePacker):
    """Packs the rows into few sequences."""

    def __init__(self, fitting: Fitting, widths: Ints, max_sequences: int, static: bool) -> None:
        super().__init__(fitting, widths, max_sequences, static)
        self._slots = Slots.fit(fitting.columns, widths)

    @property
    def _pads_to_width(self) -> bool:
        return self._static or len(self._widths) == 1

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        slots, rng = self._slots, self._in_force(rng)
        if columns is not self._fitting.columns:  # shorter rows may need fewer
            slots = min(Slots.fit(columns, self._widths), slots, key=len)
        rows, bounds = slots.fill(columns, self._widths, rng)
        sequences = Groups(rows, gather(columns, rows), bounds, sequence_bounds=bounds)
        chosen = self._shuffled(len(sequences), rng, len(self._slots))
        if not self._pads_to_width:  # each field is padded to its fullest sequence, so like sequences go together
            tokens = sequences.sequence_tokens().take(chosen, axis=1)
            sample = tokens[:, :: len(chosen) // _SAMPLE_SEQUENCES + 1]
            chosen = chosen[SlabOrder.fit(sample, len(chosen) / self._max_sequences).sort(tokens, phase, rng)]
        return self._in_batches(sequences, chosen)


def _least(attempt: Callable[[int], Groups | None], start: int) -> Groups:
    """What `attempt` gives for the least number, from `start` on, at which it succeeds."""
    failed, enough, increase = start - 1, start, 1
    while (best := attempt(enough)) is None:
        failed, enough, increase = enough, enough + increase, increase * 2
    while enough - failed > 1:
        middle = (failed + enough) // 2
        if (groups := attempt(middle)) is None:
            failed = middle
        else:
            enough, best = middle, groups
    return best
