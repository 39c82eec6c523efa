"""The rows of a table that are over a limit: the tokens that they lose, and the error where nobody chose that."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_text_buckets.batching import MaxTokens, Packed
from lightning_text_buckets.batching.fields import FieldNames
from lightning_text_buckets.batching.policy import BuiltInPolicy
from lightning_text_buckets.core.context import SplitName
from lightning_text_buckets.core.limits import Limits
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable, Selection


def is_overlong(table: ExampleTable, field: str) -> Array:
    """The rows that were cut, and the windows of those that were split."""
    return table.whole_lengths(field) > table.fields[field].lengths


def whole_tokens(table: ExampleTable, field: str, mask: Array) -> int:
    """The tokens that the input rows of a mask had before any cut."""
    return int(table.whole_lengths(field)[table.first_pieces(np.flatnonzero(mask))].sum(dtype=np.int64))


def lost_tokens(table: ExampleTable, field: str, mask: Array) -> int:
    column = table.fields[field]
    return int(np.sum(column.full_lengths - column.lengths, where=mask, dtype=np.int64))


def refuse_overlong(selection: Selection, split: SplitName, limits: Limits) -> None:
    """Raise for a row that loses tokens, unless the user chose to cut. ``overlong="error"`` refuses windows too."""
    table, kept = selection.table, np.zeros(len(selection.table), bool)
    kept[selection.rows] = True
    for field, column in table.fields.items():
        if limits.may_cut(field):
            continue
        is_refused = kept & (is_overlong(table, field) if limits.overlong == "error" else column.truncated)
        if not is_refused.any():
            continue
        row, limit, count = int(is_refused.argmax()), limits.max_length[field], table.count_input_rows(is_refused)
        lost = lost_tokens(table, field, is_refused) or whole_tokens(table, field, is_refused) - count * (limit or 0)
        share = lost / whole_tokens(table, field, kept)
        origin = ", the default for this tokenizer and budget" * (field in limits.unset)
        can_split = limits.windows != "never" and not (limits.splits and column.truncated[row])
        raise CorpusError(
            f"{table.locate(row)}: the {field} has {table.whole_lengths(field)[row]} tokens, over "
            f"max_length={limit}{origin}. That holds for {count:,} of {table.count_input_rows(kept):,} rows, and "
            f"a cut would lose {lost:,} tokens, {f'{share:.0%}' if share >= 0.01 else 'under 1%'} of all. "
            "Raise max_length, or pass "
            + "overlong='split' to keep all the text in windows, or " * can_split
            + ("overlong='truncate' or 'drop'" if split == "train" else "overlong='truncate'")
        )


def longest_rows_within(policies: Iterable[Any], fields: list[str]) -> Mapping[str, int]:
    """For each field that the user gave a budget, the longest row that is a batch of its own under all policies."""
    found: dict[str, int] = {}
    for policy in (policy for policy in policies if isinstance(policy, BuiltInPolicy)):
        for field, length in _longest_rows(policy, fields):
            if length:
                found[field] = min(length, found.get(field, length))
    return found


def _longest_rows(policy: Any, fields: list[str]) -> Iterable[tuple[str, int | None]]:
    budgets: Iterable[int | None] = [getattr(policy, "max_tokens", None)] * len(fields)
    if isinstance(policy, Packed):
        widths = policy.width if isinstance(policy.width, tuple) else [policy.width] * len(fields)
        yield from zip(fields, budgets, strict=True)
        yield from ((field, width) for field, width in zip(fields, widths, strict=False) if isinstance(width, int))
        return
    if isinstance(policy, MaxTokens):
        budgets = policy._budget(FieldNames.named(fields, len(fields))).max_tokens
        yield from ((field, policy.max_real_tokens) for field in fields)
    for field, budget in zip(fields, budgets, strict=True):
        yield field, budget and bisect_right(range(1, min(budget, 2**24) + 1), budget, key=policy._cost_alone)
