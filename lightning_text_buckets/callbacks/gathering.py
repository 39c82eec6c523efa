"""From what ``predict_step`` returns for each batch to one prediction for each input row, in the user's terms."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.loading.batch import Batch, exact_extras


class RowPart(NamedTuple):
    """What one row of a batch adds to the prediction of an input row."""

    row: int
    value: Any
    extras: Mapping[Any, Any]


class PredictedRow(NamedTuple):
    prediction: Any
    scores: Mapping[str, Any]
    extras: Mapping[Any, Any]


def check_scores(data: TextDataModule | None) -> None:
    if not getattr(data, "classes", None):
        raise ValueError("scores are the probabilities of classes, so predict needs a DataModule that has classes")


def ask_for_scores(model: Any, asked: bool) -> None:
    """A model without this switch must return probabilities by itself."""
    if hasattr(model, "predicts_scores"):
        model.predicts_scores = asked


def row_parts(batch: Batch, outputs: Any, data: TextDataModule | None) -> list[RowPart]:
    """``batch`` is as the loader made it, before any transform."""
    if not batch.num_rows:
        return []
    values, extras = _rows_of(outputs, batch.num_rows, len(batch.row_mask)), exact_extras(batch)
    rows = zip(batch.indices.tolist(), data.prediction_parts(batch, values) if data else values, strict=True)
    return [
        RowPart(row, value, {name: column[at] for name, column in extras.items()})
        for at, (row, value) in enumerate(rows)
    ]


def joined_rows(
    parts: Iterable[RowPart], rows: range, data: TextDataModule | None, *, scores: bool
) -> Iterator[PredictedRow]:
    """The prediction of each of ``rows``, and of any later row that has a part. A row without a part has None."""
    by_row = defaultdict[int, list[RowPart]](list)
    for part in parts:
        by_row[part.row].append(part)
    for row in range(rows.start, max(rows.stop, max(by_row, default=-1) + 1)):
        if (own := by_row.pop(row, None)) is None:
            yield PredictedRow(None, {}, {})
            continue
        value, by_class = own[0].value, dict[str, Any]()
        if data is not None:
            value = data.join_prediction([part.value for part in own])
            value, by_class = data.read_scores(value) if scores else (value, {})
            value = data.read_prediction(value)
        yield PredictedRow(value, by_class, own[0].extras)


def _rows_of(outputs: Any, real: int, with_filler: int) -> list[Any]:
    """The real rows of a step's outputs, in plain values."""
    if isinstance(outputs, Mapping):
        columns = [_rows_of(column, real, with_filler) for column in outputs.values()]
        return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    rows = plain(outputs)
    if isinstance(outputs, tuple) or not isinstance(rows, list) or len(rows) not in (real, with_filler):
        raise ValueError(
            f"predict_step must return a tensor or list with an item for each of the batch's "
            f"{real} rows, or a dict of those, got {outputs!r:.80}"
        )
    return rows[:real]
