"""Scores retrieval: each distinct anchor of a split searches all its distinct positives and negatives."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_text_buckets.tasks.embedding.contrast import Encoded, matches, similarities

_CUTOFFS = (1, 5, 10)
_SCORES_AT_ONCE = 1 << 24
_TIE = 1e-6  # rounding, which differs with the shapes of the batches, must not decide between equal vectors


def retrieval_metrics(batches: Sequence[Encoded], weights: Tensor, scale: float) -> dict[str, float]:
    """The loss, which is a weighted mean over the rows; and recall and MRR, which are means over the anchors."""
    keys, firsts = np.unique(np.concatenate([each.candidate_keys for each in batches]), return_index=True)
    candidates = torch.cat([each.candidates for each in batches])[firsts]
    by_row = np.concatenate([each.pairs for each in batches])
    pairs, first_rows, pair_of_row = np.unique(by_row, return_index=True, return_inverse=True, axis=0)
    anchors = torch.cat([each.anchors for each in batches])[first_rows]

    losses, wrong_ahead, size = [], [], max(_SCORES_AT_ONCE // max(len(keys), len(pairs)), 1)
    for chunk in (slice(start, start + size) for start in range(0, len(pairs), size)):
        scores = similarities(anchors[chunk], candidates)
        right = scores.gather(1, torch.from_numpy(keys.searchsorted(pairs[chunk, 1:])))
        scores.masked_fill_(torch.from_numpy(matches(pairs[chunk, 0], pairs, keys)), -torch.inf)
        wrong_ahead.append((~(scores < right - _TIE)).sum(1))  # a tie is lost, and so is a NaN
        losses.append((torch.cat([right, scores], 1) * scale).logsumexp(1) - right[:, 0] * scale)
    loss = (torch.cat(losses)[pair_of_row.flatten()].double() * weights).sum() / (weights.sum() or 1)

    # The pairs are sorted by anchor. Among an anchor's positives, each stands behind those that are nearer.
    _, starts, counts = np.unique(pairs[:, 0], return_index=True, return_counts=True)
    ahead, start = torch.cat(wrong_ahead).numpy(), starts.repeat(counts)
    ranks = 1 + ahead[np.lexsort((ahead, start))] + np.arange(len(ahead)) - start
    recalls = {f"recall_at_{k}": np.mean(np.add.reduceat(ranks <= k, starts, dtype=float) / counts) for k in _CUTOFFS}
    return {"loss": float(loss), **recalls, "mrr": np.mean(1 / ranks[starts])}
