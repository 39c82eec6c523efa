"""The token sequences that make up an example."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus import Column, CorpusError
from lightning_text_buckets.datamodules.source import Rows

T = TypeVar("T")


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
    reverse: bool = False
    join: bool | None = None

    @property
    def joins(self) -> bool:
        return not self.target if self.join is None else self.join

    def texts(self, column: pa.Array) -> pa.Array:
        """One text, or one list of token ids, for each row."""
        if not holds_text_lists(column):
            return column
        return pc.binary_join(column if self.joins else pc.list_slice(column, 0, 1), " ")


def read_field(rows: Rows, name: str, field: Field) -> list[pa.Array]:
    """The text of one field: a column, or two for a pair. The first reference stands in for a missing target."""
    columns = rows.fields.get(name) or rows.fields.get("references", [])[:1]
    if not columns:
        raise CorpusError(
            f"{rows.locate(0)}: found neither a target nor references. Name their columns with target= or "
            "references=; rows with only a source belong in predict"
        )
    if len(columns) > (most := 2 if name == "text" else 1):
        raise CorpusError(f"{rows.locate(0)}: {name} is given {len(columns)} files, and takes at most {most}")
    return [field.texts(column) for column in columns]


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
