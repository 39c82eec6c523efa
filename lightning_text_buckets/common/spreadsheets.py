"""Writes tables in which a spreadsheet takes no text for a formula."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning_text_buckets.common.atomic import atomic_write

_FORMULA = re.compile(r"\s*[=+@-].", re.DOTALL)  # a sign alone, as the name of a class, computes nothing
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def write_rows(path: Path, rows: Iterable[Iterable[Any]], delimiter: str = ",") -> None:
    with atomic_write(path) as new:
        new.write_bytes(format_rows(rows, delimiter).encode())


def format_rows(rows: Iterable[Iterable[Any]], delimiter: str = ",") -> str:
    text = io.StringIO(newline="\n")
    usual = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    quoted = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = list(map(_cell, row))
        # A spreadsheet may split at any of these, whatever the extension, and a formula may follow.
        splits = any(isinstance(cell, str) and re.search("[,;\t\r\n]", cell) for cell in cells)
        (quoted if splits else usual).writerow(cells)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value  # a spreadsheet runs a formula even in double quotes
