"""The lengths and the numbers of targets of a user's examples: measured once or given, and checked as they are read."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from tqdm.auto import tqdm

from lightning_text_buckets.loading.examples import Examples, noting
from lightning_text_buckets.loading.generators import kept_generators
from lightning_text_buckets.loading.workers import map_on_workers
from lightning_text_buckets.store.ragged import Array

_QUIET_SECONDS = 1
_MOST_ROWS_AT_ONCE = 256
_ROWS_TO_COMPARE = 9

_Axis = tuple[Any, ...]  # the keys that lead to a tensor or list in an example, and then its axis or None


class ExampleSizes:
    """What planning needs to know of each example of a split.

    Args:
        lengths: A function of an example, an array, or a mapping from field to array.
        targets: A function of an example, an array, or None for one target an example.
        check: Whether an example that comes out longer than its length is an error.

    Attributes:
        fields: The names of the fields, or their positions where they have none.
        lengths: ``[rows, fields]``.
        targets: ``[rows]``.
        counts_targets: Whether ``targets`` was given.
    """

    fields: tuple[Any, ...]
    lengths: Array

    def __init__(self, examples: Examples, lengths: Any, targets: Any, workers: int, *, check: bool) -> None:
        self.examples, self.counts_targets, self._check = examples, targets is not None, check
        self._lengths_of = lengths if callable(lengths) else None
        self._targets_of = targets if callable(targets) else None
        self._exact_axes: dict[int, set[_Axis]] = {}
        self._compared_axes: dict[int, _Axis] = {}
        self.targets: Array = np.ones(len(examples), np.int64)
        if self._lengths_of is None:
            self.fields, self.lengths = self._given_lengths(lengths)
        if self._targets_of is None and targets is not None:
            self.targets = self._given_array("targets", targets, most_axes=1)
        if self._lengths_of is not None or self._targets_of is not None:
            self._measure_all(workers)

    def describe(self) -> dict[str, Any]:
        """Plain values that tell this dataset from one that would be batched or weighted otherwise."""
        lengths, targets = (xxhash.xxh3_64_hexdigest(each.tobytes()) for each in (self.lengths, self.targets))
        return {"rows": len(self.lengths), "lengths": lengths, "targets": targets}

    def count_targets(self, row: int, example: Any) -> int:
        """The targets of an example as it has just been read."""
        if self._targets_of is None:
            return int(self.targets[row])
        with noting(f"calling targets on {self.examples.name(row)}"):
            count = self._targets_of(example)
        return self._whole_number("targets", row, count)

    def checked_lengths(self, row: int, example: Any) -> list[int]:
        """The lengths of an example as it has just been read."""
        planned: list[int] = self.lengths[row].tolist()
        lengths = planned if self._lengths_of is None else self._in_order(row, self._call_lengths(row, example))
        if not self._check:
            return lengths
        found = self._find_lengths(example, planned) if self._lengths_of is None else lengths
        for at, (length, most) in enumerate(zip(found, planned, strict=True)):
            if length > most:
                raise self._too_long(row, at, length)
        return lengths

    def _too_long(self, row: int, at: int, length: int) -> ValueError:
        field = f" in field {self.fields[at]!r}" if len(self.fields) > 1 else ""
        message = (
            f"{self.examples.name(row)} came out with a length of {length}{field}, but its batch was planned for "
            f"{self.lengths[row, at]}. Where an example changes each time that it is read, lengths must give the "
            "greatest length it can have."
        )
        if self._lengths_of is None:
            axis = self._axis_of(at)
            part = "example" + "".join(f"[{key!r}]" for key in axis[:-1])
            size = f"len({part})" if axis[-1] is None else f"{part}.shape[{axis[-1]}]"
            message += (
                f" The given lengths were compared with {size}. If they count something else, or if collate shortens "
                "the examples, pass check_lengths=False."
            )
        return ValueError(message)

    # Lengths and targets that functions give.

    def _measure_all(self, workers: int) -> None:
        count = len(self.examples)
        step = min(_MOST_ROWS_AT_ONCE, count // (16 * max(workers, 1)) + 1)
        parts = [range(start, min(start + step, count)) for start in range(0, count, step)]
        measured = map_on_workers(self._measure, parts, workers) if workers else map(self._measure, parts)
        with tqdm(desc=f"Measuring {self.examples.split}", total=count, unit=" rows", delay=_QUIET_SECONDS) as progress:
            for rows, sizes in zip(parts, measured, strict=True):
                for row, (lengths, targets) in zip(rows, sizes, strict=True):
                    self.targets[row] = targets
                    if lengths is not None:
                        if row == 0:
                            self.fields, self.lengths = tuple(lengths), np.empty((count, len(lengths)), np.int64)
                        self.lengths[row] = self._in_order(row, lengths)
                progress.update(len(rows))

    def _measure(self, rows: range) -> list[tuple[dict[Any, int] | None, int]]:
        sizes = []
        with kept_generators():
            for row in rows:
                example = self.examples.read(row, epoch=0)
                lengths = None if self._lengths_of is None else self._call_lengths(row, example)
                sizes.append((lengths, self.count_targets(row, example)))
        return sizes

    def _call_lengths(self, row: int, example: Any) -> dict[Any, int]:
        assert self._lengths_of is not None
        with noting(f"calling lengths on {self.examples.name(row)}"):
            found = self._lengths_of(example)
        if not isinstance(found, Mapping):
            is_several = isinstance(found, list | tuple) or getattr(found, "ndim", 0) > 0
            found = dict(enumerate(found)) if is_several else {0: found}
        return {field: self._whole_number("lengths", row, length) for field, length in found.items()}

    def _in_order(self, row: int, lengths: Mapping[Any, int]) -> list[int]:
        if lengths.keys() != set(self.fields):
            raise ValueError(
                f"lengths must give the same fields for every example, got {list(self.fields)} for "
                f"{self.examples.name(0)} and {list(lengths)} for {self.examples.name(row)}"
            )
        return [lengths[field] for field in self.fields]

    def _whole_number(self, argument: str, row: int, value: Any) -> int:
        try:
            number = operator.index(value)
        except TypeError:
            number = -1
        if number < 0:
            raise ValueError(f"{argument} must give integers from 0, got {value!r:.80} for {self.examples.name(row)}")
        return number

    # Lengths and targets that were given as arrays.

    def _given_lengths(self, given: Any) -> tuple[tuple[Any, ...], Array]:
        if isinstance(given, Mapping):
            columns = [self._given_array("lengths", each, most_axes=1) for each in given.values()]
            return tuple(given), np.stack(columns, axis=1)
        lengths = self._given_array("lengths", given, most_axes=2).reshape(len(self.examples), -1)
        return tuple(range(lengths.shape[1])), lengths

    def _given_array(self, argument: str, given: Any, *, most_axes: int) -> Array:
        array, count = np.asarray(given), len(self.examples)
        if not 0 < array.ndim <= most_axes or len(array) != count or array.dtype.kind not in "iu":
            raise ValueError(
                f"{argument} must have an integer for each of the {count} examples of {self.examples.split}, "
                f"got an array of {array.dtype} with shape {list(array.shape)}"
            )
        if array.min() < 0:
            row = int(np.argwhere(array < 0)[0, 0])
            raise ValueError(f"{argument} must be integers from 0, got {array[row]} for {self.examples.name(row)}")
        return array.astype(np.int64)

    def _find_lengths(self, example: Any, planned: list[int]) -> list[int]:
        """While some axis has had the given length in every example, no other example needs to be read to find it."""
        axes, found = dict(_axes(example)), []
        for at, most in enumerate(planned):
            exact = {axis for axis, size in axes.items() if size == most}
            self._exact_axes[at] = exact = self._exact_axes.get(at, exact) & exact
            found.append(most if exact else axes.get(self._axis_of(at), 0))
        return found

    def _axis_of(self, at: int) -> _Axis:
        """The axis that a field's given lengths describe, going by some examples from short to long."""
        if at in self._compared_axes:
            return self._compared_axes[at]
        by_length = np.argsort(self.lengths[:, at], kind="stable")
        rows = by_length[np.unique(np.linspace(0, len(by_length) - 1, _ROWS_TO_COMPARE).astype(int))]
        with kept_generators():
            found = [dict(_axes(self.examples.read(row, epoch=0))) for row in rows.tolist()]
        sizes = {axis: np.array([each.get(axis, 0) for each in found]) for axis in found[-1]}
        axis = _described_axis(sizes, self.lengths[rows, at], self.fields[at] if len(self.fields) > 1 else None)
        if axis is None and any(size.min() < size.max() for size in sizes.values()):  # a path alone cannot grow
            raise ValueError(
                f"No tensor, array or list in the examples of {self.examples.split} has the lengths that were given, "
                "so an example that is too long would go unnoticed. Give lengths as a function to have them checked, "
                "or pass check_lengths=False."
            )
        return self._compared_axes.setdefault(at, axis or ())


