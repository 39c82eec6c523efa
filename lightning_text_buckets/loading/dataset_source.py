"""Batches of a user's dataset, made by the user's collate function."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_text_buckets.batching import PlannedBatch
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, LossScale, RowFacts, SideTensors
from lightning_text_buckets.loading.dataset_batch import DatasetBatch, PackedDatasetBatch
from lightning_text_buckets.loading.example_sizes import ExampleSizes
from lightning_text_buckets.loading.examples import noting
from lightning_text_buckets.loading.generators import kept_generators
from lightning_text_buckets.loading.workers import map_on_workers
from lightning_text_buckets.store.ragged import Array


def takes(collate: Callable[..., Any], option: str) -> bool:
    """Whether a collate function asks to be told ``widths`` or ``sequences``."""
    try:
        return option in inspect.signature(collate).parameters
    except ValueError:  # a function written in C may have no signature
        return False


class DatasetSource:
    """Reads each batch's examples, checks their lengths, and collates them.

    Args:
        static_shapes: Whether batches are filled up to their planned number of rows. Otherwise only a batch with no
            real row has filler.
    """

    def __init__(self, sizes: ExampleSizes, collate: Callable[..., Any], *, workers: int, static_shapes: bool) -> None:
        self._sizes, self._examples, self._collate = sizes, sizes.examples, collate
        self._workers, self._static_shapes = workers, static_shapes
        self._options = [option for option in ("widths", "sequences") if takes(collate, option)]
        lengths = sizes.lengths
        # A mean loss over a row with no targets would be NaN, even times 0.
        is_empty = (lengths == 0).any(axis=1) | (sizes.targets == 0)
        self._filler_row = int(np.argmin(lengths.sum(axis=1) + is_empty * (lengths.sum(axis=1).max() + 1)))

    def total_weight(self, rows: Array) -> float:
        return float(self._sizes.targets.take(rows).sum())

    def load_all(
        self, planned: Iterable[PlannedBatch], epoch: int, mean_weight: float, *, pin: bool
    ) -> Iterator[Batch]:
        load = partial(self.load, epoch=epoch, mean_weight=mean_weight)
        # With no workers there is no thread either, since it would share the global generators with the model.
        loaded = map_on_workers(load, planned, self._workers, pin=pin) if self._workers else map(load, planned)
        for batch in loaded:
            yield batch.pin_memory() if pin and not self._workers else batch

    def load(self, planned: PlannedBatch, epoch: int, mean_weight: float) -> Batch:
        real: list[int] = planned.rows.tolist()
        rows = real or [self._filler_row]
        packed = planned.sequence_bounds is not None
        size = planned.size if self._static_shapes and not packed else len(rows)
        examples, measured = [], []
        with kept_generators():
            for row in rows:
                examples.append(example := self._examples.read(row, epoch))
                measured.append((self._sizes.checked_lengths(row, example), self._sizes.count_targets(row, example)))
            # Copying the last row keeps sorted rows sorted. They are copies, as collate may take keys out of them.
            examples += [copy.copy(examples[-1]) for _ in range(size - len(rows))]
            measured += measured[-1:] * (size - len(rows))
            self._examples.seed_generators(epoch, rows)
            inputs = self._inputs(examples, rows, planned)

        # A batch with no real row keeps its labels, since a mean over none is NaN; its loss_scale is 0.
        labels = inputs.get("labels") if 0 < len(real) < size else None
        if isinstance(labels, Tensor) and labels.dtype == torch.int64 and labels.shape[:1] == (size,):
            inputs["labels"] = labels.index_fill(0, torch.arange(len(real), size), IGNORED_LABEL)

        lengths, targets = zip(*measured, strict=True)
        by_field = dict(zip(self._sizes.fields, np.array(lengths, np.int32).T.copy(), strict=True))
        weight = sum(targets[: len(real)])
        if packed:
            _refuse_padded_rows(inputs, size, planned, longest=int(np.max(lengths)))
        places = (planned.size if packed else size) * sum(planned.widths)
        return (PackedDatasetBatch if packed else DatasetBatch)(
            _scale=LossScale(weight / mean_weight if weight else 0.0),
            split=self._examples.split,
            num_rows=len(real),
            num_targets=weight,
            inputs=inputs,
            row_mask=torch.arange(size) < len(real),
            extras={},
            _facts=RowFacts(np.array(real, np.int64), by_field, places, weight, {}, False),
            _side=SideTensors({"targets": torch.tensor(targets)} if self._sizes.counts_targets else {}),
        )

    def _inputs(self, examples: list[Any], rows: list[int], planned: PlannedBatch) -> dict[str, Any]:
        bounds = list(range(len(examples) + 1))
        if planned.sequence_bounds is not None:
            bounds = planned.sequence_bounds.tolist() if len(planned.rows) else bounds
            bounds += bounds[-1:] * (planned.size + 1 - len(bounds))  # empty sequences fill a static shape
        known = {
            "widths": dict(zip(self._sizes.fields, planned.widths, strict=True)),
            "sequences": [slice(*ends) for ends in pairwise(bounds)],
        }
        options = {option: known[option] for option in self._options}
        with noting(f"collating the examples {rows} of {self._examples.split}"):
            inputs = self._collate(examples, **options)
        if not isinstance(inputs, Mapping):
            raise ValueError(
                f"collate must return a mapping, such as {{'frames': frames, 'labels': labels}}, "
                f"got a {type(inputs).__name__}"
            )
        return dict(inputs)


def _refuse_padded_rows(inputs: Mapping[str, Any], rows: int, planned: PlannedBatch, longest: int) -> None:
    for key, value in inputs.items() if rows > planned.size else ():
        shape = list(getattr(value, "shape", ()))
        by_row = key != "labels" and len(shape) > 1 and shape[0] == rows  # labels may have a column for each class
        if by_row and shape[1] == longest and rows * longest > planned.size * max(planned.widths):
            raise ValueError(
                f"Under Packed, collate must lay the rows end to end, but its {key!r} has a line for each row: "
                f"{shape}. That would exceed the budget. Use MaxTokens with a collate function that pads."
            )
