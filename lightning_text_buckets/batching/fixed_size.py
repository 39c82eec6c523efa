"""Batches of a fixed number of rows, whatever their lengths."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.common.frozen import loggable

from .arrays import Ints, gather, row_numbers
from .budget import Budget, fill_batches
from .groups import Groups
from .policy import BuiltInPolicy, Fitting, Grouper


@loggable
@dataclass(frozen=True)
class FixedSize(BuiltInPolicy):
    """Random batches of `batch_size` rows, as a plain `DataLoader` makes them; in file order if unshuffled.

    Args:
        batch_size: Rows in a batch, per rank. The last step shares what is left among the ranks.
        shuffle: If false, every epoch has the same batches in the same order.
        sort_by: The field by which the rows of a batch are sorted, longest first.
        drop_last: Drop the rows that do not fill a last step.
    """

    batch_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(whole_number, "batch_size")

    def _fit(self, fitting: Fitting) -> Grouper:
        return _FixedSizeGrouper(self.batch_size, fitting)


class _FixedSizeGrouper(Grouper):
    count_varies = False

    def __init__(self, batch_size: int, fitting: Fitting) -> None:
        self.budget = Budget(max_rows=batch_size)
        self._fitting = fitting

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        rows = row_numbers(columns.shape[1])
        if self._fitting.shuffle:
            rng.shuffle(rows)
        return fill_batches(self.budget, rows, gather(columns, rows), drop_last=self._fitting.drop_last, rng=None)

    def spread(self, groups: Groups, count: int, world_size: int) -> Groups:
        """Share the last step's rows evenly, so that every batch before it keeps its full size."""
        full = count - world_size
        if not full < len(groups) < count:
            return groups
        start, left = groups.bounds[full], len(groups.rows) - groups.bounds[full]
        shares = np.unique(start + np.arange(world_size + 1) * left // world_size)
        return replace(groups, bounds=np.append(groups.bounds[:full], shares))
