"""The unit in which every reader hands over its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

BLOCK_BYTES = 1 << 20

Positions = NDArray[np.intp]


@dataclass(frozen=True)
class Places:
    """Where some rows came from: lines count from 1, as in an editor, and rows from 0, as in Python."""

    name: str
    unit: str
    numbers: Sequence[int] | Positions

    def __call__(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def __getitem__(self, rows: slice) -> "Places":
        return Places(self.name, self.unit, self.numbers[rows])


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a corpus.

    Attributes:
        fields: For each field, one array per column, without nulls.
        locate: Called with the number of a row in this block, gives words such as `train.csv, line 17`.
    """

    fields: dict[str, list[pa.Array]]
    locate: Places

    def __len__(self) -> int:
        return len(self.locate.numbers)


class Part(Protocol):
    """One file, one set of aligned files, or rows in memory."""

    @property
    def name(self) -> str:
        """What to call the part in a message."""

    def blocks(self) -> Iterator[Block]:
        """Read the part from its start."""

    def identity(self) -> object:
        """Plain data that changes whenever the blocks would, and does not depend on where the part is."""
