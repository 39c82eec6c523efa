"""One table over the tables of several cache entries, its units.

The joined entry copies what each row has, and the tokens of small units. The tokens of large units stay where they
are: their files are mapped side by side into one range of addresses, so that a batch is still gathered from one flat
array. A mapping begins at a page, which leaves a gap of zeros after each. It keeps no file open.
"""

import ctypes
import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from lightning_text_buckets.common import locks
from lightning_text_buckets.store.cache import Entry, MissingEntry
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.writer import OWN_FILE_BYTES, Writer

# Linux allows a process 65,530 mappings by default. Units past this share are copied, as all are on Windows.
MOST_MAPPINGS = 0 if sys.platform == "win32" else 40_000
# In tokens. An array of so many has a file of its own, and fills whole pages of any machine.
_ALIGNMENT = OWN_FILE_BYTES
_MAP_FIXED = 0x10
_ROW_NUMBERS = ("ndarray/values/input_rows", "ndarray/values/row_numbers")


@dataclass
class _Layout:
    """Where the tokens of one field go in its flat arrays.

    Attributes:
        size: The places so far, with the gaps.
        units: The place of each unit that is mapped, with its number among those.
        copies: For each run of units that are copied, its place, its start in the joined entry's files, and its length.
    """

    size: int = 0
    units: list[tuple[int, int]] = field(default_factory=list)
    copies: list[list[int]] = field(default_factory=list)

    @property
    def ends_in_copy(self) -> bool:
        return bool(self.copies) and self.copies[-1][0] + self.copies[-1][2] == self.size

    def copy(self, arrays: Mapping[str, Array], writer: Writer) -> int:
        """Append a unit's tokens to the joined entry's own, and return their place."""
        if not self.ends_in_copy:
            self.size += -self.size % _ALIGNMENT
            self.copies.append([self.size, sum(self.copies[-1][1:]) if self.copies else 0, 0])
        for key, array in arrays.items():
            writer.append(key, array)
        self.copies[-1][2] += len(array)
        self.size += len(array)
        return self.size - len(array)

    def refer(self, unit: int, arrays: Mapping[str, Array], writer: Writer) -> int:
        """Keep a place for a unit's tokens, and return it."""
        self.fill_page(arrays, writer)
        self.size += -self.size % _ALIGNMENT
        self.units.append((self.size, unit))
        self.size += len(next(iter(arrays.values())))
        return self.units[-1][0]

    def fill_page(self, like: Mapping[str, Array], writer: Writer) -> None:
        if self.ends_in_copy:
            self.copy({key: np.zeros(-self.size % _ALIGNMENT, each.dtype) for key, each in like.items()}, writer)


def join_tables(units: Iterable[Entry], writer: Writer) -> dict[str, Any]:
    """Write the entry that `JoinedEntry` opens. The units have the same arrays, and in `meta` the `rows` they read."""
    layouts, mapped, rows_read, mappings = defaultdict[str, _Layout](_Layout), list[list[str]](), 0, 0
    for unit in units:
        offsets, by_field = dict.fromkeys(_ROW_NUMBERS, rows_read), _token_arrays(unit.arrays)
        number = len(mapped)
        for name, arrays in by_field.items():
            layout, needed = layouts[name], len(arrays) * (2 + layouts[name].ends_in_copy)  # a gap is a mapping too
            if len(next(iter(arrays.values()))) >= _ALIGNMENT and mappings + needed <= MOST_MAPPINGS:
                place, mappings = layout.refer(number, arrays, writer), mappings + needed
                mapped[number:] = [[unit.path.name, unit.checksum]]
                for key, array in arrays.items():
                    writer.append(key, array[:0])
            else:
                place = layout.copy(arrays, writer)
            offsets[f"TokenColumn/starts/{name}"] = place
        for key, array in unit.arrays.items():
            if not _holds_tokens(key):
                writer.append(key, array + offsets[key] if key in offsets else array)
        rows_read += unit.meta["rows"]
    layouts_with_units = {name: layout for name, layout in layouts.items() if layout.units}
    for name, layout in layouts_with_units.items():
        layout.fill_page(by_field[name], writer)
    return {"units": mapped, "layouts": {name: asdict(layout) for name, layout in layouts_with_units.items()}}


class JoinedEntry(Entry):
    """An entry of `join_tables`, whose `arrays` have the tokens of all its units."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        flat, by_field, wanted = {}, _token_arrays(self.arrays), defaultdict[int, list[tuple[str, int]]](list)
        for name, layout in self.meta["layouts"].items():
            for key, own in by_field[name].items():
                addresses = mmap.mmap(-1, layout["size"] * own.itemsize, mmap.MAP_PRIVATE, mmap.PROT_READ)
                flat[key] = np.frombuffer(addresses, own.dtype)
                for place, start, count in layout["copies"]:
                    _map_over(flat[key][place : place + count], self.files[key], start)
                for place, number in layout["units"]:
                    wanted[number].append((key, place))
        for number, (name, checksum) in enumerate(self.meta["units"]):
            unit = Entry(path.with_name(name))
            if unit.checksum != checksum:  # a tokenizer with dropout gives other tokens when a unit is built again
                raise MissingEntry(f"The cache entry {unit.path} was replaced")
            for key, place in wanted[number]:
                _map_over(flat[key][place : place + len(unit.arrays[key])], unit.files[key], 0)
        self.arrays = MappingProxyType({**self.arrays, **flat})


def _holds_tokens(key: str) -> bool:
    return key.startswith(("TokenColumn/ids/", "TokenColumn/."))


def _token_arrays(arrays: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
    """For each field, the arrays that have a value for each token."""
    by_field = defaultdict[str, dict[str, Array]](dict)
    for key in filter(_holds_tokens, arrays):
        by_field[key.split("/", 2)[2]][key] = arrays[key]
    return by_field


def _map_over(part: Array, path: Path, start: int) -> None:
    """Make a part of an array show the values of a file from `start` on, until the whole array is released."""
    if not len(part):
        return
    with path.open("rb") as file:
        locks.hold(file)
        options = mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), start * part.itemsize
        if _system_mmap()(part.ctypes.data, part.nbytes, *options) != part.ctypes.data:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


@cache
def _system_mmap() -> Any:
    """Python's own `mmap` takes no address."""
    kinds = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *kinds, use_errno=True)(("mmap", ctypes.CDLL(None)))
