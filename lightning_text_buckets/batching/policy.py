"""What a batching policy is, to a user and to the planner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightning_text_buckets.common.arguments import flag

from .arrays import Ints
from .budget import Budget
from .fields import FieldKey, FieldNames, field_choice, length_columns
from .groups import Groups


class BatchingPolicy(ABC):
    """Decides which rows share a batch. Subclass it and implement `group`.

    The planner does the rest: it divides the batches among the ranks, holds the number of steps constant,
    and shuffles the steps. It may split a group, but never joins two. A subclass may set these attributes:

    Attributes:
        shuffle: If false, every epoch has the same batches in the same order.
        sort_by: The field, by name or position, by which the rows of a batch are sorted, longest first.
        drop_last: Drop the batches that do not fill a last step, where otherwise some would be split.
    """

    shuffle: bool = True
    sort_by: FieldKey | None = None
    drop_last: bool = False

    @abstractmethod
    def group(self, lengths: NDArray[np.int64], rng: np.random.Generator) -> Sequence[ArrayLike]:
        """Return the row numbers of each batch, with every row in exactly one.

        `lengths` is `[rows, fields]`. Draw all randomness from `rng`: each rank calls this by itself, maybe
        several times an epoch, and all must get the same answer.
        """


def is_policy(value: object) -> bool:
    """Any object with a `group` method will do, but not a class."""
    return not isinstance(value, type) and callable(getattr(value, "group", None))


class RowKeys(Protocol):
    """What a policy knows of each row beside its lengths, such as a prefix to share or a text not to repeat."""

    def take(self, rows: Ints, /) -> "RowKeys":
        """The keys of some rows, in that order."""


def key_column_of(policy: object) -> str | None:
    """The name of the keys that a policy needs, if it needs any."""
    return policy.key_column if isinstance(policy, BuiltInPolicy) else None


class NoRoom(ValueError):
    """An epoch's rows, with their keys, need more steps than the planner has counted."""


class Grouper(ABC):
    """A policy fitted to one corpus: what the planner works with."""

    budget = Budget()
    keeps_order = True  # whether the order of unshuffled batches means something to the user
    count_varies = True  # whether two draws can differ in their number of batches
    makes_steps = False  # whether each `world_size` batches in turn are a step, which the planner must leave as it is

    @abstractmethod
    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        """Group the rows afresh. `columns` are nowhere greater than those it was fitted to.

        `phase` is about the epoch's number. A policy may use it to make each epoch unlike the one before.
        """

    def for_rows(self, columns: Ints, keys: RowKeys) -> "Grouper":
        """The grouper for an epoch whose rows have other keys than those it was fitted to."""
        return self

    def spread(self, groups: Groups, count: int, world_size: int) -> Groups:
        """Cut the rows anew into at most `count` batches, if that beats splitting some."""
        return groups

    def shapes(self, groups: Groups) -> Ints:
        """The size and then the widths of each batch, `[batches, 1 + fields]`."""
        if groups.static_shapes is not None:
            return groups.static_shapes
        return np.column_stack([groups.counts, self.budget.padded(groups.longest())])

    def costliest_first(self, groups: Groups, shapes: Ints) -> Ints:
        """An order of the batches in which neighbours take about as long."""
        costs = shapes[:, 0] * self.budget.row_cost(shapes[:, 1:]).sum(axis=1, dtype=float)
        return np.argsort(-costs, kind="stable")

    def filler_shape(self, columns: Ints) -> Ints:
        """The rows and widths of a batch of filler alone."""
        shortest = columns[:, columns.sum(axis=0).argmin()] if columns.size else np.zeros(len(columns), int)
        return np.append(1, self.budget.padded(shortest))


@dataclass(frozen=True)
class Fitting:
    """What a policy is fitted to. `shuffle` and `drop_last` are those in force, not those it asked for."""

    columns: Ints
    fields: FieldNames
    shuffle: bool
    drop_last: bool
    rng: np.random.Generator
    world_size: int = 1
    keys: RowKeys | None = None


@dataclass(frozen=True, kw_only=True)
class BuiltInPolicy(BatchingPolicy):
    """The options and plumbing that our own policies share."""

    shuffle: bool = True
    sort_by: FieldKey | None = None
    drop_last: bool = False

    def __post_init__(self) -> None:
        self._require(flag, "shuffle", "drop_last")
        self._allow(field_choice, "sort_by")

    @property
    def key_column(self) -> str | None:
        """The name of the keys that `_fit` needs: a column of the task's table, or `PREFIXES`."""
        return None

    def group(self, lengths: ArrayLike, rng: np.random.Generator) -> list[Ints]:
        """Return the row numbers of each batch, dropping none, so that another policy can build on this."""
        columns = length_columns(lengths)
        fitting = Fitting(columns, FieldNames.named(None, len(columns)), self.shuffle, False, rng)
        groups = self._fit(fitting).draw(columns, 0, rng)
        return [groups.rows[start:stop] for start, stop in pairwise(groups.bounds)]

    @abstractmethod
    def _fit(self, fitting: Fitting) -> Grouper: ...

    def _cost_alone(self, length: int) -> int:
        """The least `max_tokens` that holds a row of this length."""
        return length

    def _require(self, check: Callable[[str, Any], object], *options: str) -> None:
        for option in options:
            object.__setattr__(self, option, check(f"{type(self).__name__}'s {option}", getattr(self, option)))

    def _allow(self, check: Callable[[str, Any], object], *options: str) -> None:
        self._require(check, *(option for option in options if getattr(self, option) is not None))
