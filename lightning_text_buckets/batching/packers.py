"""`Packed`, fitted to a corpus: as flat batches, or as batches of sequences of a fixed width."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .arrays import Ints, gather, round_up, sort_rows, spans
from .balance import share_out
from .best_fit import Slots
from .groups import Groups
from .policy import Fitting, Grouper
from .slabs import SlabOrder

_LIKE_COST = 2048  # batches that differ by less than one part in this many count as equal in tokens
_SAMPLE_BATCHES = 2048
_TRIALS = 3
_ATTEMPTS = 8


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
            tokens = _sums(groups.lengths, groups.sequence_bounds)
            shapes[:, 1:] = np.maximum(np.maximum.reduceat(tokens, firsts[:-1], axis=1), 1).T
        return shapes

    def filler_shape(self, columns: Ints) -> Ints:
        if not self._pads_to_width:
            return super().filler_shape(columns)
        return np.append(self._max_sequences if self._static else 1, self._widths)

    def costliest_first(self, groups: Groups, shapes: Ints) -> Ints:
        """By tokens, and among batches with about as many, by the cost of attention within each row."""
        areas = shapes[:, 0] * shapes[:, 1:].sum(axis=1)
        bands = areas // max(int(areas.max(initial=0)) // _LIKE_COST, 1)
        attention = sum(np.add.reduceat(np.square(each, dtype=np.int64), groups.bounds[:-1]) for each in groups.lengths)
        # Directions alternate, so that a step which takes from two bands takes like batches from both.
        odd = np.unique(-bands, return_inverse=True)[1] & 1
        return np.lexsort((np.where(odd, attention, -attention), -bands))

    def _shuffler(self, rng: np.random.Generator) -> np.random.Generator | None:
        return rng if self._fitting.shuffle else None


class FlatPacker(_Packer):
    """Finds the fewest steps that hold the rows, and in each epoch shares the rows evenly among their batches."""

    def __init__(self, fitting: Fitting, widths: Ints, max_sequences: int, static: bool) -> None:
        super().__init__(fitting, widths, max_sequences, static)
        self._first = self._fewest_batches(fitting.columns, 1 if fitting.drop_last else fitting.world_size)

    @property
    def _pads_to_width(self) -> bool:
        return self._static

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        if phase == 0 and columns is self._fitting.columns:
            return self._first
        for attempt in range(_ATTEMPTS if self._fitting.shuffle else 1):
            groups = self._pack(columns, len(self._first), self._shuffler(rng), vary=attempt < _ATTEMPTS // 2)
            if groups is not None:
                return groups
        return replace(self._first, lengths=gather(columns, self._first.rows))

    def spread(self, groups: Groups, count: int, world_size: int) -> Groups:
        if len(groups) >= min(count, len(groups.rows)):
            return groups
        wider = self._pack(groups.lengths, count, None)
        return groups if wider is None else replace(wider, rows=groups.rows[wider.rows])

    def _pack(self, columns: Ints, count: int, rng: np.random.Generator | None, vary: bool = True) -> Groups | None:
        """`count` batches, or one for each row if that is fewer. None if one of them exceeds the budget."""
        count = min(count, columns.shape[1])
        rows, batches, tokens = share_out(columns, count, rng, vary=vary)
        if (tokens > self._widths[:, None]).any():
            return None
        rows = rows[sort_rows(len(rows), lambda chunk: batches[chunk], count, rng)]
        bounds = np.append(0, np.bincount(batches).cumsum())
        return Groups(rows, gather(columns, rows), bounds, sequence_bounds=bounds)

    def _fewest_batches(self, columns: Ints, multiple: int) -> Groups:
        rng = self._shuffler(self._fitting.rng)
        fewest = int((-(-columns.sum(axis=1) // self._widths)).max(initial=1))
        if (stride := fewest // _SAMPLE_BATCHES) < 2:
            # Several draws must fit, or the first may be a lucky one that later epochs cannot repeat.
            def pack(steps: int) -> Groups | None:
                draws = (self._pack(columns, steps * multiple, rng) for _ in range(_TRIALS if rng else 1))
                groups = next(draws)
                return groups if groups is not None and all(each is not None for each in draws) else None

            return _least(pack, -(-fewest // multiple), precision=1)
        # A large corpus needs about as many batches for its tokens as an even sample of it does.
        longest = int(columns.max(axis=1).sum())
        rows = sort_rows(columns.shape[1], lambda chunk: columns[:, chunk].sum(axis=0), longest + 1, None)
        sample = columns[:, rows[stride // 2 :: stride]]
        del rows
        likely = max(fewest, (len(self._fewest_batches(sample, 1)) - 1) * stride)
        return _least(
            lambda steps: self._pack(columns, steps * multiple, rng),
            -(-likely // multiple),
            precision=-(-stride // multiple),
        )


class FixedWidthPacker(_Packer):
    """Packs the rows into few sequences, and shares those evenly among the batches."""

    def __init__(self, fitting: Fitting, widths: Ints, max_sequences: int, static: bool) -> None:
        super().__init__(fitting, widths, max_sequences, static)
        self._slots = Slots.fit(fitting.columns, widths, varied=fitting.shuffle)

    @property
    def _pads_to_width(self) -> bool:
        return self._static or len(self._widths) == 1

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        slots, shuffler = self._slots, self._shuffler(rng)
        if columns is not self._fitting.columns:
            slots = min(Slots.fit(columns, self._widths, varied=self._fitting.shuffle), slots, key=len)
        rows = slots.fill(shuffler)
        lengths = gather(columns, rows)

        chosen = np.arange(len(slots)) if shuffler is None else shuffler.permutation(len(slots))
        if self._fitting.drop_last:
            chosen = chosen[: len(self._slots) // self._max_sequences * self._max_sequences]
        if not self._pads_to_width:  # each field is padded to its fullest sequence, so like sequences go together
            tokens = _sums(lengths, slots.bounds)[:, chosen]
            sample = tokens[:, :: len(chosen) // _SAMPLE_BATCHES + 1]
            chosen = chosen[SlabOrder.fit(sample, len(chosen) / self._max_sequences).sort(tokens, phase, shuffler)]

        sizes = np.diff(slots.bounds)[chosen]
        places, bounds = spans(slots.bounds[chosen], sizes), np.append(0, sizes.cumsum())
        sequences = Groups(rows[places], lengths.take(places, axis=1), bounds, sequence_bounds=bounds)
        return self.spread(sequences, round_up(len(chosen), self._max_sequences) // self._max_sequences, 1)

    def spread(self, groups: Groups, count: int, world_size: int) -> Groups:
        assert groups.sequence_bounds is not None
        sequences = len(groups.sequence_bounds) - 1
        if not (count := min(count, sequences)):
            return groups
        # The batches with one sequence more are neighbours, and so are alike in their other sizes too.
        each, more = divmod(sequences, count)
        batches = np.arange(count + 1)
        return replace(groups, bounds=groups.sequence_bounds[batches * each + np.minimum(batches, more)])


def _sums(lengths: Ints, bounds: Ints) -> Ints:
    return np.add.reduceat(lengths, bounds[:-1], axis=1, dtype=np.int64)


def _least(attempt: Callable[[int], Groups | None], start: int, precision: int) -> Groups:
    """What `attempt` gives for the least number from `start` on at which it succeeds, to within `precision`."""
    failed, enough, increase = start - 1, start, precision
    while (best := attempt(enough)) is None:
        failed, enough, increase = enough, enough + increase, increase * 2
    while enough - failed > max(precision, 1):
        middle = (failed + enough) // 2
        if (groups := attempt(middle)) is None:
            failed = middle
        else:
            enough, best = middle, groups
    return best
