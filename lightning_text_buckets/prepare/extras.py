"""The columns that any task's rows may carry along: a weight, and extras such as ids and features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.core.field import as_columns
from lightning_text_buckets.core.labels.classes import NUMBER
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.store.values import Values, ValueType

ExtraColumns = Column | Sequence[Column] | Mapping[Column, Any] | None

_TYPES: dict[Any, str | None] = {None: None, "text": "str"} | {
    key: kind.__name__ for kind in (float, int, str) for key in (kind, kind.__name__)
}
_MISSING = r"(?i)^(|null|nan|n/?a|none)$"
_INTEGER = r"^[+-]?\d{1,19}(\.0*)?$"


class Extras:
    """Reads those columns beside a task's own, and adds them to its table."""

    def __init__(self, extras: ExtraColumns = None, weight: Column | None = None) -> None:
        names = () if extras is None else as_columns("extras", list(extras) if isinstance(extras, Mapping) else extras)
        declared = extras if isinstance(extras, Mapping) else dict.fromkeys(names)
        for name, kind in declared.items():
            if kind not in list(_TYPES):
                raise ValueError(f"extras maps a column to 'float', 'int', 'str' or None, got {kind!r} for {name!r}")
        self._types = {name: _TYPES[kind] for name, kind in declared.items()}
        self._weight = () if weight is None else as_columns("weight", weight)
        if len(self._weight) > 1:
            raise ValueError(f"weight takes one column, got {weight!r}")

    @property
    def columns(self) -> dict[Column, str]:
        """The name in the table of each extra."""
        return {name: f"extra {number}" for number, name in enumerate(self._types)}

    @property
    def key(self) -> list[str | None]:
        """What, with the corpus and `wanted`, decides the result of `add_to`."""
        return list(self._types.values())

    def wanted(self, split_name: SplitName) -> WantedColumns:
        wanted = {"extras": Wanted(tuple(self._types), "value")} if self._types else {}
        if self._weight and split_name != "predict":
            wanted["weight"] = Wanted(self._weight, "value", required=split_name == "train")
        return wanted

    def add_to(self, table: ExampleTable, block: Block) -> ExampleTable:
        """The extras stay one for each input row, however many rows the task has made of it."""
        columns, arrays = dict(table.columns), block.fields["extras"] if self._types else []
        if len(arrays) != len(self._types):
            raise CorpusError(f"{block.locate(0)}: extras takes one file for each of its columns, got {len(arrays)}")
        for (name, key), array in zip(self.columns.items(), arrays, strict=True):
            columns[key] = _declared(Values.from_block(array), self._types[name], f"the extra {name!r}", block)
        if self._weight and "weight" in block.fields:
            weights = _weights(block)[table.input_rows(np.arange(len(table)))]
            columns["weights"] = weights * columns["weights"] if "weights" in columns else weights
        return replace(table, columns=columns)

    def without_idle_weights(self, table: ExampleTable) -> ExampleTable:
        """Windows share a row's weight. Where no row was split, a loss that knows no weights is right too."""
        if self._weight or "weights" not in table.columns or (table.columns["weights"] != 1).any():
            return table
        return replace(table, columns={name: each for name, each in table.columns.items() if name != "weights"})


def _weights(block: Block) -> Array:
    cells = pc.utf8_trim_whitespace(Values.from_block(block.fields["weight"][0]).cells)
    numbers = pc.if_else(pc.match_substring_regex(cells, NUMBER), cells, "nan").cast(pa.float32()).to_numpy()
    _require(
        np.isfinite(numbers) & (numbers >= 0), cells, "the weight must be a number of at least 0, as in 2.5", block
    )
    return numbers


def _declared(values: Values, kind: str | None, what: str, block: Block) -> Values:
    if kind is None:
        return values
    if kind == "str":
        return Values.of(pc.if_else(values.types == ValueType.NULL, "", values.cells), ValueType.TEXT)
    cells = pc.utf8_trim_whitespace(values.cells)
    if kind == "int":
        rule = f"{what} must be a whole number; 'float' allows fractions and missing values, and 'str' anything"
        _require(np.asarray(pc.match_substring_regex(cells, _INTEGER)), cells, rule, block)
        return Values.of(pc.replace_substring_regex(cells, r"^\+?(-?)0*(\d+).*$", r"\1\2"), ValueType.INT)
    missing = np.asarray(pc.match_substring_regex(cells, _MISSING))
    rule = f"{what} must be a number such as 2.5, or be empty"
    _require(missing | np.asarray(pc.match_substring_regex(cells, NUMBER)), cells, rule, block)
    numbers = pc.if_else(missing, "nan", cells).cast(pa.float64()).cast(pa.string())
    as_json = pc.replace_substring(pc.replace_substring(numbers, "nan", "NaN"), "inf", "Infinity")
    return Values.of(pc.replace_substring_regex(as_json, r"^(-?\d+)$", r"\1.0"), ValueType.FLOAT)


def _require(holds: Array, cells: pa.Array, rule: str, block: Block) -> None:
    if not holds.all():
        row = int(holds.argmin())
        raise CorpusError(f"{block.locate(row)}: {rule}, but is {cells[row].as_py()!r:.80}")
