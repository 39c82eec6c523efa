"""Class weights are applied to a table, and not in the cache, since they may depend on which rows are used."""

from dataclasses import replace
from functools import partial

import numpy as np

from lightning_text_buckets.batching.mixing import EpochRows
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.loading.inputs import Derived, Inputs, PerRow
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import Selection


def class_totals(labels: Labels, classes: int, selection: Selection, epoch_rows: EpochRows) -> Array:
    """What each class weighs in an average epoch, before its own weight."""
    columns, rows = selection.table.columns, selection.rows
    weights = columns["weights"][rows].astype(float) if "weights" in columns else np.ones(len(rows))
    corpora = columns["corpus"][rows]
    seen = np.bincount(columns["corpus"][epoch_rows.of_epoch(0, 0)], minlength=corpora[-1] + 1)
    targets = labels.target_classes(selection.table).take(rows)
    weights = weights * (seen / np.bincount(corpora))[corpora]
    return np.bincount(targets.values, np.repeat(weights, targets.lengths), classes)


def weighted(selection: Selection, labels: Labels, by_class: Array) -> Selection:
    """Multiply each row's weight by the mean weight of its targets' classes."""
    columns, targets = dict(selection.table.columns), labels.target_classes(selection.table)
    rows = np.repeat(np.arange(len(targets.lengths)), targets.lengths)
    means = np.bincount(rows, by_class[targets.values], len(targets.lengths)) / targets.lengths.clip(1)
    columns["row weights"] = columns.get("weights", np.ones(len(means), np.float32))
    columns["weights"] = means.astype(np.float32) * columns["row weights"]
    return replace(selection, table=replace(selection.table, columns=columns))


def weight_inputs(by_class: Array) -> Inputs:
    """What ``Batch.reduce`` needs to give each of a row's labels the weight of its own class."""
    return {
        "row_weights": PerRow("row weights", to_model=False),
        "class_weights": Derived(partial(_constant, by_class), to_model=False),
    }


def _constant(value: Array, arrays: object) -> Array:
    return value
