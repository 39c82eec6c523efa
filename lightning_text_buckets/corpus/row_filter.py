"""Keeping the rows of a file by the values in its columns, as `CorpusFile(where=)` asks."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.corpus.block import Block
from lightning_text_buckets.corpus.columns import listing
from lightning_text_buckets.corpus.spec import Column, Request, Wanted, WantedColumns, allowed_values
from lightning_text_buckets.corpus.values import as_text, value_of

_FIELD = "where"
_TRUTH_VALUES = ("true", "false")


@dataclass(frozen=True)
class RowFilter:
    """For each column, the values that keep a row. They are compared as text, so `1` finds `1`, `"1"` and `1.0`."""

    values: Mapping[Column, frozenset[str]]
    left_out: Mapping[Column, frozenset[str]]

    @classmethod
    def of(cls, where: Mapping[Column, Any]) -> "RowFilter":
        values = {column: frozenset(map(_spelling, allowed_values(given))) for column, given in where.items()}
        listed = {column: given for column, given in where.items() if isinstance(given, Mapping)}
        return cls(
            values, {column: frozenset(map(_spelling, each)) - values[column] for column, each in listed.items()}
        )

    def identity(self) -> object:
        return sorted(
            (repr(column), sorted(values), *sorted(self.left_out.get(column, ())))
            for column, values in self.values.items()
        )

    def wanted(self, others: WantedColumns) -> WantedColumns:
        return {**others, _FIELD: Wanted(tuple(self.values), kind="value")}

    def apply(self, blocks: Iterable[Block], request: Request) -> Iterator[Block]:
        """The rows that match, without the columns that were read for the filter."""
        for block in blocks:
            fields, kept = dict(block.fields), np.ones(len(block), dtype=bool)
            for (name, allowed), column in zip(self.values.items(), fields.pop(_FIELD), strict=True):
                found, codes = _distinct(column)
                kept &= np.array([value in allowed for value in found])[codes]
                by_loose_spelling = {_loose(value): value for value in sorted(allowed)}
                for code, value in enumerate(found):
                    like = by_loose_spelling.get(_loose(value))
                    if like and value not in allowed and value not in self.left_out.get(name, ()):
                        request.doubt(
                            f"{block.locate(int(np.argmax(codes == code)))}: where= leaves out the rows with "
                            f"{value!r}, which is not {like!r}. To keep them, pass where={ {name: [like, value]} }, "
                            f"and to leave them out, where={ {name: {like: True, value: False}} }."
                        )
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


def _loose(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().rstrip(".")
