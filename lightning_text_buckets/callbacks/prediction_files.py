"""Writes predictions in the format that a file's extension names."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# JSON lets these stand in a string, and some readers end a line at them.
_ESCAPED_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_FORMULA = re.compile(r"\s*[=+@-].")  # a sign alone, as the name of a class, computes nothing
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def write_predictions(path: Path, predictions: Iterable[Any]) -> None:
    """One line for each prediction: JSON for ``.jsonl``, a table's row for ``.csv`` and ``.tsv``, or else plain."""
    suffix = path.suffix.lower()
    with path.open("w", encoding="utf-8", newline="\n") as file:
        if suffix in _DELIMITERS:
            _write_table(file, predictions, _DELIMITERS[suffix])
        elif suffix == ".jsonl":
            file.writelines(_json_line(row, value) + "\n" for row, value in enumerate(predictions))
        else:
            file.writelines(_plain_line(value) + "\n" for value in predictions)


def _write_table(file: TextIO, predictions: Iterable[Any], delimiter: str) -> None:
    usual = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    quoted = csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for value in predictions:
        items = value if isinstance(value, list) else [value]
        if items and all(isinstance(item, int | float) for item in items):
            usual.writerow(items)
            continue
        text = _plain_line(value)
        if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            text = f"'{text}"  # a spreadsheet runs a formula even in double quotes
        # A spreadsheet may split at any of these, whatever the extension, and a formula may follow.
        (quoted if re.search("[,;\t]", text) else usual).writerow([text])


def _json_line(row: int, value: Any) -> str:
    return json.dumps({"index": row, "prediction": value}, ensure_ascii=False).translate(_ESCAPED_BREAKS)


def _plain_line(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_plain_line, value))
    text = json.dumps(value) if isinstance(value, dict) else "" if value is None else str(value)
    return " ".join(text.splitlines())
