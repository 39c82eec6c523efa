"""Batches cut from random pools of rows, each pool sorted by length."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.common.frozen import loggable

from .arrays import Ints, gather, row_numbers, sort_rows
from .budget import Budget, fill_batches
from .fields import FieldKey, field_choice
from .groups import Groups
from .policy import BuiltInPolicy, Fitting, Grouper


@loggable
@dataclass(frozen=True)
class SortedPool(BuiltInPolicy):
    """Shuffle the rows, sort them in pools, cut each pool into batches, and shuffle the batches.

    Args:
        batch_size: Most rows in a batch. Give this, `max_tokens`, or both.
        max_tokens: Most rows × padded width, for each field.
        pool_batches: The size of a pool, in batches. Larger pools pad less and are less random.
        field: The field to sort pools by. By default, each row's longest.
        shuffle: If false, pools follow file order, and every epoch is the same.
        sort_by: The field by which the rows of a batch are sorted, longest first.
        drop_last: Drop the batches that are not full, and those that do not fill a last step.
    """

    batch_size: int | None = None
    _: KW_ONLY
    max_tokens: int | None = None
    pool_batches: int = 100
    field: FieldKey | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._allow(whole_number, "batch_size", "max_tokens")
        self._require(whole_number, "pool_batches")
        self._allow(field_choice, "field")
        if self.batch_size is None and self.max_tokens is None:
            raise ValueError("SortedPool needs batch_size, max_tokens or both, got neither")

    def _fit(self, fitting: Fitting) -> Grouper:
        return _PoolGrouper(self, fitting)


class _PoolGrouper(Grouper):
    def __init__(self, policy: SortedPool, fitting: Fitting) -> None:
        self.budget = Budget([policy.max_tokens] * len(fitting.fields), policy.batch_size)
        self.budget.require_fit(fitting.columns, fitting.fields)
        self.count_varies = policy.max_tokens is not None
        self._fitting = fitting
        self._keyed = fitting.fields.columns_of("field", policy.field)
        self._pool_rows = policy.pool_batches * round(self.budget.mean_size(fitting.columns))

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        count = columns.shape[1]
        pool_rows = min(self._pool_rows, count + 1)
        rows = row_numbers(count)
        if self._fitting.shuffle:
            rng.shuffle(rows)
        keys = gather(columns[self._keyed], rows).max(axis=0)
        span = int(keys.max(initial=0)) + 1

        def pool_then_length(chunk: slice) -> Ints:
            return np.arange(chunk.start, chunk.stop) // pool_rows * span + keys[chunk]

        rows = rows[sort_rows(count, pool_then_length, (count // pool_rows + 1) * span, None)]
        return fill_batches(
            self.budget,
            rows,
            gather(columns, rows),
            segments=[*range(0, count, pool_rows), count],
            drop_last=self._fitting.drop_last,
            rng=rng if self._fitting.shuffle else None,
        )
