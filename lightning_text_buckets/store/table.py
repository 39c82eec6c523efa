"""Encoded rows. They have one type, whether they are mapped from the cache or held in a stream's buffer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from lightning_text_buckets.corpus.block import Block, Places, locate_row
from lightning_text_buckets.store.cache import Writer
from lightning_text_buckets.store.columns import Strings, TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.values import Values

_COLUMN_TYPES = {kind.__name__: kind for kind in (TokenColumn, Ragged, Strings, Values)}


@dataclass(frozen=True)
class ExampleTable:
    """Rows of token ids, with whatever else belongs to each row.

    Attributes:
        fields: The token ids of each field. Rows are batched by their lengths.
        targets: For each row, the number of terms that it adds to the loss.
        columns: Other values by name: an array with a number for each row, ``Ragged`` numbers, ``Strings`` or
            ``Values``. One called ``weights`` says how much each of a row's targets weighs. A task that makes
            several rows of one that it read adds ``input_rows``, with the number of that one for each.
        locate: Gives the place that a row was read from, such as ``train.csv, line 17``.
    """

    fields: Mapping[str, TokenColumn]
    targets: Array
    columns: Mapping[str, Any]
    locate: Callable[[int], str]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], locate: Callable[[int], str]) -> "ExampleTable":
        """The table that `build_table` wrote. Nothing is copied."""
        parts: dict[tuple[str, str], dict[str, Array]] = defaultdict(dict)
        for key, array in arrays.items():
            kind, attribute, name = key.split("/", 2)
            parts[kind, name][attribute] = array
        tokens: dict[str, Any] = {}
        columns: dict[str, Any] = {}
        for (kind, name), found in parts.items():
            column = _COLUMN_TYPES[kind](**found) if kind in _COLUMN_TYPES else found["values"]
            (tokens if isinstance(column, TokenColumn) else columns)[name] = column
        if "input_rows" in columns:
            locate = partial(_locate_input_row, locate, columns["input_rows"])
        return cls(tokens, columns.pop("targets"), columns, locate)

    def __len__(self) -> int:
        return len(self.targets)

    def input_rows(self, rows: Array) -> Array:
        """For some rows, the numbers of those that were read to make them."""
        return self.columns["input_rows"][rows] if "input_rows" in self.columns else rows

    def lengths(self, rows: Array) -> Array:
        """The lengths of some rows, as ``[rows, fields]``."""
        return np.stack([column.lengths[rows] for column in self.fields.values()], axis=1)

    def count_targets(self, rows: Array) -> int:
        return int(self.targets.take(rows).sum())

    def total_weight(self, rows: Array) -> float:
        """The weights of all the targets of some rows, added up."""
        if "weights" not in self.columns:
            return self.count_targets(rows)
        return float(np.multiply(self.targets.take(rows), self.columns["weights"].take(rows), dtype=np.float64).sum())

    @cached_property
    def shortest_row(self) -> int:
        """The row with fewest tokens, of those that have some in every field."""
        return int(np.argmin(sum(np.where(each.lengths > 0, each.lengths, np.inf) for each in self.fields.values())))


@dataclass(frozen=True)
class Selection:
    """The rows of a table that a loader uses, and how many were dropped, truncated or merely odd, by reason."""

    table: ExampleTable
    rows: Array
    dropped: Counter[str] = field(default_factory=Counter)
    truncated: Counter[str] = field(default_factory=Counter)
    odd: Counter[str] = field(default_factory=Counter)

    @property
    def counts(self) -> Counter[str]:
        return self.dropped + self.truncated + self.odd


def describe_counts(counts: Mapping[str, int]) -> str:
    """Words such as ``3 dropped for an empty source``."""
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


class _MemoryWriter:
    def __init__(self) -> None:
        self._pieces: dict[str, list[Array]] = defaultdict(list)

    def append(self, name: str, values: Array) -> None:
        self._pieces[name].append(values)

    def arrays(self) -> dict[str, Array]:
        return {name: np.concatenate(pieces) for name, pieces in self._pieces.items()}


def build_table(
    blocks: Iterable[Block], encode: Callable[[Block], ExampleTable], writer: Writer | _MemoryWriter
) -> None:
    """Encode each block, and write all of them as one table.

    The table gains the column ``corpus`` and, where the blocks have them, ``row_numbers``.
    """
    tokens_written, rows_read = Counter[str](), 0
    for block in blocks:
        table = encode(block)
        for name, column in table.fields.items():
            _write(name, replace(column, starts=column.starts + tokens_written[name]), writer)
            tokens_written[name] += len(column.ids)
        origin = {"corpus": np.full(len(table), block.corpus, np.int32), "row_numbers": block.row_numbers}
        if (made_from := table.columns.get("input_rows")) is not None:
            origin["input_rows"] = made_from + rows_read
            origin["row_numbers"] = made_from + rows_read if block.row_numbers is None else block.row_numbers[made_from]
        rows_read += len(block)
        for name, values in {"targets": table.targets, **table.columns, **origin}.items():
            if values is not None:
                _write(name, values, writer)


def build_in_memory(blocks: Iterable[Block], encode: Callable[[Block], ExampleTable]) -> ExampleTable:
    """`build_table`, for rows that are not to be kept on disk."""
    writer, places = _MemoryWriter(), list[Places]()

    def encode_and_note(block: Block) -> ExampleTable:
        places.append(block.locate)
        return encode(block)

    build_table(blocks, encode_and_note, writer)
    return ExampleTable.from_arrays(writer.arrays(), partial(locate_row, places))


def _locate_input_row(locate: Callable[[int], str], input_rows: Array, row: int) -> str:
    return locate(int(input_rows[row]))


def _write(name: str, column: Any, writer: Writer | _MemoryWriter) -> None:
    is_array = isinstance(column, np.ndarray)
    arrays = {"values": column} if is_array else {each.name: getattr(column, each.name) for each in fields(column)}
    for attribute, array in arrays.items():
        if array is not None:
            writer.append(f"{type(column).__name__}/{attribute}/{name}", array)
