"""Which rows of an encoded table a loader uses, and what the log says of the others."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lightning_text_buckets.core.context import SplitName
from lightning_text_buckets.core.limits import Limits
from lightning_text_buckets.prepare.overlong import is_overlong, lost_tokens, whole_tokens
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable, Selection


def select(table: ExampleTable, split: SplitName, kept: Array, limits: Limits) -> Selection:
    """Choose among the rows of the mask ``kept``. A row that is dropped counts once, under its first reason."""
    dropped, truncated, lost = Counter[str](), Counter[str](), Counter[str]()
    is_cut = np.any([column.truncated for column in table.fields.values()], axis=0)
    for reason, unfit in _reasons_to_drop(table, split, limits):
        dropped[f"dropped for {reason}"] = table.count_input_rows(kept & unfit)
        if reason in table.dropped:  # where a cut has left nothing to learn, it has cost the whole row
            lost.update({each: whole_tokens(table, each, kept & unfit & is_cut) for each in table.fields})
        kept = kept & ~unfit
    if split == "train" and limits.overlong == "drop":
        for name in table.fields:
            unfit = kept & is_overlong(table, name)
            dropped[f"dropped for a {name} over max_length={limits.max_length[name]}"] = table.count_input_rows(unfit)
            lost.update({each: whole_tokens(table, each, unfit) for each in table.fields})
            kept = kept & ~unfit
    for name, column in table.fields.items():
        limit = limits.max_length[name]
        fate = f"truncated to {limit} tokens" if limits.may_cut(name) else f"over max_length={limit}, which is an error"
        truncated[f"with the {name} {fate}"] = table.count_input_rows(kept & column.truncated)
        if f"whole {name}" in table.columns and limits.splits:
            is_split = kept & is_overlong(table, name)
            truncated[f"with the {name} split into windows of {limit} tokens"] = table.count_input_rows(is_split)
        lost[name] += lost_tokens(table, name, kept) * limits.may_cut(name)
    notes = {f"an empty {name}": column.empty for name, column in table.fields.items()} | dict(table.noted)
    noted = Counter({f"with {what}": table.count_input_rows(kept & rows) for what, rows in notes.items()})
    rows = np.flatnonzero(kept)
    noted.update({what: int(numbers[table.first_pieces(rows)].sum()) for what, numbers in table.counted.items()})
    return Selection(table, rows, +dropped, +truncated, +noted, +lost)


def merge_equal_inputs(table: ExampleTable, identities: Array) -> tuple[ExampleTable, Array]:
    """Give the first row of each identity the strings of them all. Returns the table, and a mask of those rows."""
    _, firsts, groups = np.unique(identities, return_index=True, return_inverse=True)
    first_row, columns = firsts[groups], dict(table.columns)
    for name, column in table.columns.items():
        if isinstance(column, Strings):
            in_order = Strings.from_arrow(column.lists.take(first_row.argsort(kind="stable")))
            counts = np.bincount(np.repeat(first_row, column.counts), minlength=len(table))
            columns[name] = replace(in_order, counts=counts)
    return replace(table, columns=columns), first_row == np.arange(len(table))


def _reasons_to_drop(table: ExampleTable, split: SplitName, limits: Limits) -> Iterator[tuple[str, Array]]:
    if "unlabelled" in table.columns:
        yield "being unlabelled", table.columns["unlabelled"]
    # A cut that nobody chose is refused, and is no reason to drop a row.
    unasked = [column.truncated for name, column in table.fields.items() if not limits.may_cut(name)]
    for reason, unfit in table.dropped.items():
        yield reason, unfit & ~np.any(unasked, axis=0)
    if split == "train":
        yield from table.untrainable.items()
        for name in table.fields:
            if shortest := limits.min_length[name]:
                yield f"a {name} under min_length={shortest}", table.whole_lengths(name) < shortest
