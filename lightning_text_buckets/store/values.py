"""A column that holds any one value for each row, and gives it back as its file had it."""

import json
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.store.ragged import Array, utf8_of


class ValueType(IntEnum):
    TEXT = 0
    NULL = 1
    BOOL = 2
    INT = 3
    FLOAT = 4
    INT_LIST = 5
    FLOAT_LIST = 6
    OTHER = 7


_NUMBER = r"(-?(\d[\d.eE+-]*|Infinity)|NaN)"
_PATTERNS = {
    ValueType.TEXT: r'^"',
    ValueType.NULL: r"^null$",
    ValueType.BOOL: r"^(true|false)$",
    ValueType.INT: r"^-?\d+$",
    ValueType.FLOAT: rf"^{_NUMBER}$",
    ValueType.INT_LIST: r"^\[-?\d{1,18}(, -?\d{1,18})*\]$",
    ValueType.FLOAT_LIST: rf"^\[{_NUMBER}(, {_NUMBER})*\]$",
}


@dataclass(frozen=True)
class Values:
    """Each row's text as it is, or any other value as JSON.

    Attributes:
        utf8: All rows, end to end.
        sizes: The number of bytes in each row.
        types: The `ValueType` of each row.
    """

    utf8: Array
    sizes: Array
    types: Array

    @classmethod
    def of(cls, cells: pa.Array, types: Array | ValueType) -> "Values":
        utf8, bounds = utf8_of(cells)
        return cls(utf8, np.diff(bounds).astype(np.int32), np.full(len(cells), types, np.uint8))

    @classmethod
    def from_block(cls, column: pa.Array) -> "Values":
        """From a block's column of text, or of JSON in bytes."""
        if pa.types.is_string(column.type):
            return cls.of(column, ValueType.TEXT)
        cells = column.cast(pa.string())
        matches = [np.asarray(pc.match_substring_regex(cells, pattern)) for pattern in _PATTERNS.values()]
        types = np.select(matches, list(_PATTERNS), ValueType.OTHER)
        if (is_text := types == ValueType.TEXT).any():
            texts = pa.array(map(json.loads, cells.filter(is_text).to_pylist()), pa.string())
            cells = pc.replace_with_mask(cells, pa.array(is_text), texts)
        return cls.of(cells, types)

    @cached_property
    def cells(self) -> pa.Array:
        bounds = np.append(0, self.sizes.cumsum(dtype=np.int64))
        return pa.LargeStringArray.from_buffers(len(self.sizes), pa.py_buffer(bounds), pa.py_buffer(self.utf8))

    def take(self, rows: Array) -> list[Any]:
        """The values of some rows, exactly."""
        pairs = zip(self.cells.take(rows).to_pylist(), self.types[rows].tolist(), strict=True)
        return [cell if kind == ValueType.TEXT else json.loads(cell) for cell, kind in pairs]

    def take_numbers(self, rows: Array) -> Array | None:
        """The values of some rows as an array, with NaN for a null; None unless all hold numbers of one shape."""
        if self._numbers is not None:
            return self._numbers[rows]
        return None if self._list_type is None else np.array(self.take(rows), self._list_type)

    @cached_property
    def _found(self) -> set[int]:
        return set(np.flatnonzero(np.bincount(self.types)).tolist())

    @cached_property
    def _numbers(self) -> Array | None:
        if self._found == {ValueType.BOOL}:
            return np.asarray(pc.equal(self.cells, "true"))
        if self._found == {ValueType.INT}:
            try:
                return self.cells.cast(pa.int64()).to_numpy()
            except pa.ArrowInvalid:  # ids past 64 bits, which a float would round
                return None
        if self._found - {ValueType.NULL} and self._found <= {ValueType.INT, ValueType.FLOAT, ValueType.NULL}:
            return pc.replace_substring(self.cells, "null", "NaN").cast(pa.float32()).to_numpy()
        return None

    @cached_property
    def _list_type(self) -> type | None:
        if self._found - {ValueType.INT_LIST, ValueType.FLOAT_LIST}:
            return None
        if len(pc.unique(pc.count_substring(self.cells, ","))) > 1:
            return None
        return np.float32 if ValueType.FLOAT_LIST in self._found else np.int64
