"""What a policy may know of each row of a table beside its lengths, such as how it begins."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.batching.policy import RowKeys
from lightning_text_buckets.batching.prefixes import PREFIXES, Prefixes
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.inputs import Inputs, PerToken
from lightning_text_buckets.loading.token_inputs import slices
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable

_TOKENS_AT_ONCE = 1 << 20
_FIRST_STRIDE, _LONGEST_STRIDE = 16, 1024


def table_keys(table: ExampleTable, inputs: Inputs, name: str) -> RowKeys:
    """The keys of all rows: their prefixes, or else a column that the task has made."""
    if name == PREFIXES:
        return find_prefixes(table, inputs, np.arange(len(table)))
    if name not in table.columns:
        raise ValueError(f"This batching policy needs the column {name!r}, which the task does not make")
    return table.columns[name]


def causal_labels(inputs: Inputs) -> list[str]:
    """The names of the values that end a row's stem."""
    return [each.name for each in inputs.values() if isinstance(each, PerToken) and each.causal]


def find_prefixes(table: ExampleTable, inputs: Inputs, rows: Array) -> Prefixes:
    """Sort the stems of some rows, and compare neighbours. Only a decoder's rows have stems."""
    labels, (column, *others) = causal_labels(inputs), table.fields.values()
    if others or not labels or not len(rows):
        return Prefixes(np.arange(len(rows)), *np.zeros((2, len(rows)), np.int32))
    starts, stems = column.starts[rows].astype(np.int64), np.maximum(column.lengths[rows].astype(np.int64) - 1, 0)
    for values in (column.values[name] for name in labels if name in column.values):
        stems = _unlabelled(values, starts + 1, stems)

    # What all rows share is often most of a row, and is compared once here, not at each step of the sort.
    compared = [column.ids, *(values for name, values in column.values.items() if name not in labels)]
    root = int(_common(compared, starts, np.full_like(starts, starts[0]), np.full_like(stems, stems.min())).min())
    order = _sorted(column.ids, starts + root, stems - root)
    starts, stems = starts[order] + root, stems[order]
    common = root + _common(compared, starts[:-1], starts[1:], np.minimum(stems[:-1], stems[1:]) - root)
    ranks: Array = np.empty(len(rows), np.int32 if len(rows) < 2**31 else np.int64)
    ranks[order] = np.arange(len(rows))
    dtype = np.int16 if stems.max() < 2**15 else np.int32
    return Prefixes(ranks, stems.astype(dtype), np.append(0, common).astype(dtype))


def _sorted(ids: Array, starts: Array, lengths: Array) -> Array:
    """Arrow sorts the ranges as strings of bytes, where they lie. What is between two of them is a null."""
    offsets = np.append(np.column_stack([starts, starts + lengths]), len(ids)) * ids.itemsize
    is_valid = np.full(len(starts) // 4 + 1, 0b01010101, np.uint8)
    buffers = [pa.py_buffer(np.ascontiguousarray(each)) for each in (is_valid, np.minimum(offsets, ids.nbytes), ids)]
    strings = pa.Array.from_buffers(pa.large_binary(), 2 * len(starts), buffers)
    return pc.sort_indices(strings).to_numpy()[: len(starts)].astype(np.int64) // 2


def _unlabelled(labels: Array, starts: Array, limits: Array) -> Array:
    return _run_lengths(limits, lambda at, skip, count: slices(labels, starts[at] + skip, count) == IGNORED_LABEL)


def _common(arrays: Sequence[Array], first: Array, second: Array, limits: Array) -> Array:
    """For pairs of places, for how many tokens all the arrays are equal from there on."""

    def are_equal(at: Array, skip: int, count: int) -> Array:
        pairs = ((slices(each, first[at] + skip, count), slices(each, second[at] + skip, count)) for each in arrays)
        return np.logical_and.reduce([one == other for one, other in pairs])

    return _run_lengths(limits, are_equal)


def _run_lengths(limits: Array, test: Callable[[Array, int, int], Array]) -> Array:
    """How many tokens of each row pass a test before the first fails, up to a limit. Little more than that is read.

    ``test(rows, skip, count)`` answers for ``count`` tokens of each of ``rows``, after the first ``skip``.
    """
    runs, going = np.zeros_like(limits), np.flatnonzero(limits)
    skip, count = 0, _FIRST_STRIDE
    while len(going):
        for rows in np.array_split(going, len(going) * count // _TOKENS_AT_ONCE + 1):
            passed = test(rows, skip, count)
            runs[rows] += np.where(passed.all(axis=1), count, passed.argmin(axis=1))
        skip, count = skip + count, min(2 * count, _LONGEST_STRIDE)
        going = going[(runs[going] == skip) & (limits[going] > skip)]
    return np.minimum(runs, limits)
