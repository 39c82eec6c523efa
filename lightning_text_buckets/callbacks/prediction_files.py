"""Writes predictions in the format that a file's extension names."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.common.spreadsheets import write_rows

TABLE_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
_UNWRITTEN_SUFFIXES = (".json", ".xlsx", ".xls", ".arrow", ".feather", ".gz", ".bz2", ".xz", ".zst", ".zip")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# JSON lets these stand in a string, and some readers end a line at them.
_ESCAPED_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

Columns = Mapping[Any, Sequence[Any]]


def check_suffix(path: Path, *, scores: bool) -> None:
    """Refuse a name that promises another format than the file would have."""
    suffix, tables = path.suffix.lower(), ", ".join(TABLE_SUFFIXES)
    if scores and suffix not in TABLE_SUFFIXES:
        raise ValueError(f"Scores are written to a file that ends in {tables}, got {path}")
    if suffix in _UNWRITTEN_SUFFIXES:
        raise ValueError(f"Predictions are not written as {suffix}. End {path} in {tables} or, for plain lines, .txt")


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    _write_lines(path, (json.dumps(record, ensure_ascii=False).translate(_ESCAPED_BREAKS) for record in records))


def write_predictions(
    path: Path, predictions: Sequence[Any], extras: Columns, scores: Columns, separator: str = ","
) -> None:
    """One line or row for each prediction. ``separator`` joins the items of a list where that is written as text."""
    suffix, columns = path.suffix.lower(), _named_columns(predictions, extras, scores)
    if suffix == ".parquet":
        with atomic_write(path) as new:
            pq.write_table(pa.table({name: _arrow(values) for name, values in columns.items()}), new)
    elif suffix in _DELIMITERS and (extras or scores):
        columns["prediction"] = [_text(value, separator) for value in predictions]
        write_rows(path, [list(columns), *zip(*columns.values(), strict=True)], _DELIMITERS[suffix])
    elif suffix in _DELIMITERS:
        write_rows(path, (_cells(value, separator) for value in predictions), _DELIMITERS[suffix])
    elif suffix == ".jsonl":
        write_json_lines(path, (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)))
    else:
        _write_lines(path, (" ".join(_text(value, separator).splitlines()) for value in predictions))


def _named_columns(predictions: Sequence[Any], extras: Columns, scores: Columns) -> dict[str, Sequence[Any]]:
    """Extras and scores have their own names or, if one of those is taken, all of their kind get a prefix."""
    columns: dict[str, Sequence[Any]] = {"index": range(len(predictions)), "prediction": predictions}
    for kind, added in ("extra", extras), ("score", scores):
        prefix = ""
        while any(f"{prefix}{name}" in columns for name in added):
            prefix += f"{kind}_"
        columns |= {f"{prefix}{name}": values for name, values in added.items()}
    return columns


def _arrow(values: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # a JSON file may mix types in a column, and Parquet may not
        return pa.array(value if isinstance(value, str | None) else json.dumps(value) for value in values)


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


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_write(path) as new, new.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
