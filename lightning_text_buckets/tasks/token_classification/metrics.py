"""Scores for named entities, counted as the CoNLL script and seqeval count them."""

from collections.abc import Sequence

import numpy as np

from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tasks.token_classification.tag_schemes import OUTSIDE, tag_scheme


def entity_metrics(
    tags: Sequence[str], predicted: Array, true: Array, sentences: Array, words: Array
) -> dict[str, float]:
    """An entity is right if its type and both its ends are. There are no scores for tags such as parts of speech.

    Args:
        tags: The name of each class number.
        predicted, true: The class numbers of all words, in any order.
        sentences, words: The number of each word's sentence, and its number in it.
    """
    if (scheme := tag_scheme(tags)) is None:
        return {}
    roles, types = np.array(scheme.roles), np.unique(scheme.types, return_inverse=True)[1]
    order = np.lexsort([words, sentences])
    ours, theirs = (_entities(roles[each[order]], types[each[order]], sentences[order]) for each in (predicted, true))
    hits = len(ours & theirs)
    return {
        "entity_precision": hits / max(len(ours), 1),
        "entity_recall": hits / max(len(theirs), 1),
        "entity_f1": 2 * hits / max(len(ours) + len(theirs), 1),
    }


def _entities(roles: Array, types: Array, sentences: Array) -> set[tuple[int, ...]]:
    """The first word, the last word and the type of each."""
    inside = roles != OUTSIDE
    joined = np.isin(roles[:-1], ["B", "I"]) & np.isin(roles[1:], ["I", "E"])
    joined &= (types[:-1] == types[1:]) & (sentences[:-1] == sentences[1:])
    first, last = np.flatnonzero(inside & ~np.append(False, joined)), np.flatnonzero(inside & ~np.append(joined, False))
    return set(zip(first.tolist(), last.tolist(), types[first].tolist(), strict=True))
