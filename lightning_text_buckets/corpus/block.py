"""The unit in which every reader hands over its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

BLOCK_BYTES = 1 << 20

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Places:
    """Where some rows came from: lines count from 1, as in an editor, and rows from 0, as in Python.

    Attributes:
        offset: Gives what to add to the numbers. For a span of a large text it reads all before, so it is for errors.
    """

    name: str
    unit: str
    numbers: Sequence[int] | Indices
    offset: Callable[[], int] = int

    def __call__(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row] + self.offset()}"

    def __getitem__(self, rows: slice | Indices) -> "Places":
        return replace(self, numbers=np.asarray(self.numbers)[rows])


def locate_row(blocks: Iterable[Places], row: int) -> str:
    """The place of a row that is numbered across the places of several blocks."""
    for places in blocks:
        if row < len(places.numbers):
            return places(row)
        row -= len(places.numbers)
    raise IndexError("there is no such row")


@dataclass(frozen=True)
class Block:
    """Some rows of one file, as they are written there.

    Attributes:
        fields: For each field, one array per column, without nulls.
        locate: Called with the number of a row in this block, gives words such as `train.csv, line 17`.
        corpus: The position of its corpus in a `Mix`.
        row_numbers: Each row's number in its split. Only a stream, which reorders rows, sets them.
        class_names: What the labels 0, 1, ... stand for, where the corpus says so.
        possible_header_line: The line of the file's first row, if its columns are read by position and nobody has
            said whether it has a header.
        has_schema: Whether the rows come from a typed table, which gives each object the keys of all, as nulls.
    """

    fields: dict[str, list[pa.Array]]
    locate: Places
    corpus: int = 0
    row_numbers: Indices | None = None
    class_names: tuple[str, ...] | None = None
    possible_header_line: int | None = None
    has_schema: bool = False

    def __len__(self) -> int:
        return len(self.locate.numbers)

    def __getitem__(self, rows: slice | Indices) -> "Block":
        """Some of the rows. A slice shares the text with this block; row numbers copy it."""
        fields = {
            name: [array[rows] if isinstance(rows, slice) else array.take(rows) for array in arrays]
            for name, arrays in self.fields.items()
        }
        numbers = None if self.row_numbers is None else self.row_numbers[rows]
        return replace(self, fields=fields, locate=self.locate[rows], row_numbers=numbers)


@dataclass(frozen=True)
class _PlacesInFiles(Places):
    """The numbers count through the rows of several `parts`."""

    parts: Sequence[Places] = ()

    def __call__(self, row: int) -> str:
        return locate_row(self.parts, int(self.numbers[row]))


def merge_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join neighbours of one kind, since a block costs a task nearly as much with few rows as with many."""

    def kind(block: Block) -> object:
        types = {name: [array.type for array in arrays] for name, arrays in block.fields.items()}
        is_alone = block.possible_header_line is not None  # which stands for a line of one file
        return object() if is_alone else (types, block.class_names, block.has_schema)

    for _, alike in groupby(blocks, kind):
        first, *others = run = list(alike)
        if not others:
            yield first
            continue
        fields = {
            name: [pa.concat_arrays(column) for column in zip(*(block.fields[name] for block in run), strict=True)]
            for name in first.fields
        }
        places = [block.locate for block in run]
        locate = _PlacesInFiles(first.locate.name, "row", range(sum(map(len, run))), parts=places)
        yield replace(first, fields=fields, locate=locate)
