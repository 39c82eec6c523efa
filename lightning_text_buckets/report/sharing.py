"""What sharing prefixes would save a run that does not share them."""

import numpy as np

from lightning_text_buckets.batching import Packed, Planner
from lightning_text_buckets.batching.default_budget import budget_for_training
from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.loading.keys import causal_labels, find_prefixes
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable

_MOST_TOKENS = 1 << 24
_RUNS = 16


def shareable_share(table: ExampleTable, rows: Array, collator: Collator, budget: int) -> float:
    """The share of the rows' tokens that ``Packed(budget, share_prefixes=True)`` would not compute.

    A large corpus is judged by runs of consecutive rows. That misses rows which begin alike but lie far apart.
    """
    if len(table.fields) > 1 or not causal_labels(collator.inputs) or collator.augmentation is not None:
        return 0.0
    if (tokens := int(table.lengths(rows).sum())) > _MOST_TOKENS:
        run = max(len(rows) * _MOST_TOKENS // tokens // _RUNS, 1)
        rows = np.sort(rows)[spans(np.arange(_RUNS) * len(rows) // _RUNS, np.full(_RUNS, run))]
    distinct, copies = np.unique(rows, return_inverse=True)  # a mix repeats rows
    lengths, prefixes = table.lengths(rows), find_prefixes(table, collator.inputs, distinct).take(copies)
    policy = Packed(max(budget, budget_for_training(lengths, 1, prefixes), int(lengths.max())), share_prefixes=True)
    return Planner(lengths, policy, shuffle=False, keys=prefixes).plan(0).shared_tokens / max(int(lengths.sum()), 1)
