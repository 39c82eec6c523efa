"""Encoded rows. They have one type, whether they are mapped from the cache or held in a stream's buffer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.corpus.block import Block, Places, locate_row
from lightning_text_buckets.store.cache import Writer
from lightning_text_buckets.store.columns import Strings, TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.values import Values

_COLUMN_TYPES = {kind.__name__: kind for kind in (Ragged, Strings, Values)}
_BY_REASON = {"untrainable": bool, "dropped": bool, "noted": bool, "counted": np.int32}


@dataclass(frozen=True)
class ExampleTable:
    """Rows of token ids, with whatever else belongs to each row.

    Attributes:
        fields: The token ids of each field. Rows are batched by their lengths.
        targets: For each row, the number of terms that it adds to the loss.
        columns: Other values by name: an array with a number for each row, ``Ragged`` numbers, ``Strings`` or
            ``Values``. One called ``weights`` says how much each of a row's targets weighs. A task that makes
            several rows of one that it read adds ``input_rows``, with the number of that one for each.
            ``target_lengths`` has the tokens that a model would write for a row, where those are not its targets.
        locate: Gives the place that a row was read from, such as ``train.csv, line 17``.
        untrainable, dropped, noted: Masks of rows by their reason, which the log counts: those to leave out of
            training, those to leave out of any split, and those that are used but that the user should hear of.
        counted: By what they count, numbers for the log to add up. Each row has that of its whole input row.
    """

    fields: Mapping[str, TokenColumn]
    targets: Array
    columns: Mapping[str, Any]
    locate: Callable[[int], str]
    _: KW_ONLY
    untrainable: Mapping[str, Array] = field(default_factory=dict)
    dropped: Mapping[str, Array] = field(default_factory=dict)
    noted: Mapping[str, Array] = field(default_factory=dict)
    counted: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], locate: Callable[[int], str]) -> "ExampleTable":
        """The table that `build_table` wrote. Nothing is copied."""
        parts: dict[tuple[str, str], dict[str, Array]] = defaultdict(dict)
        for key, array in arrays.items():
            kind, attribute, name = key.split("/", 2)
            parts[kind, name][attribute] = array
        tokens, columns, masks = dict[str, Any](), dict[str, Any](), {kind: dict[str, Array]() for kind in _BY_REASON}
        for (kind, name), found in parts.items():
            if kind == "TokenColumn":
                values = {key[1:]: found.pop(key) for key in list(found) if key.startswith(".")}
                tokens[name] = TokenColumn(**found, values=values)
            else:
                column: Any = _COLUMN_TYPES[kind](**found) if kind in _COLUMN_TYPES else found["values"]
                masks.get(kind, columns)[name] = column
        if "input_rows" in columns:
            locate = partial(_locate_input_row, locate, columns["input_rows"])
        return cls(tokens, columns.pop("targets"), columns, locate, **masks)

    def __len__(self) -> int:
        return len(self.targets)

    def input_rows(self, rows: Array) -> Array:
        """For some rows, the numbers of those that were read to make them."""
        return self.columns["input_rows"][rows] if "input_rows" in self.columns else rows

    def row_numbers(self, rows: Array) -> Array:
        """For some rows, the numbers in their split of those that were read to make them."""
        return self.columns["row_numbers"][rows] if "row_numbers" in self.columns else rows

    def pieces(self, rows: Array) -> Array:
        """For some rows, how many were made of the same input row before them."""
        made_from = self.columns.get("input_rows")
        return np.zeros_like(rows) if made_from is None else rows - np.searchsorted(made_from, made_from[rows])

    def whole_lengths(self, field: str) -> Array:
        """For each row, the length that a field of its input row had before any cut."""
        return self.columns.get(f"whole {field}", self.fields[field].full_lengths)

    def first_pieces(self, rows: Array) -> Array:
        """Of some rows in order, the first that was made of each input row."""
        return rows[np.diff(self.input_rows(rows), prepend=-1) > 0] if "input_rows" in self.columns else rows

    def count_input_rows(self, mask: Array) -> int:
        """How many input rows the rows of a mask were made of."""
        return len(self.first_pieces(np.flatnonzero(mask)))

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
    """The rows of a table that a loader uses.

    Attributes:
        dropped, truncated, noted: By reason, how many input rows were left out, were cut or split, or are merely odd.
            ``noted`` also has the sums of the table's ``counted``.
        lost: By field, the tokens that were cut off, or dropped with a row over the limit.
    """

    table: ExampleTable
    rows: Array
    dropped: Counter[str] = field(default_factory=Counter)
    truncated: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)

    @property
    def counts(self) -> Counter[str]:
        lost = Counter({f"tokens of the {name} lost": count for name, count in self.lost.items()})
        return self.dropped + self.truncated + lost + self.noted

    @property
    def input_rows(self) -> Array:
        """The first of the rows that were made of each input row."""
        return self.table.first_pieces(self.rows)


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
    tokens_written, rows_read, first_keys = Counter[str](), 0, set[str]()
    for block in blocks:
        table = encode(block)
        tokens = {name: replace(each, starts=each.starts + tokens_written[name]) for name, each in table.fields.items()}
        tokens_written.update({name: len(each.ids) for name, each in tokens.items()})
        origin = {"corpus": np.full(len(table), block.corpus, np.int32), "row_numbers": block.row_numbers}
        if (made_from := table.columns.get("input_rows")) is not None:
            origin["input_rows"] = made_from + rows_read
            origin["row_numbers"] = made_from + rows_read if block.row_numbers is None else block.row_numbers[made_from]
        elif len(table) != len(block):
            raise ValueError(f"encode made {len(table)} rows of {len(block)}, so it must add the column input_rows")
        rows_read += len(block)
        arrays = dict(_arrays_of(replace(table, fields=tokens, columns={**table.columns, **origin})))
        refuse_other_arrays(first_keys := first_keys or set(arrays), arrays, partial(block.locate, 0))
        for key, array in arrays.items():
            writer.append(key, array)


def refuse_other_arrays(earlier: set[str], keys: Iterable[str], place: Callable[[], str]) -> None:
    """Raise unless the rows from some place on have the same arrays as the earlier ones."""
    if names := sorted({key.split("/", 2)[2] for key in earlier.symmetric_difference(keys)}):
        raise CorpusError(f"{place()}: the rows from here on and those before do not both have {names}")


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


def _arrays_of(table: ExampleTable) -> Iterator[tuple[str, Array]]:
    """Each flat array of a table, under the key that `ExampleTable.from_arrays` reads."""
    columns: list[tuple[str, Any]] = [*table.fields.items(), ("targets", table.targets), *table.columns.items()]
    for name, column in columns:
        if isinstance(column, np.ndarray):
            yield f"ndarray/values/{name}", _one_each(column, len(table), name, "row")
        elif column is not None:
            arrays = {each.name: getattr(column, each.name) for each in fields(column)}
            if isinstance(column, TokenColumn):
                values = arrays.pop("values").items()
                arrays |= {f".{key}": _one_each(each, len(column.ids), key, "token") for key, each in values}
            yield from ((f"{type(column).__name__}/{key}/{name}", array) for key, array in arrays.items())
    for kind, dtype in _BY_REASON.items():
        for reason, mask in getattr(table, kind).items():
            yield f"{kind}/values/{reason}", _one_each(mask, len(table), reason, "row").astype(dtype)


def _one_each(values: Array, count: int, name: str, unit: str) -> Array:
    if len(values) != count:
        raise ValueError(f"encode must give {name!r} one value for each {unit}, and gave {len(values)} for {count}")
    return values
