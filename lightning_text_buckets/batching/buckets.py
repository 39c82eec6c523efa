"""Random batches drawn from within ranges of length."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Literal, get_args

import numpy as np

from lightning_text_buckets.common.arguments import flag, one_of, whole_number
from lightning_text_buckets.common.frozen import loggable

from .arrays import Ints, chunks, gather, map_lengths, sort_rows
from .budget import Budget, fill_batches
from .default_budget import with_budget
from .fields import FieldKey, field_choice
from .groups import Groups
from .policy import BuiltInPolicy, Fitting, Grouper

Spacing = Literal["optimal", "quantile", "uniform"]

_DEFAULT_BUCKETS = 10
_MOST_CANDIDATES = 1024  # the search for boundaries is quadratic in the lengths that it considers


@loggable
@dataclass(frozen=True)
class Buckets(BuiltInPolicy):
    """Put each row in a bucket by its length, and draw random batches from each bucket.

    Args:
        num_buckets: Most buckets to make; 10 by default. Not together with `boundaries`.
        boundaries: The longest length of each bucket, ascending. Longer rows form one more bucket.
        spacing: How boundaries are found: `"optimal"` pads the actual lengths least, `"quantile"` gives
            buckets equal numbers of rows, and `"uniform"` gives them equal ranges.
        batch_size: Most rows in a batch.
        max_tokens: Most rows × padded width, for each field. Without `batch_size`, the default is that of `MaxTokens`.
        field: The field that picks the bucket. By default, each row's longest.
        static_shapes: Give all batches of a bucket one shape, for `torch.compile`. Filler rows complete it.
        shuffle: If false, every epoch has the same batches in the same order.
        sort_by: The field by which the rows of a batch are sorted, longest first.
        drop_last: Drop each bucket's short batch, and the batches that do not fill a last step.
    """

    num_buckets: int | None = None
    _: KW_ONLY
    boundaries: Sequence[int] | None = None
    spacing: Spacing = "optimal"
    batch_size: int | None = None
    max_tokens: int | None = None
    field: FieldKey | None = None
    static_shapes: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._allow(whole_number, "num_buckets", "batch_size", "max_tokens")
        self._allow(_ascending, "boundaries")
        self._allow(field_choice, "field")
        self._require(flag, "static_shapes")
        one_of("Buckets's spacing", self.spacing, get_args(Spacing))
        if self.num_buckets is not None and self.boundaries is not None:
            raise ValueError(
                f"Buckets takes num_buckets or boundaries, got both: {self.num_buckets} and {self.boundaries}"
            )

    def _fit(self, fitting: Fitting) -> Grouper:
        return (_StaticGrouper if self.static_shapes else _BucketGrouper)(with_budget(self, fitting.columns.T), fitting)


def _ascending(name: str, values: object) -> tuple[int, ...]:
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        lengths = tuple(whole_number(f"each of {name}", value) for value in values)
        if lengths and all(low < high for low, high in pairwise(lengths)):
            return lengths
    raise ValueError(f"{name} must be a list of lengths in ascending order, got {values!r}")


class _BucketGrouper(Grouper):
    keeps_order = False

    def __init__(self, policy: Buckets, fitting: Fitting) -> None:
        self.budget = Budget([policy.max_tokens] * len(fitting.fields), policy.batch_size)
        self.budget.require_fit(fitting.columns, fitting.fields)
        self.count_varies = policy.max_tokens is not None
        self._fitting = fitting
        self._keyed = fitting.fields.columns_of("field", policy.field)
        if policy.boundaries is not None:
            self._boundaries = np.array(policy.boundaries)
        else:
            count = policy.num_buckets or _DEFAULT_BUCKETS
            self._boundaries = _find_boundaries(fitting.columns, self._keyed, count, policy.spacing)

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        shuffler = rng if self._fitting.shuffle else None
        rows, bounds = self._by_bucket(columns, shuffler)
        return fill_batches(
            self.budget,
            rows,
            gather(columns, rows),
            segments=bounds.tolist(),
            drop_last=self._fitting.drop_last,
            rng=None,
        )

    def _bucket_of(self, columns: Ints) -> Ints:
        return map_lengths(self._boundaries.searchsorted, columns[self._keyed].max(axis=0))

    def _by_bucket(self, columns: Ints, rng: np.random.Generator | None) -> tuple[Ints, Ints]:
        """The rows in order of bucket, and the bounds of the buckets among them."""
        count, buckets = columns.shape[1], len(self._boundaries) + 1
        members = np.zeros(buckets, np.int64)
        for chunk in chunks(count):
            members += np.bincount(self._bucket_of(columns[:, chunk]), minlength=buckets)
        rows = sort_rows(count, lambda chunk: self._bucket_of(columns[:, chunk]), buckets, rng)
        return rows, np.append(0, members.cumsum())


class _StaticGrouper(_BucketGrouper):
    def __init__(self, policy: Buckets, fitting: Fitting) -> None:
        super().__init__(policy, fitting)
        self.count_varies = False
        rows, bounds = self._by_bucket(fitting.columns, None)
        members = np.diff(bounds)
        used = members > 0
        longest = np.zeros((len(members), len(fitting.fields)), np.int64)
        longest[used] = Groups(rows, gather(fitting.columns, rows), np.unique(bounds)).longest()
        if policy.boundaries is not None:
            # Given boundaries are the widths, so that all splits and buffers compile to the same shapes.
            widest = policy.max_tokens or policy.boundaries[-1]
            longest[:-1, self._keyed] = np.minimum(self._boundaries, widest)[:, None]
        widths = self.budget.padded(longest)
        sizes = self.budget.capacities(widths.T).astype(np.int64)
        if policy.boundaries is None and policy.batch_size is None:
            # The size is ours to choose, so share each bucket evenly among its batches and save the filler.
            batches = -(-members[used] // sizes[used])
            sizes[used] = members[used] // batches if fitting.drop_last else -(-members[used] // batches)
        self._shapes = np.column_stack([sizes, widths])
        self._filler_bucket = int(used.argmax())

    def draw(self, columns: Ints, phase: float, rng: np.random.Generator) -> Groups:
        # The lengths that fixed the shapes pick the bucket: a row that has shrunk in one field might not fit
        # a lower bucket in another.
        rows, bounds = self._by_bucket(self._fitting.columns, rng if self._fitting.shuffle else None)
        groups = fill_batches(
            self.budget,
            rows,
            gather(columns, rows),
            segments=bounds.tolist(),
            capacities=np.repeat(self._shapes[:, 0].astype(np.int32), np.diff(bounds)),
            drop_last=self._fitting.drop_last,
            rng=None,
        )
        buckets = self._bucket_of(self._fitting.columns[:, groups.rows[groups.bounds[:-1]]])
        return replace(groups, static_shapes=self._shapes[buckets])

    def filler_shape(self, columns: Ints) -> Ints:
        return self._shapes[self._filler_bucket]


def _find_boundaries(columns: Ints, keyed: slice, count: int, spacing: Spacing) -> Ints:
    """The longest length of each of at most `count` buckets."""
    keys = columns[keyed].max(axis=0)
    lengths, rows = np.unique(keys.astype(np.int32), return_counts=True)
    if not len(lengths):
        return np.ones(1, np.int64)
    if spacing == "uniform":
        return _uniform_boundaries(lengths, count)
    if spacing == "quantile":
        return _quantile_boundaries(lengths, rows, count)
    if len(lengths) <= count:
        return lengths
    if len(lengths) > (most := max(_MOST_CANDIDATES, count)):
        lengths = np.union1d(_quantile_boundaries(lengths, rows, most // 2), _uniform_boundaries(lengths, most // 2))
    return _optimal_boundaries(columns, keys, lengths, count)


def _uniform_boundaries(lengths: Ints, count: int) -> Ints:
    span = int(lengths[-1] - lengths[0])
    count = min(count, span + 1)
    return np.unique(lengths[0] + np.arange(1, count + 1) * span // count)


def _quantile_boundaries(lengths: Ints, rows: Ints, count: int) -> Ints:
    count = min(count, int(rows.sum()))
    return np.unique(lengths[(rows.cumsum() * count).searchsorted(np.arange(1, count + 1) * rows.sum())])


def _optimal_boundaries(columns: Ints, keys: Ints, candidates: Ints, count: int) -> Ints:
    """Pick the candidates that leave least padding when each bucket is padded to its longest rows."""
    size = len(candidates)
    rows, longest = np.zeros(size, np.int64), np.zeros((len(columns), size), columns.dtype)
    for chunk in chunks(len(keys)):
        cells = map_lengths(candidates.searchsorted, keys[chunk])
        rows += np.bincount(cells, minlength=size)
        for column, field_longest in zip(columns, longest, strict=True):
            np.maximum.at(field_longest, cells, column[chunk])

    # area[i, j] is the padded size of one bucket from candidate i to candidate j.
    spans = np.triu(np.ones((size, size), bool))
    widths = sum(np.maximum.accumulate(spans * field, axis=1).astype(float) for field in longest)
    through = rows.cumsum()
    area = np.where(spans, (through - (through - rows)[:, None]) * widths, np.inf)

    least, first_of_last = area[0], []
    for _ in range(count - 1):
        totals = np.append(0, least[:-1])[:, None] + area
        first_of_last.append(totals.argmin(axis=0))
        least = totals.min(axis=0)
    ends = [size - 1]
    for firsts in reversed(first_of_last):
        if firsts[ends[-1]]:
            ends.append(firsts[ends[-1]] - 1)
    return candidates[ends[::-1]]
