"""A field is one token sequence of each example, such as its source or its target."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.core.template import Template
from lightning_text_buckets.corpus import Column, CorpusError
from lightning_text_buckets.tokens import Joined, Text
from lightning_text_buckets.tokens.base import holds_ids

T = TypeVar("T")
TextColumn = Column | Template


@dataclass(frozen=True)
class Field:
    """A column that is tokenized, with options on how it is tokenized.

    Args:
        column: Its name, its position or a ``Template``. Without one, the field's own name.
        target: For a further field, whether it is an output. Those are not read for prediction.
        start, end: The tokens or ids before and after the text, in place of the tokenizer's; ``[]`` for none.
        reverse: Whether its tokens run from right to left. By default not, unless they did for a restored checkpoint.
        join: Whether a list in the column is one text, to be joined by spaces, or several alternatives, of
            which the first is tokenized. By default, sources are joined and targets are not.
    """

    column: TextColumn | None = None
    _: KW_ONLY
    target: bool = False
    start: str | int | Sequence[str | int] | None = None
    end: str | int | Sequence[str | int] | None = None
    reverse: bool | None = None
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
    return field == Field(field.column, target=field.target)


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


def as_text_columns(argument: str, given: Any) -> tuple[TextColumn, ...]:
    """Checked columns, or templates: a ``Template`` or, as a config has it, ``{"template": ...}``."""

    def checked(column: Any) -> TextColumn:
        if isinstance(column, Mapping) and list(column) == ["template"]:
            return Template(column["template"])
        if isinstance(column, Template | str) or (type(column) is int and column >= 0):
            return column
        raise ValueError(f"{argument} takes column names, positions from 0 or a Template, got {given!r}")

    return tuple(map(checked, given if isinstance(given, Sequence) and not isinstance(given, str) else [given]))


def as_field(argument: str, given: Any) -> Field:
    """A field from a column, a ``Field`` or, as a config has it, a mapping of a ``Field``'s arguments."""
    if isinstance(given, Mapping) and "template" not in given:
        if unknown := given.keys() - Field.__dataclass_fields__.keys():
            raise ValueError(f"{argument} takes template, or the arguments of Field, got {sorted(map(str, unknown))}")
        given = Field(**given)
    field = given if isinstance(given, Field) else Field(given)
    if field.column is None:
        return field
    if isinstance(field.column, Sequence) and not isinstance(field.column, str):
        raise ValueError(f"{argument} takes one column, got {field.column!r}; a Template joins several")
    return replace(field, column=as_text_columns(argument, field.column)[0])


def columns_in(texts: Sequence[TextColumn]) -> tuple[Column, ...]:
    """The columns to read for some texts."""
    return tuple(column for text in texts for column in (text.columns if isinstance(text, Template) else [text]))


def assemble(texts: Sequence[TextColumn], arrays: Sequence[pa.Array], where: str) -> list[Text]:
    """From the arrays of `columns_in` back to one text for each of ``texts``."""
    if not any(isinstance(text, Template) for text in texts):
        return list(arrays)
    if len(arrays) != len(columns_in(texts)):
        raise CorpusError(f"{where}: the template needs a file for each of its columns, and is given {len(arrays)}")
    if any(map(holds_ids, arrays)):
        raise CorpusError(f"{where}: a Template joins texts, but a column holds token ids")
    left = iter(arrays)
    return [
        Joined(text.fixed_texts, [next(left) for _ in text.columns]) if isinstance(text, Template) else next(left)
        for text in texts
    ]


def fixed_texts(texts: Sequence[TextColumn]) -> list[Sequence[str] | None] | None:
    """What templates add to their columns, or None without any."""
    found = [text.fixed_texts if isinstance(text, Template) else None for text in texts]
    return found if any(found) else None


def per_field(argument: str, value: T | Mapping[str, T], fields: Collection[str], default: T) -> dict[str, T]:
    """Spread an argument that is either one value for all fields, or a mapping for some."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(fields, value)
    if unknown := [name for name in value if name not in fields]:
        raise ValueError(f"{argument} names {unknown}, but the fields are {list(fields)}")
    return {name: value.get(name, default) for name in fields}
