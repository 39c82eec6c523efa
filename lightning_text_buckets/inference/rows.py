"""Turns the rows that a user gives ``Predictor`` into records with the columns that the model was trained on."""

import os
import reprlib
from collections.abc import Mapping
from typing import Any

from lightning_text_buckets.core.task import SplitName, Task
from lightning_text_buckets.corpus import Column, WantedColumns

_SPLITS: tuple[SplitName, ...] = ("predict", "train")


def as_records(rows: Any, task: Task) -> Any:
    """A list of records, or a table as it is. A DataModule would take a list of strings for the names of files."""
    if isinstance(rows, str | bytes | os.PathLike | Mapping | set):
        raise TypeError(f"predict takes a list of rows, as in predict([row]), got {reprlib.repr(rows)}")
    if hasattr(rows, "columns") or hasattr(rows, "column_names"):
        return rows
    needed, trained = (
        {field: want for field, want in task.columns(split).items() if want.required} for split in _SPLITS
    )
    needed = needed or dict([next(iter(task.columns("predict").items()))])  # a bare text is the first that is read
    sparse = [column for want in task.columns("predict").values() if want.sparse for column in want.columns]
    columns = list(dict.fromkeys(column for want in needed.values() for column in want.columns))
    labels = {column for want in trained.values() for column in want.columns}.difference(columns, sparse)
    records = []
    for number, row in enumerate(rows):
        if (record := _record(row, columns, needed)) is None:
            raise ValueError(
                f"Row {number} is {reprlib.repr(row)}, but the model reads the columns {columns}. Give a dict with "
                "those keys, or a tuple with a value for each."
            )
        records.append({key: value for key, value in record.items() if key not in labels})  # some rows may lack them
    return records


def _record(row: Any, columns: list[Column], needed: WantedColumns) -> Mapping[Any, Any] | None:
    positions = [column for column in columns if isinstance(column, int)]
    if isinstance(row, Mapping) and not positions:
        return row
    if isinstance(row, Mapping):  # the order of its keys is no position, so a field's own name stands in
        values = {want.columns[0]: row[field] for field, want in needed.items() if field in row} | dict(row)
    else:
        cells = _cells(row, needed)
        values = dict(zip(columns, cells, strict=True)) if len(cells) == len(columns) else {}
    if any(column not in values for column in columns):
        return None
    by_position = {str(position): values.get(position, "") for position in range(max(positions, default=-1) + 1)}
    return by_position | {column: values[column] for column in columns if isinstance(column, str)}


def _cells(row: Any, needed: WantedColumns) -> tuple[Any, ...]:
    """A list is one cell if it holds words, messages or ids. A list of texts has a cell for each, as a pair does."""
    if not isinstance(row, tuple | list):
        return (row,)
    is_words = [want.kind for want in needed.values()] == ["words"]
    is_one_cell = is_words or (isinstance(row, list) and not any(isinstance(item, str) for item in row))
    return (list(row),) if is_one_cell else tuple(row)
