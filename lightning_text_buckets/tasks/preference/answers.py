"""The answers of a batch of pairs as rows of their own, laid out so that a decoder computes each prompt once."""

from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.batching import PlannedBatch
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.loading.host import on_host, to_device
from lightning_text_buckets.loading.inputs import Inputs, PerToken, Tokens
from lightning_text_buckets.loading.packing import PackedBatch, Packing
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged, common_start
from lightning_text_buckets.store.table import ExampleTable

# Padding reaches no result, so any id serves for it.
_INPUTS: Inputs = {"input_ids": Tokens("text", 0), "labels": PerToken("text", "labels", pad=IGNORED_LABEL, causal=True)}
_SHARING = Packing(flat=False, static_rows=None, shares_prefixes=True, makes_mask=False)


class Answers(NamedTuple):
    """Two rows for each real pair: its chosen answer, and then its rejected one.

    Attributes:
        rows: Their batch. What both rows of a pair begin with has no labels, since it cancels in their margin.
        places: For each pair as it was given, its place among the pairs of ``rows``.
        filler: How many rows of filler the pairs were followed by.
    """

    rows: Batch
    places: Tensor
    filler: int

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def of(cls, pairs: Batch, sharing_width: int | None) -> "Answers":
        """With a ``sharing_width``, the pairs fill sequences of about that width. Otherwise the rows are padded."""
        (chosen, rejected), labels = _sides(pairs)
        common = np.minimum(common_start(chosen, rejected), common_start(*labels))
        table, count, device = _table(chosen, rejected, labels, common), len(common), pairs.row_mask.device
        if sharing_width is None:
            order, width = np.arange(count), int(max(chosen.lengths.max(), rejected.lengths.max()))
            planned = PlannedBatch(np.arange(2 * count), 2 * count, (width,))
            rows = Collator(_INPUTS).collate(table, planned, 1.0).to(device)
        else:
            shared = np.maximum(common - 1, 0)  # each row computes the token that predicts its first label
            order, bounds, width = _sequences(chosen.lengths + rejected.lengths - shared, sharing_width)
            numbers, shared = _in_turn(2 * order, 2 * order + 1), _in_turn(np.zeros_like(order), shared[order])
            planned = PlannedBatch(numbers, len(bounds) - 1, (width,), 2 * bounds, shared)
            rows = Collator(_INPUTS, packing=_SHARING).collate(table, planned, 1.0).to(device)
            rows["attention_mask"] = rows.block_mask(causal=True)
        return cls(rows, to_device(order.argsort(), device), len(pairs.row_mask) - count)

    def by_pair(self, values: Tensor) -> Tensor:
        """From a value for each of the ``rows`` to ``[pairs, 2]``, in the order of the pairs and with 0 for filler."""
        return F.pad(values.view(-1, 2)[self.places], (0, 0, 0, self.filler))


def pair_digests(pairs: Batch) -> Array:
    """For each real pair, a digest of its ids and labels."""
    ids, labels = _sides(pairs)
    parts = [np.split(each.values, each.starts[1:]) for each in (*ids, *labels)]
    rows = (np.concatenate([[len(row[0])], *row]).tobytes() for row in zip(*parts, strict=True))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64)[: pairs.num_rows].view(np.int64)


def _sides(pairs: Batch) -> tuple[list[Ragged], list[Ragged]]:
    """The ids of both answers, and their labels. A batch of filler gives one pair, so that the network still runs."""
    if "rejected_ids" not in pairs:
        raise ValueError(f"This objective needs the pairs of a PreferenceDataModule, and got {pairs!r}")
    count, ids, labels = max(pairs.num_rows, 1), [], []
    for field, key, mask in ("chosen", "input_ids", "attention_mask"), ("rejected", "rejected_ids", "rejected_mask"):
        if isinstance(pairs, PackedBatch):
            segments = on_host(pairs.segment_ids_of(field))
        else:
            segments = on_host(pairs[mask]) * np.arange(1, len(pairs.row_mask) + 1)[:, None]
        is_real = (segments > 0) & (segments <= count)
        ids.append(row := Ragged(on_host(pairs[key])[is_real], np.bincount(segments[is_real], minlength=count + 1)[1:]))
        given = pairs.get(f"{field}_labels")
        values = np.full_like(row.values, IGNORED_LABEL) if given is None else on_host(given)[is_real]
        labels.append(Ragged(values, row.lengths))
    return ids, labels


def _table(chosen: Ragged, rejected: Ragged, labels: list[Ragged], common: Array) -> ExampleTable:
    ignored = Ragged(np.full(common.sum(), IGNORED_LABEL), common)
    own = Ragged.concatenate([part for each in labels for part in (ignored, each.last(each.lengths - common))])
    ids = Ragged(Ragged.concatenate([chosen, rejected]).values, _in_turn(chosen.lengths, rejected.lengths))
    column = TokenColumn.uncut(ids).with_values(labels=own.values)
    return ExampleTable({"text": column}, ids.keep(own.values != IGNORED_LABEL).lengths, {}, str)


def _sequences(sizes: Array, most: int) -> tuple[Array, Array, int]:
    """Deal the largest pair to the emptiest sequence. Gives their order, the sequences' bounds in it, and the width."""
    totals, homes = np.zeros(min(len(sizes), -(-sizes.sum() // most)), np.int64), np.zeros_like(sizes)
    for pair in np.argsort(-sizes, kind="stable"):
        homes[pair] = home = totals.argmin()
        totals[home] += sizes[pair]
    return homes.argsort(kind="stable"), np.append(0, np.bincount(homes).cumsum()), int(totals.max())


def _in_turn(first: Array, second: Array) -> Array:
    return np.stack([first, second], 1).ravel()
