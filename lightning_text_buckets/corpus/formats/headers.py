"""Telling a header from data by its shape and by the names of the columns, in any language."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus.block import Places
from lightning_text_buckets.corpus.columns import ColumnPositions, fold, listing, named_columns
from lightning_text_buckets.corpus.formats.text import matches
from lightning_text_buckets.corpus.spec import Request, WantedColumns

SAMPLE_ROWS = 50

_FEW = 1 / 8
_WORD = r"[(\[]?[^\W\d]([\w./-]{0,30}\w)?[)\]]?"
_MISSING = ("na", "n/a", "nan", "null", "none")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")


def is_numbered(row: list[str]) -> bool:
    """Whether these are names that a program made up, such as pandas' `0,1` or R's `V1,V2`."""
    names = list(map(fold, row))
    stem = names[0].rstrip("01")
    counts = [[f"{stem}{start + index}" for index in range(len(names))] for start in (0, 1)]
    return names == ["0"] or (len(names) > 1 and names in counts)


def may_be_header(
    rows: list[list[str]],
    positions: ColumnPositions,
    wanted: WantedColumns,
    *,
    by_default: bool = False,
    takes_long_names: bool = False,
) -> bool:
    """Whether the first of a table's top rows is shaped like a header. docs/formats.md lists the rules.

    It takes weaker signs where the columns are read `by_default` than where the user gave their positions.
    A name has two words at most, or four with `takes_long_names`.
    """
    first, *below = (row for row in rows if len(row) == len(rows[0]))
    used = [at for group in positions.values() for at in group if at < len(first)]
    labels = [at for field, group in positions.items() if wanted[field].kind == "label" for at in group if at in used]

    def is_alone(at: int) -> bool:
        return all(fold(row[at]) != fold(first[at]) for row in below)

    def heads_numbers(at: int) -> bool:
        return len(below) > 1 and fold(first[at]) not in _MISSING and all(_NUMBER.fullmatch(row[at]) for row in below)

    def has_names(row: list[str], words: int) -> bool:
        return all(_is_name(row[at], words) for at in used)

    if is_numbered(first):
        return any(_without_digits(row) != _without_digits(first) for row in below)
    is_one_name = len(filled := [cell for cell in first if cell.strip()]) == 1 and _is_name(filled[0], 4)
    if is_one_name and len(below) > 1 and any(not first[at].strip() and is_alone(at) for at in used):
        return True  # a title, or the upper row of a header
    names = named_columns(wanted) | set(map(fold, wanted))
    if any(fold(first[at]).rstrip("s0123456789") in names or fold(first[at]) in names for at in used if is_alone(at)):
        return True
    if len(used) > 1 and all(names.intersection(fold(first[at]).split("_")) and is_alone(at) for at in used):
        return has_names(first, 4)  # as in "Source text (English)"
    if not all(is_alone(at) and fold(first[at]) not in _MISSING for at in labels):
        return False
    if heads_numbers(0) and fold(first[0]) in ("", "unnamed:_0"):  # what pandas and R write above row numbers
        return all(cell.strip() for cell in first[1:])
    if all(_is_name(cell, 4) for cell in filled) and any(
        heads_numbers(at) and first[at].strip() for at in range(len(first))
    ):
        return True
    words = max((len(first[at].split()) for at in used), default=1)
    if words > (4 if takes_long_names else 2) or not has_names(first, max(words, 1)):
        return False
    stands_out = 2 * sum(has_names(row, words) for row in below) < len(below)
    return (stands_out or words == 1) if by_default else (stands_out and len(below) > 1)


def repeated_headers(
    cells_of: Callable[[int], list[str]],
    columns: Mapping[int, pa.Array],
    places: Places,
    header: list[str] | None,
    positions: ColumnPositions,
    request: Request,
) -> list[int]:
    """Which rows repeat the header, as in files that were joined with `cat`. Another header among them is an error.

    `columns` holds the cells that are read. In a table without a header, the fields' own names stand for one.
    """
    if request.header is False or (len(header or positions) < 2 and (request.header or not header)):
        return []
    known = [fold(name) for name in header or positions]
    names = set(known) - {""}
    spellings = "|".join(
        r"[\s_]+".join(map(re.escape, re.split(r"[\s_]+", name.strip())))
        for name in header or positions
        if name.strip()
    )
    suspects = np.zeros(len(places.numbers), bool)
    for column in columns.values():
        suspects |= matches(column, rf'(?i)^[\s"\x{{feff}}]*({spellings})[\s"]*$')

    labels = [at for field, group in positions.items() if request.wanted[field].kind == "label" for at in group]
    odd = _odd_row(columns, labels) if request.header is None else None
    suspects[[] if odd is None else odd] = True
    repeats = []
    for row in np.flatnonzero(suspects).tolist():
        written = cells_of(row)
        cells = list(map(_fold, written))
        if len(known) > 1 and header and cells == known:
            repeats.append(row)
            continue
        is_header = len(names.intersection(cells)) > 1 or row == odd
        if header and not is_header and all(_is_name(cell, 4) for cell in written if cell.strip()):
            # A header has no label of the rows around it.
            is_header = any(cells[at] == known[at] for at in labels) or not (
                (request.header and named_columns(request.wanted, required_only=True))
                or any(pc.sum(pc.equal(columns[at], written[at])).as_py() > 1 for at in labels)
            )
        if is_header:
            above = f"the header is {listing(header)}" if header else "the rows above it have none"
            request.doubt(
                f"{places(row)}: this looks like a header, with the columns {listing(written)}, but {above}. If "
                "files were joined, pass them as a list instead. If it is data, name the columns with header=True "
                "or, if that is refused too, give positions with header=False."
            )
    return repeats


def _odd_row(columns: Mapping[int, pa.Array], labels: list[int]) -> int | None:
    """The only row whose label is in no other, if its cells are single words and those of few other rows are."""
    if len(labels) != 1 or len(columns) < 2:
        return None
    codes = columns[labels[0]].dictionary_encode().indices.to_numpy()
    lone = np.flatnonzero(np.bincount(codes)[codes] == 1)
    if len(lone) != 1 or not 0 < lone[0] < len(codes) - 1:
        return None
    words = np.logical_and.reduce([matches(column, r"^\pL[\pL\pN_]{0,30}$") for column in columns.values()])
    is_odd = words[lone[0]] and words.sum() <= _FEW * matches(columns[labels[0]], r"\S").sum()
    return int(lone[0]) if is_odd else None


def _fold(cell: str) -> str:
    return fold(cell.removeprefix("\ufeff"))


def _is_name(cell: str, words: int) -> bool:
    """Whether a cell is so many words at most, with no punctuation of a sentence."""
    return re.fullmatch(rf"{_WORD}( {_WORD}){{0,{words - 1}}}", cell.removeprefix("\ufeff").strip()) is not None


def _without_digits(row: list[str]) -> list[str]:
    return [re.sub(r"[-+\d.,\s]", "", cell) for cell in row]
