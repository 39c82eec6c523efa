"""Batches of like rows that fill a token budget: the default policy."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from lightning_text_buckets.common.arguments import fraction, whole_number
from lightning_text_buckets.common.frozen import loggable

from .arrays import Ints, gather, round_up
from .budget import Budget, fill_batches
from .default_budget import with_budget
from .fields import FieldKey, FieldNames, field_choice
from .groups import Groups
from .policy import BuiltInPolicy, Fitting, Grouper
from .tuning import choose_order


@loggable
@dataclass(frozen=True)
class MaxTokens(BuiltInPolicy):
    """Group rows that are alike in all fields, as many in a batch as a token budget allows.

    All the caps hold at once, for each rank's batch.

    Args:
        max_tokens: Most rows × padded width, for each field. By default 4096; less for a small training split,
            and more where a row needs it.
        field: Apply `max_tokens` to this field alone.
        per_field: Budgets for single fields, such as `{"target": 1024}`, in place of `max_tokens`.
        max_rows: Most rows.
        max_real_tokens: Most tokens without padding, all fields together.
        quadratic_length: The width at which attention costs as much as the rest of the model. A row of
            width `w` then takes `w + w² / quadratic_length` from the budget.
        row_multiple: Round the number of rows down to a multiple of this, where that many fit and are left.
        width_multiple: Pad widths up to a multiple of this. The budget counts that padding.
        noise: Scale each length at random by up to this share before grouping, so that batches vary more.
            By default, a corpus gets only the little that it needs; 0 gives none.
        shuffle: If false, every epoch has the same batches in the same order.
        sort_by: The field by which the rows of a batch are sorted, longest first.
        drop_last: Drop the batch that is not full, and those that do not fill a last step.
    """

    max_tokens: int | None = None
    _: KW_ONLY
    field: FieldKey | None = None
    per_field: Mapping[Any, int] | Sequence[tuple[FieldKey, int]] | None = None
    max_rows: int | None = None
    max_real_tokens: int | None = None
    quadratic_length: int | None = None
    row_multiple: int = 1
    width_multiple: int = 1
    noise: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(whole_number, "row_multiple", "width_multiple")
        self._allow(whole_number, "max_tokens", "max_rows", "max_real_tokens", "quadratic_length")
        self._allow(field_choice, "field")
        self._allow(_field_budgets, "per_field")
        self._allow(fraction, "noise")

    def _fit(self, fitting: Fitting) -> Grouper:
        budget = with_budget(self, fitting.columns.T)._budget(fitting.fields)
        return _MaxTokensGrouper(budget, self.noise, fitting)

    def _cost_alone(self, length: int) -> int:
        return Budget(quadratic_length=self.quadratic_length, width_multiple=self.width_multiple).cost_alone(length)

    def _budget(self, fields: FieldNames) -> Budget:
        max_tokens: list[int | None] = [None] * len(fields)
        for position in range(len(fields))[fields.columns_of("field", self.field)]:
            max_tokens[position] = self.max_tokens
        for field, budget in dict(self.per_field or ()).items():
            max_tokens[fields.position("each key of per_field", field)] = budget
        return Budget(
            max_tokens,
            self.max_rows,
            self.max_real_tokens,
            self.quadratic_length,
            self.row_multiple,
            self.width_multiple,
        )


def _field_budgets(name: str, value: Any) -> tuple[tuple[FieldKey, int], ...]:
    """Sorted pairs, which unlike a dict can be hashed and cannot be changed."""
    try:
        budgets = dict(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must map fields to budgets, got {value!r}") from None
    pairs = (
        (field_choice(f"each key of {name}", field), whole_number(f"{name}[{field!r}]", budget))
        for field, budget in budgets.items()
    )
    return tuple(sorted(pairs, key=repr))


class _MaxTokensGrouper(Grouper):
    keeps_order = False

    def __init__(self, budget: Budget, noise: float | None, fitting: Fitting) -> None:
        budget.require_fit(fitting.columns, fitting.fields)
        self.budget = budget
        self._fitting = fitting
        self._first_phase = int(fitting.rng.integers(1000))
        self._order = choose_order(fitting.columns, budget, noise if fitting.shuffle else 0.0, fitting.rng)

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        shuffler = rng if self._fitting.shuffle else None
        rows = self._order.sort(self.budget.in_width_units(columns), self._first_phase + phase, shuffler)
        return fill_batches(self.budget, rows, gather(columns, rows), drop_last=self._fitting.drop_last, rng=shuffler)

    def spread(self, groups: Groups, count: int, world_size: int) -> Groups:
        """Cut the last batches anew into whole steps of equal, smaller batches.

        The greedy cut leaves a short batch and a short step, which would keep ranks waiting. The last rows
        are also the longest and least alike, so that is where smaller batches save the most padding.
        """
        spare = count - len(groups)
        parts = min(count, round_up(max(3 * spare, 2), world_size))
        kept = count - parts
        if not len(groups) or parts == 1 or (self._fitting.drop_last and not spare):
            return groups
        start = groups.bounds[kept]
        lengths = groups.lengths[:, start:]
        most = self.budget.capacities(lengths)
        fewest = np.minimum(most, self.budget.row_multiple)
        costs = sum(self.budget.row_cost(self.budget.padded(column)).astype(np.float32) for column in lengths)

        cuts = groups.bounds[kept:] - start
        too_low, enough = 0.0, float((costs * np.minimum(most, len(most))).max())
        while enough - too_low > enough / 256 and enough > 1:
            limit = (too_low + enough) / 2
            trial = self.budget.cut(lengths, np.clip(limit / costs, fewest, most).astype(np.int32))
            if len(trial) - 1 <= parts:
                enough, cuts = limit, trial
            else:
                too_low = limit
        return replace(groups, bounds=np.append(groups.bounds[:kept], start + cuts))
