"""Writes predictions in the format that a file's extension names."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_text_buckets.callbacks.partial_output import PartialOutput
from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.common.spreadsheets import format_rows

TABLE_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
_UNWRITTEN_SUFFIXES = (".json", ".xlsx", ".xls", ".arrow", ".feather", ".gz", ".bz2", ".xz", ".zst", ".zip")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# JSON lets these stand in a string, and some readers end a line at them.
_ESCAPED_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_ROW_GROUP_BYTES = 16 << 20

Columns = Mapping[Any, Sequence[Any]]


def check_suffix(path: Path, *, scores: bool) -> None:
    """Refuse a name that promises another format than the file would have."""
    suffix, tables = path.suffix.lower(), ", ".join(TABLE_SUFFIXES)
    if scores and suffix not in TABLE_SUFFIXES:
        raise ValueError(f"Scores are written to a file that ends in {tables}, got {path}")
    if suffix in _UNWRITTEN_SUFFIXES:
        raise ValueError(f"Predictions are not written as {suffix}. End {path} in {tables} or, for plain lines, .txt")


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic_write(path) as new, new.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(map(_json_line, records))


class PredictionFile:
    """Takes the predictions in order, and has the name ``path`` only once it is whole.

    Args:
        separator: Joins the items of a list where that is written as text.
        job: With the same digest of a job, an interrupted file is taken up.

    Attributes:
        rows: How many rows it has.
    """

    def __init__(self, path: Path, separator: str = ",", job: str | None = None) -> None:
        self._path, self._suffix, self._separator = path, path.suffix.lower(), separator
        self._partial = PartialOutput(path, job)
        self.rows = self._partial.rows

    def append(self, predictions: Sequence[Any], extras: Columns, scores: Columns) -> None:
        columns = _named_columns(range(self.rows, self.rows + len(predictions)), predictions, extras, scores)
        self._partial.append(_arrow_stream(columns) if self._suffix == ".parquet" else self._lines(columns).encode())
        self.rows += len(predictions)

    def commit(self) -> None:
        """Make the rows so far last through an interruption."""
        self._partial.commit(self.rows)

    def finish(self) -> None:
        with atomic_write(self._path) as new:
            if self._suffix == ".parquet":
                _write_parquet(self._partial, new)
            else:
                self._partial.move_to(new)
        self._partial.close(finished=True)

    def abandon(self) -> None:
        self._partial.close(finished=False)

    def _lines(self, columns: dict[str, Sequence[Any]]) -> str:
        predictions, separator = columns["prediction"], self._separator
        if self._suffix == ".jsonl":
            return "".join(_json_line(dict(zip(columns, row, strict=True))) for row in _rows(columns))
        if self._suffix not in _DELIMITERS:
            return "".join(" ".join(_text(value, separator).splitlines()) + "\n" for value in predictions)
        rows: list[Any]
        if len(columns) > 2:
            texts = [_text(value, separator) for value in predictions]
            rows = [*([] if self.rows else [list(columns)]), *_rows(columns | {"prediction": texts})]
        else:
            rows = [_cells(value, separator) for value in predictions]
        return format_rows(rows, _DELIMITERS[self._suffix])


def _named_columns(
    index: range, predictions: Sequence[Any], extras: Columns, scores: Columns
) -> dict[str, Sequence[Any]]:
    """Extras and scores have their own names or, if one of those is taken, all of their kind get a prefix."""
    columns: dict[str, Sequence[Any]] = {"index": index, "prediction": predictions}
    for kind, added in ("extra", extras), ("score", scores):
        prefix = ""
        while any(f"{prefix}{name}" in columns for name in added):
            prefix += f"{kind}_"
        columns |= {f"{prefix}{name}": values for name, values in added.items()}
    return columns


def _rows(columns: Columns) -> Iterable[tuple[Any, ...]]:
    return zip(*columns.values(), strict=True)


def _json_line(record: Mapping[str, Any]) -> str:
    line = json.dumps(record, ensure_ascii=False)
    return f"{line if line.isascii() else line.translate(_ESCAPED_BREAKS)}\n"


def _arrow_stream(columns: Columns) -> bytes:
    """A Parquet file cannot be appended to, and its types are known only at the end. So it waits as Arrow streams."""
    table, sink = pa.table({name: _arrow(values) for name, values in columns.items()}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def _tables(partial: PartialOutput) -> Iterator[pa.Table]:
    file = partial.rewound()
    while file.tell() < os.fstat(file.fileno()).st_size:
        yield pa.ipc.open_stream(file).read_all()


def _write_parquet(partial: PartialOutput, path: Path) -> None:
    schemas = list(dict.fromkeys(table.schema for table in _tables(partial)))
    schema = pa.schema(_common_field([each.field(name) for each in schemas]) for name in schemas[0].names)
    with pq.ParquetWriter(path, schema) as writer:
        group, size = [], 0
        for table in _tables(partial):
            group.append(pa.table([_as_type(table[field.name], field.type) for field in schema], schema))
            if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _common_field(fields: Sequence[pa.Field]) -> pa.Field:
    try:
        return pa.unify_schemas([pa.schema([each]) for each in fields], promote_options="permissive").field(0)
    except pa.ArrowException:
        return fields[0].with_type(pa.string())


def _as_type(column: pa.ChunkedArray, wanted: pa.DataType) -> Any:
    if column.type == wanted:
        return column
    return _as_json(column.to_pylist()) if wanted == pa.string() else pa.array(column.to_pylist(), wanted)


def _arrow(values: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # a JSON file may mix types in a column, and Parquet may not
        return _as_json(values)


def _as_json(values: Sequence[Any]) -> pa.Array:
    return pa.array((value if isinstance(value, str | None) else json.dumps(value) for value in values), pa.string())


def _cells(value: Any, separator: str) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return items if items and all(isinstance(item, int | float) for item in items) else [_text(value, separator)]


def _text(value: Any, separator: str) -> str:
    if isinstance(value, list):
        items = [_text(item, separator) for item in value]
        is_ambiguous = any(isinstance(item, dict) or (isinstance(item, str) and separator in item) for item in value)
        return json.dumps(value, ensure_ascii=False) if is_ambiguous else separator.join(items)
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)
