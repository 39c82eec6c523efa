"""Keeping the rows of a file by the values in its columns, as `CorpusFile(where=)` asks."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from .block import Block
from .columns import listing
from .spec import Column, Wanted, WantedColumns, allowed_values, warn
from .values import as_text, value_of

_FIELD = "where"
_TRUTH_VALUES = ("true", "false")


@dataclass(frozen=True)
class RowFilter:
    """For each column, the values that keep a row. They are compared as text, so `1` finds `1`, `"1"` and `1.0`."""

    values: Mapping[Column, frozenset[str]]

    @classmethod
    def of(cls, where: Mapping[Column, Any]) -> "RowFilter":
        return cls({column: frozenset(map(_spelling, allowed_values(given))) for column, given in where.items()})

    def identity(self) -> object:
        return sorted((repr(column), sorted(values)) for column, values in self.values.items())

    def wanted(self, others: WantedColumns) -> WantedColumns:
        return {**others, _FIELD: Wanted(tuple(self.values), kind="value")}

    def apply(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """The rows that match, without the columns that were read for the filter."""
        for block in blocks:
            fields, kept = dict(block.fields), np.ones(len(block), dtype=bool)
            for allowed, column in zip(self.values.values(), fields.pop(_FIELD), strict=True):
                found, codes = _distinct(column)
                kept &= np.array([value in allowed for value in found])[codes]
                _warn_of_near_misses(found, allowed, block.locate.name)
            if kept.any():
                yield replace(block, fields=fields)[np.flatnonzero(kept)]

    def describe_miss(self, block: Block) -> str:
        """What the first rows have, for the error that no row matches."""
        seen = (
            f"{column!r} to be {listing(sorted(allowed))}, and its first rows have {listing(_distinct(array)[0])}"
            for (column, allowed), array in zip(self.values.items(), block.fields[_FIELD], strict=True)
        )
        return f" where= asks for the column {'; and for the column '.join(seen)}."


def _distinct(column: pa.Array) -> tuple[list[str], Any]:
    encoded = column.dictionary_encode()
    return [_spelling(value_of(cell)) for cell in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def _spelling(value: Any) -> str:
    text = unicodedata.normalize("NFC", repr(value) if isinstance(value, list | dict) else as_text(value)).strip()
    if text.lower() in _TRUTH_VALUES:
        return text.lower()
    whole, _, decimals = text.partition(".")
    return whole if whole.lstrip("-").isdigit() and not decimals.strip("0") else text


def _warn_of_near_misses(found: list[str], allowed: frozenset[str], name: str) -> None:
    by_loose_spelling = {_loose(value): value for value in sorted(allowed)}
    for value in found:
        if value not in allowed and (like := by_loose_spelling.get(_loose(value))):
            warn(f"{name}: where= leaves out the rows with {value!r}, which is not {like!r}. To keep them, list both.")


def _loose(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().rstrip(".")
