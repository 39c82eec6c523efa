"""The lengths that the planner is given, and how options and errors name their fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Ints

FieldKey: TypeAlias = str | int

MAX_LENGTH = 2**31 - 1


class RowTooLong(ValueError):
    """A row exceeds the budget even in a batch of its own.

    `row` is its number, `field` the name of the field at fault (its position, if fields have no names), and
    `length` its length in that field.
    """

    def __init__(self, message: str, row: int, field: FieldKey, length: int) -> None:
        super().__init__(message, row, field, length)  # all in `args`, so that it crosses processes
        self.row, self.field, self.length = row, field, length

    def __str__(self) -> str:
        return self.args[0]

    def at(self, place: str) -> ValueError:
        """This error, reworded for a caller that knows where the row came from."""
        return ValueError(f"{place}: the row{str(self).removeprefix(f'Row {self.row}')}")


@dataclass(frozen=True)
class FieldNames:
    """The fields of a corpus, which an option picks by name or by position."""

    labels: tuple[FieldKey, ...]

    @classmethod
    def named(cls, names: Sequence[str] | None, count: int) -> "FieldNames":
        if names is None:
            return cls(tuple(range(count)))
        if isinstance(names, str) or not len(names) == len(set(names)) == count:
            raise ValueError(f"fields must name each of the {count} columns of lengths once, got {names!r}")
        return cls(tuple(names))

    def __len__(self) -> int:
        return len(self.labels)

    def position(self, option: str, field: FieldKey) -> int:
        if field in self.labels:
            return self.labels.index(field)
        if isinstance(field, int) and field < len(self):
            return field
        raise ValueError(f"{option} must be one of the fields {list(self.labels)}, got {field!r}")

    def columns_of(self, option: str, field: FieldKey | None) -> slice:
        """The columns of one field, or of all where none is chosen."""
        if field is None:
            return slice(None)
        position = self.position(option, field)
        return slice(position, position + 1)


def field_choice(name: str, value: object) -> FieldKey:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name} must be a field's name or its position from 0, got {value!r}")
    return int(value)


def length_columns(lengths: ArrayLike) -> Ints:
    """Copy `[rows]` or `[rows, fields]` lengths into read-only columns."""
    array = np.asarray(lengths)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(f"lengths must have shape [rows] or [rows, fields], got {list(array.shape)}")
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"lengths must be integers, got {array.dtype}")
    by_row = array[:, None] if array.ndim == 1 else array
    longest = int(by_row.max(initial=0))
    if by_row.min(initial=0) < 0 or longest > MAX_LENGTH:
        row = np.argwhere((by_row < 0) | (by_row > MAX_LENGTH))[0, 0]
        raise ValueError(f"lengths must be from 0 to {MAX_LENGTH}, got {array[row]} in row {row}")
    columns: Ints = np.array(by_row.T, dtype=np.int16 if longest < 2**15 else np.int32, order="C")
    columns.flags.writeable = False
    return columns
