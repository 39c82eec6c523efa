"""Draws batches that each hold rows of all lengths, and then packs every batch as tightly as its own rows allow.

Packing the corpus first would give all batches the width of its longest row, and with several fields would need
batches of like sequences. Here only a batch that holds a long row is wide, and the packing never chooses batch mates.
"""

from dataclasses import replace

import numpy as np

from .arrays import Ints
from .groups import Groups
from .packers import FlatPacker
from .policy import Fitting

_FILL = 0.9  # of the budget; the rest is room for padding
_QUADRATIC_LENGTH = 512  # the width at which attention is taken to cost as much as the rest of a small model
_PARTNERS = 32
_CHUNK_ROWS = 1 << 17


class TightPacker(FlatPacker):
    """Cuts each flat batch into the number of sequences that costs least."""

    def __init__(self, fitting: Fitting, budgets: Ints) -> None:
        filled = np.maximum((budgets * _FILL).astype(np.int64), fitting.columns.max(axis=1, initial=1))
        super().__init__(fitting, filled, max_sequences=1, static=False)
        self._budgets = budgets

    def spread(self, groups: Groups, count: int, world_size: int) -> Groups:
        groups = super().spread(groups, count, world_size)
        if not len(groups):
            return groups
        each = max(_CHUNK_ROWS // int(groups.counts.max()), 1)
        chunks = (groups.bounds[first : first + each + 1] for first in range(0, len(groups), each))
        places, sizes = zip(*(_pack(groups.lengths, bounds, self._budgets) for bounds in chunks), strict=True)
        order, sequence_bounds = np.concatenate(places), np.append(0, np.concatenate(sizes).cumsum())
        return replace(
            groups, rows=groups.rows[order], lengths=groups.lengths.take(order, axis=1), sequence_bounds=sequence_bounds
        )


def _pack(columns: Ints, bounds: Ints, budgets: Ints) -> tuple[Ints, Ints]:
    """The places of some batches' rows, sequence by sequence, and the number of rows in each sequence."""
    counts = np.diff(bounds)
    is_row = np.arange(counts.max()) < counts[:, None]
    places = np.where(is_row, bounds[:-1, None] + np.arange(counts.max()), 0)
    lengths = np.maximum(columns[:, places], 1, dtype=np.int64) * is_row  # [fields, batches, rows]
    longest_first = np.argsort(-lengths.sum(axis=0), axis=1, kind="stable")
    places, lengths = np.take_along_axis(places, longest_first, 1), np.take_along_axis(lengths, longest_first[None], 2)

    sequence_of_row = _cheapest_sequences(lengths, counts, budgets)
    sequences = (sequence_of_row + (bounds[:-1] - bounds[0])[:, None])[is_row]
    sizes = np.bincount(sequences)
    return places[is_row][sequences.argsort(kind="stable")], sizes[sizes > 0]


def _cheapest_sequences(lengths: Ints, counts: Ints, budgets: Ints) -> Ints:
    """Try 1, 2, 3, 4, 6, 9, ... rows a sequence. One sequence for the whole batch always fits the budget."""
    totals, longest = lengths.sum(axis=2), lengths.max(axis=2)
    best, least = np.zeros(lengths.shape[1:], np.int64), _cost(np.ones_like(counts), totals, budgets)
    rows_each = 1
    while rows_each < counts.max():
        sizes = -(-counts // rows_each)
        hopeful = np.flatnonzero(_cost(sizes, np.maximum(longest, -(-totals // sizes)), budgets) < least)
        if len(hopeful):
            sequence_of_row, widths = _share(lengths[:, hopeful], sizes[hopeful])
            costs = _cost(sizes[hopeful], widths, budgets)
            is_better = costs < least[hopeful]
            best[hopeful[is_better]], least[hopeful[is_better]] = sequence_of_row[is_better], costs[is_better]
        rows_each += max(rows_each // 2, 1)
    return best


def _cost(sizes: Ints, widths: Ints, budgets: Ints) -> Ints:
    """In whole numbers, which every machine adds alike. A shape over the budget costs more than any other."""
    areas = sizes * widths
    fits = (areas <= budgets[:, None]).all(axis=0)
    return np.where(fits, (areas * (_QUADRATIC_LENGTH + widths)).sum(axis=0), np.iinfo(np.int64).max)


def _share(lengths: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Give each row in turn to the sequence whose squared tokens grow least. Return its sequence, and the widths."""
    fields, batches, rows = lengths.shape
    tokens, sequence_of_row = np.zeros((fields, batches, sizes.max()), np.int64), np.empty((batches, rows), np.int64)
    unused = np.where(np.arange(sizes.max()) < sizes[:, None], 0, 1 << 62)
    every = np.arange(batches)
    for row in range(rows):
        growth = unused + (tokens * lengths[:, :, row, None]).sum(axis=0)
        sequence_of_row[:, row] = takers = growth.argmin(axis=1)
        tokens[:, every, takers] += lengths[:, :, row]
    _exchange(lengths, sequence_of_row, tokens)
    return sequence_of_row, tokens.max(axis=2)


def _exchange(lengths: Ints, sequence_of_row: Ints, tokens: Ints) -> None:
    """Let each row in turn change places with the one, of a few others, that evens out their sequences most."""
    _, batches, rows = lengths.shape
    stride, every = -(-rows // _PARTNERS), np.arange(batches)
    for row in range(rows):
        partners = np.arange(row % stride, rows, stride)
        own, theirs = sequence_of_row[:, row], sequence_of_row[:, partners]
        moved = lengths[:, :, row, None] - lengths[:, :, partners]
        ahead = tokens[:, every, own, None] - tokens[:, every[:, None], theirs]
        gains = (moved * (ahead - moved)).sum(axis=0)
        gainers = np.flatnonzero(gains.max(axis=1) > 0)
        best = gains[gainers].argmax(axis=1)
        givers, takers, moved = own[gainers], theirs[gainers, best], moved[:, gainers, best]
        tokens[:, gainers, givers] -= moved
        tokens[:, gainers, takers] += moved
        sequence_of_row[gainers, row], sequence_of_row[gainers, partners[best]] = takers, givers
