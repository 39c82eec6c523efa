"""What a model gave for each row of a batch, on its way to one result for each input row."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.loading.batch import Batch


class Part(NamedTuple):
    """What a model gave for one row of a batch, that row's values in ``batch.side``, and its input row's number."""

    value: Any
    side: Mapping[str, Any]
    row: int = 0


def parts_of(batch: Batch, values: Any) -> list[Part]:
    """A part for each real row, from a tensor or a list with an item for each. ``Task.merge`` takes them.

    Where ``Objective.compare`` returns these as its predictions, the metrics get one merged prediction and one
    reference for each input row, whichever batches and ranks its windows were in.
    """
    side = {key: plain(each) for key, each in batch.side_by_row().items() if not isinstance(each, Mapping | None)}
    side = {key: rows for key, rows in side.items() if len(rows) in (batch.num_rows, len(batch.row_mask))}
    items = values.tolist() if isinstance(values, Tensor) else values
    return [
        Part(items[at], {key: rows[at] for key, rows in side.items()}, row)
        for at, row in enumerate(batch.indices.tolist())
    ]


def by_input_row(parts: Iterable[Part]) -> dict[int, list[Part]]:
    """The parts of each input row, in the order of the rows."""
    found = defaultdict[int, list[Part]](list)
    for part in parts:
        found[part.row].append(part)
    return dict(sorted(found.items()))
