"""What turns planned batches into real ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from lightning_text_buckets.batching import PlannedBatch
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.loading.prefetch import prefetch_batches
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable


class BatchSource(Protocol):
    """The rows of one split. ``mean_weight`` is that of the epoch's batches, from which ``loss_scale`` follows."""

    def total_weight(self, rows: Array) -> float:
        """The weights of all the targets of some rows, added up."""

    def load(self, planned: PlannedBatch, epoch: int, mean_weight: float) -> Batch:
        """Make one batch, on the spot."""

    def load_all(
        self, planned: Iterable[PlannedBatch], epoch: int, mean_weight: float, *, pin: bool
    ) -> Iterator[Batch]:
        """Make batches in order, ahead of their use where that pays."""


@dataclass(frozen=True)
class TableSource:
    """Batches of an ``ExampleTable``."""

    table: ExampleTable
    collator: Collator

    def total_weight(self, rows: Array) -> float:
        return self.table.total_weight(rows)

    def load(self, planned: PlannedBatch, epoch: int, mean_weight: float) -> Batch:
        return self.collator.collate(self.table, planned, mean_weight, epoch)

    def load_all(
        self, planned: Iterable[PlannedBatch], epoch: int, mean_weight: float, *, pin: bool
    ) -> Iterator[Batch]:
        return prefetch_batches((self.load(batch, epoch, mean_weight) for batch in planned), pin=pin)