def _described_axis(sizes: Mapping[_Axis, Array], lengths: Array, field: Any) -> _Axis | None:
    """The axis that has the given length in most examples, or else the longest whose size varies.

    Where there are several fields, the longest is sought under the key that names ``field``.
    """
    matches = {axis: np.mean(size == lengths) for axis, size in sizes.items()}
    if max(matches.values(), default=0) > 0.5:
        return max(matches, key=matches.__getitem__)
    varying = [axis for axis, size in sizes.items() if size.min() < size.max() and field in (None, axis[0])]
    return max(varying, key=lambda axis: sizes[axis].sum(), default=None)


def _axes(value: Any, path: _Axis = ()) -> Iterator[tuple[_Axis, int]]:
    """The path and the size of every axis of the tensors, arrays and lists in an example."""
    if hasattr(value, "shape"):
        yield from (((*path, axis), size) for axis, size in enumerate(value.shape))
    elif isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__"):
        names = value if isinstance(value, Mapping) else value.__dataclass_fields__
        for name in names:
            yield from _axes(value[name] if isinstance(value, Mapping) else getattr(value, name), (*path, name))
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
        yield (*path, None), len(value)
        # An example may itself be a list of its parts. Any other list is a sequence of like items.
        for position, item in enumerate(value if isinstance(value, tuple) or not path else value[:1]):
            if not isinstance(item, int | float | str):
                yield from _axes(item, (*path, position))
