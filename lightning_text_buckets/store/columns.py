"""The columns of token ids and of text. Each is a few flat arrays, so that it can be mapped from disk."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from lightning_text_buckets.store.ragged import Array, Ragged, row_lengths, utf8_of


@dataclass(frozen=True)
class TokenColumn:
    """One field of some rows.

    Attributes:
        ids: The ids of all rows. A block's lie end to end, but a cached split may have gaps, so go by ``starts``.
        starts, lengths: Where each row begins in ``ids``, and how many it has.
        full_lengths: What each length would be without truncation.
        empty: Whether a row has special tokens only.
        values: By name, any further arrays with a value for each id, such as its label.
    """

    ids: Array
    starts: Array
    lengths: Array
    full_lengths: Array
    empty: Array
    values: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def uncut(cls, ids: Ragged) -> "TokenColumn":
        """Rows that have lost no token. Only one with no id at all is empty."""
        return cls(ids.values, ids.starts, ids.lengths, ids.lengths, ids.lengths == 0)

    @property
    def truncated(self) -> Array:
        return self.full_lengths > self.lengths

    def with_values(self, **values: Array) -> "TokenColumn":
        """A copy that has these values for each id too."""
        return replace(self, values={**self.values, **values})

    def has_nonzero(self, name: str) -> bool:
        if name not in self._nonzero:
            self._nonzero[name] = bool(self.values[name].any())
        return self._nonzero[name]

    @cached_property
    def _nonzero(self) -> dict[str, bool]:
        return {}


@dataclass(frozen=True)
class Strings:
    """A list of strings for each row.

    Attributes:
        utf8: All the strings, end to end.
        sizes: The number of bytes in each string.
        counts: The number of strings in each row.
    """

    utf8: Array
    sizes: Array
    counts: Array

    @classmethod
    def from_arrow(cls, lists: pa.Array) -> "Strings":
        utf8, bounds = utf8_of(lists.flatten())
        return cls(utf8, np.diff(bounds).astype(np.int32), row_lengths(lists).astype(np.int32))

    @classmethod
    def from_lists(cls, rows: Iterable[list[str]]) -> "Strings":
        return cls.from_arrow(pa.array(rows, pa.list_(pa.large_string())))

    @cached_property
    def lists(self) -> pa.Array:
        """The rows as Arrow lists, which share the bytes."""
        bounds, firsts = (np.append(0, each.cumsum(dtype=np.int64)) for each in (self.sizes, self.counts))
        strings = pa.LargeStringArray.from_buffers(len(self.sizes), pa.py_buffer(bounds), pa.py_buffer(self.utf8))
        return pa.LargeListArray.from_arrays(firsts, strings)

    def take(self, rows: Array) -> list[list[str]]:
        return self.lists.take(rows).to_pylist()
