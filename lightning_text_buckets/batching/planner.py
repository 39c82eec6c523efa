"""Turns any policy's batches into a plan with the same number of steps on every rank and in every epoch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from lightning_text_buckets.common.arguments import flag, whole_number

from .arrays import Ints, gather
from .custom import CustomGrouper
from .fields import FieldNames, field_choice, length_columns
from .groups import Groups
from .plan import Plan
from .policy import BatchingPolicy, BuiltInPolicy, Fitting, Grouper, NoRoom, RowKeys, is_policy

_PROBES = 4
_MOST_ROWS_TO_PROBE = 500_000
_ATTEMPTS = 16


class _Purpose(IntEnum):
    """Each purpose has its own random generator, so that drawing more for one changes nothing for another."""

    FIT = 0
    GROUP = 1
    DROP = 2
    ORDER = 3


class Planner:
    """Plans epochs. A plan is a pure function of these arguments and the epoch, so ranks need not talk.

    Args:
        lengths: Tokens in each row, `[rows]` or `[rows, fields]`.
        policy: Which rows share a batch.
        world_size: The number of ranks.
        seed: The source of all randomness.
        shuffle: If this or the policy's `shuffle` is false, every epoch has the same plan.
        fields: Names for the columns of `lengths`, for options that pick a field by name.
        keep_all: Ignore the policy's `drop_last`.
        steps: Take this many steps, at least as many as the rows need. Planners with the same `seed` and
            `steps` put their n-th costliest batches in the same step, whatever their rows.
        keys: What the policy's `key_column` asks to know of each row.

    Raises:
        RowTooLong: If a row exceeds the budget on its own.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        policy: BatchingPolicy,
        *,
        world_size: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        fields: Sequence[str] | None = None,
        keep_all: bool = False,
        steps: int | None = None,
        keys: RowKeys | None = None,
    ) -> None:
        if not is_policy(policy):
            raise TypeError(f"policy must be a BatchingPolicy, such as MaxTokens(4096), got {policy!r}")
        self.policy = policy
        self.world_size = whole_number("world_size", world_size)
        self._seed = whole_number("seed", seed, minimum=0)
        self._shuffle = flag("shuffle", shuffle) and getattr(policy, "shuffle", True)
        self._drop_last = getattr(policy, "drop_last", False) and not keep_all
        self._columns = length_columns(lengths)
        names = FieldNames.named(fields, len(self._columns))
        sort_by = getattr(policy, "sort_by", None)
        self._sort_field = None if sort_by is None else names.position("sort_by", field_choice("sort_by", sort_by))

        self._grouper: Grouper
        if isinstance(policy, BuiltInPolicy) and type(policy).group is BuiltInPolicy.group:
            rng = self._rng(_Purpose.FIT)
            fitting = Fitting(self._columns, names, self._shuffle, self._drop_last, rng, self.world_size, keys)
            self._grouper = policy._fit(fitting)
        else:
            self._grouper = CustomGrouper(policy)
        self._first_groups = self._draw(self._columns, epoch=0)
        self._keeps_order = self._grouper.keeps_order and not self._shuffle and steps is None

        needed = self._count_steps()
        self.steps = needed if steps is None else whole_number("steps", steps, minimum=needed)

    def plan(self, epoch: int, lengths: ArrayLike | None = None, keys: RowKeys | None = None) -> Plan:
        """Plan one epoch. `lengths` and `keys`, if given, stand in for the constructor's. No length may be greater."""
        epoch = whole_number("epoch", epoch, minimum=0) if self._shuffle else 0
        columns = self._columns if lengths is None else self._shorter_columns(lengths)
        count = self.steps * self.world_size
        groups = self._groups_within(count, columns, keys, epoch)
        groups = self._grouper.spread(groups, count, self.world_size)
        if not self._grouper.makes_steps:
            groups = groups.split(count, self._grouper.budget.row_multiple)

        batches = self._describe(groups, count, columns)
        rows = groups.rows if self._sort_field is None else groups.rows_longest_first(self._sort_field)
        by_step = batches[self._assign(groups, batches, epoch)]
        return Plan(rows, by_step, columns.shape[1] - len(rows), groups.sequence_bounds, groups.shared)

    def _rng(self, purpose: _Purpose, epoch: int = 0, attempt: int = 0) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(purpose, epoch, attempt)))

    def _draw(self, columns: Ints, epoch: int, attempt: int = 0, grouper: Grouper | None = None) -> Groups:
        # A retry moves the phase a little, in case it was the cause, but never as far as the next epoch's.
        phase = epoch + attempt / (2 * _ATTEMPTS)
        return (grouper or self._grouper).draw(columns, phase, self._rng(_Purpose.GROUP, epoch, attempt))

    def _count_steps(self) -> int:
        rows, batches = self._columns.shape[1], len(self._first_groups)
        if not self._drop_last:
            return -(-self._most_batches() // self.world_size)
        if rows and batches < self.world_size:
            raise ValueError(
                f"drop_last leaves nothing: {rows} rows fill {batches} batches, and a step needs "
                f"{self.world_size}. Set drop_last=False, or make the batches of {self.policy!r} smaller."
            )
        return batches // self.world_size

    def _most_batches(self) -> int:
        """The number of batches in epoch 0, plus a margin that nearly every other epoch stays within."""
        rows, first = self._columns.shape[1], len(self._first_groups)
        if not (self._shuffle and self._grouper.count_varies):
            return first
        if rows > _MOST_ROWS_TO_PROBE and not isinstance(self._grouper, CustomGrouper):
            return min(rows, first + math.isqrt(first) // 4)  # it varies by far less than its square root
        counts = [first, *(len(self._draw(self._columns, epoch)) for epoch in range(1, _PROBES))]
        return min(rows, max(counts) + (max(counts) - min(counts) + 1) // 2)

    def _shorter_columns(self, lengths: ArrayLike) -> Ints:
        columns = length_columns(lengths)
        if columns.shape != self._columns.shape:
            raise ValueError(
                f"lengths must have the planner's shape {list(self._columns.T.shape)}, got {list(columns.T.shape)}"
            )
        if (longer := np.flatnonzero((columns > self._columns).any(axis=0))).size:
            row = longer[0]
            raise ValueError(
                f"lengths may not exceed the planner's, got {columns[:, row].tolist()} in row {row}, "
                f"planned as {self._columns[:, row].tolist()}"
            )
        return columns

    def _groups_within(self, count: int, columns: Ints, keys: RowKeys | None, epoch: int) -> Groups:
        """At most `count` batches: a fresh draw if one fits, and otherwise epoch 0's, which always do."""
        grouper = self._grouper if keys is None else self._grouper.for_rows(columns, keys)
        if epoch == 0 and columns is self._columns and keys is None:
            groups = self._first_groups
        else:
            for attempt in range(_ATTEMPTS if self._shuffle and self._grouper.count_varies else 1):
                groups = self._draw(columns, epoch, attempt, grouper)
                # Under drop_last, too many batches are no fault, but fewer rows than batches are.
                if len(groups.rows) >= count if self._drop_last else len(groups) <= count:
                    break
            else:
                if grouper is not self._grouper:
                    raise NoRoom(f"The rows of epoch {epoch} share too little for its {self.steps} steps")
                groups = replace(self._first_groups, lengths=gather(columns, self._first_groups.rows))
        if len(groups) <= count:
            return groups
        keep = np.arange(len(groups)) < count
        return groups.select(self._rng(_Purpose.DROP, epoch).permutation(keep) if self._shuffle else keep)

    def _describe(self, groups: Groups, count: int, columns: Ints) -> Ints:
        """A line for each of `count` batches, as `Plan` takes them. Those beyond the last group are filler."""
        batches = np.zeros((count, 3 + len(columns)), np.int64)
        real, filler = batches[: len(groups)], batches[len(groups) :]
        real[:, 0], real[:, 1], real[:, 2:] = groups.bounds[:-1], groups.counts, self._grouper.shapes(groups)
        if len(filler):
            filler[:, 2:] = self._grouper.filler_shape(columns)
        return batches

    def _assign(self, groups: Groups, batches: Ints, epoch: int) -> Ints:
        """Which batch each rank takes in each step: batches of like cost go together."""
        shape = (self.steps, self.world_size)
        if self._keeps_order or self._grouper.makes_steps:
            return np.arange(len(batches)).reshape(shape)
        real = self._grouper.costliest_first(groups, batches[: len(groups), 2:])
        assigned = np.append(real, np.arange(len(groups), len(batches))).reshape(shape)
        if not self._shuffle:
            return assigned
        rng = self._rng(_Purpose.ORDER, epoch)
        return rng.permuted(assigned[rng.permutation(self.steps)], axis=1)
