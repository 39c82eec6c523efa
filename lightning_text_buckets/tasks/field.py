"""A field is one token sequence of each example, such as its source or its target."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.arguments import Default
from lightning_text_buckets.corpus import Column

T = TypeVar("T")


class _DefaultFalse(Default, int):
    def __repr__(self) -> str:
        return "False"


_NOT_REVERSED: Any = _DefaultFalse()


@dataclass(frozen=True)
class Field:
    """A column of a seq2seq corpus, with options on how it is tokenized.

    Args:
        column: Its name or position. Without one, the field's own name.
        target: For a further field, whether it is an output. Those are not read for prediction.
        start, end: The tokens or ids before and after the text, in place of the tokenizer's; ``[]`` for none.
        reverse: Whether its tokens run from right to left.
        join: Whether a list in the column is one text, to be joined by spaces, or several alternatives, of
            which the first is tokenized. By default, sources are joined and targets are not.
    """

    column: Column | None = None
    _: KW_ONLY
    target: bool = False
    start: str | int | Sequence[str | int] | None = None
    end: str | int | Sequence[str | int] | None = None
    reverse: bool = _NOT_REVERSED
    join: bool | None = None

    @property
    def joins(self) -> bool:
        return not self.target if self.join is None else self.join

    def texts(self, column: pa.Array) -> pa.Array:
        """One text, or one list of token ids, for each row."""
        if not holds_text_lists(column):
            return column
        return pc.binary_join(column if self.joins else pc.list_slice(column, 0, 1), " ")


def has_default_options(field: Field) -> bool:
    return field == Field(field.column, target=field.target) and isinstance(field.reverse, Default)


def describe_field(field: Field) -> dict[str, Any]:
    """A field as checkpoints hold it. Resuming compares these, so a new option may appear only where it is set."""
    options = {name: getattr(field, name) for name in ("target", "start", "end", "join")}
    return {"column": None, "reverse": bool(field.reverse), **options}


def holds_text_lists(column: pa.Array) -> bool:
    return pa.types.is_list(column.type) and pa.types.is_string(column.type.value_type)


def as_columns(argument: str, columns: Column | Sequence[Column]) -> tuple[Column, ...]:
    """One column or several, checked."""
    many = tuple(columns) if isinstance(columns, Sequence) and not isinstance(columns, str) else (columns,)
    if not all(isinstance(column, str) or (type(column) is int and column >= 0) for column in many):
        raise ValueError(f"{argument} takes column names, or positions from 0, got {columns!r}")
    return many


def per_field(argument: str, value: T | Mapping[str, T], fields: Collection[str], default: T) -> dict[str, T]:
    """Spread an argument that is either one value for all fields, or a mapping for some."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(fields, value)
    if unknown := [name for name in value if name not in fields]:
        raise ValueError(f"{argument} names {unknown}, but the fields are {list(fields)}")
    return {name: value.get(name, default) for name in fields}
