"""The reference models' attention within packed rows. Under a mask, a CPU scores every pair of places in a sequence.

So rows of like size are gathered into a few padded groups, for attention alone. All other layers stay packed.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_text_buckets.loading.host import on_host
from lightning_text_buckets.models.attention import same_row
from lightning_text_buckets.store.ragged import Array

_GROUPS_PER_DOUBLING = 2  # of the pairs of places in a row
# What it takes to gather a token and to call a kernel, in the pairs that could be scored meanwhile.
_TOKEN_COST, _KERNEL_COST = 16, 4000
_LEAST_PAIRS = 150_000  # a smaller mask takes a few milliseconds, of which finding the groups would take too many


class _Rows(NamedTuple):
    """Where rows lie in sequences that are laid end to end."""

    starts: Array
    lengths: Array

    def padded(self, rows: Array) -> Array:
        """The places of some rows, as ``[rows, longest]``. A shorter row repeats its last."""
        lengths = self.lengths[rows, None]
        return self.starts[rows, None] + np.minimum(np.arange(lengths.max()), lengths - 1)


class RowGroups:
    """Attends group by group. A row of one key, as each token of padding is, needs no group: that value is its result.

    Args:
        queries, keys: Those of the same rows.
        groups: The numbers of each group's rows.
    """

    def __init__(self, queries: _Rows, keys: _Rows, groups: list[Array], causal: bool) -> None:
        query_places, key_places = ([side.padded(rows) for rows in groups] for side in (queries, keys))
        lone_rows = np.flatnonzero(keys.lengths == 1)
        self._queries, self._keys = _Gather(query_places), _Gather([*key_places, keys.starts[lone_rows]])
        self._masks = [  # a causal query never reaches the padding
            None if causal else torch.from_numpy(np.arange(places.shape[1]) < keys.lengths[rows, None])
            for rows, places in zip(groups, key_places, strict=True)
        ]

        # The results lie row by row: a group's width of them for each of its rows, and then one for each lone row.
        rows = np.concatenate([*groups, lone_rows])
        widths = np.repeat([*(places.shape[1] for places in query_places), 1], [*map(len, groups), len(lone_rows)])
        result_starts = (widths.cumsum() - widths)[rows.argsort()]
        row_of_query = np.arange(len(rows)).repeat(queries.lengths)
        offsets = (np.arange(len(row_of_query)) - queries.starts[row_of_query]) * (keys.lengths[row_of_query] > 1)
        self._result_of_query = torch.from_numpy(result_starts[row_of_query] + offsets)

    def attend(self, queries: Tensor, memory: Tensor, attend_padded: Callable[..., Tensor]) -> Tensor:
        """``attend_padded`` is ``layers.attend`` with its heads, and is called for each group."""
        *memories, lone_memory = self._keys(memory)
        results = [
            attend_padded(group_queries, group_memory, mask, causal=mask is None).flatten(0, 1)
            for group_queries, group_memory, mask in zip(self._queries(queries), memories, self._masks, strict=True)
        ]
        _, lone_values = lone_memory.chunk(2, -1)
        return torch.cat([*results, lone_values]).index_select(0, self._result_of_query).view_as(queries)


class _Gather:
    """Takes several arrays of places from ``[sequences, width, ...]`` at once, for the sake of one gradient."""

    def __init__(self, places: list[Array]) -> None:
        self._index = torch.from_numpy(np.concatenate([each.ravel() for each in places]))
        self._shapes, self._sizes = [each.shape for each in places], [each.size for each in places]

    def __call__(self, states: Tensor) -> list[Tensor]:
        parts = states.flatten(0, 1).index_select(0, self._index).split(self._sizes)
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]


class WithinRows:
    """Keeps each query to the keys of its own row, in the form that suits the layer that asks."""

    def __init__(self, query_positions: Tensor, key_positions: Tensor, *, causal: bool = False) -> None:
        self._query_positions, self._key_positions, self._causal = query_positions, key_positions, causal

    def form(self) -> Tensor | RowGroups:
        """A compiled layer gets a mask, since the groups of every batch have other shapes."""
        return self._mask() if torch.compiler.is_compiling() else self._cheapest_form

    def _mask(self) -> Tensor:
        mask = same_row(self._query_positions, self._key_positions)
        return mask.tril() if self._causal else mask

    @cached_property
    def _cheapest_form(self) -> Tensor | RowGroups:
        pairs = self._query_positions.numel() * self._key_positions.shape[1]
        if pairs < _LEAST_PAIRS or not self._query_positions.is_cpu:  # a GPU pays for each kernel that it starts
            return self._mask()
        queries, keys = _paired_rows(on_host(self._query_positions), on_host(self._key_positions))
        sizes = (np.log2(queries.lengths * keys.lengths) * _GROUPS_PER_DOUBLING).astype(int)
        groups = [np.flatnonzero((sizes == size) & (keys.lengths > 1)) for size in np.unique(sizes[keys.lengths > 1])]
        cost = sum(_cost(len(rows), queries.lengths[rows].max(), keys.lengths[rows].max()) for rows in groups)
        return RowGroups(queries, keys, groups, self._causal) if 0 < cost < pairs else self._mask()


def _cost(rows: int, queries: int, keys: int) -> int:
    return rows * (queries * keys + _TOKEN_COST * (queries + keys)) + _KERNEL_COST


def _paired_rows(query_positions: Array, key_positions: Array) -> tuple[_Rows, _Rows]:
    """The n-th row of a sequence's queries has the n-th of its keys. Padding beyond those gets the last key."""
    (queries, numbers), (keys, key_numbers) = _rows(query_positions), _rows(key_positions)
    partners = np.searchsorted(key_numbers, numbers, "right") - 1
    starts, lengths = keys.starts[partners], keys.lengths[partners]
    is_paired = key_numbers[partners] == numbers
    return queries, _Rows(np.where(is_paired, starts, starts + lengths - 1), np.where(is_paired, lengths, 1))


def _rows(positions: Array) -> tuple[_Rows, Array]:
    """Each position 0 begins a row, whose number has its sequence in the high bits and its turn in the low ones."""
    numbers = (np.arange(len(positions))[:, None] << 32) + (positions == 0).cumsum(1)
    numbers, starts, lengths = np.unique(numbers, return_index=True, return_counts=True)
    return _Rows(starts, lengths), numbers
