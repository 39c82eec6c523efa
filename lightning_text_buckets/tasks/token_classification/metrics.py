"""Scores for named entities, counted as the CoNLL script and seqeval count them."""

from collections.abc import Sequence, Set

import numpy as np

from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tasks.token_classification.tag_schemes import TagScheme, tag_scheme

Entity = tuple[int, int, int, str]  # its row, its start, its end and its type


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
    return entity_scores(*(entities(scheme, each, sentences, words, words + 1) for each in (predicted, true)))


def entities(scheme: TagScheme, numbers: Array, rows: Array, starts: Array, ends: Array) -> set[Entity]:
    """From the class number, the row, the start and the end of each word, in any order."""
    order = np.lexsort([starts, rows])
    first, last = (order[each] for each in scheme.entities(numbers[order], rows[order]))
    types = [scheme.types[number] for number in numbers[first].tolist()]
    return set(zip(rows[first].tolist(), starts[first].tolist(), ends[last].tolist(), types, strict=True))


def entity_scores(predicted: Set[Entity], true: Set[Entity]) -> dict[str, float]:
    hits = len(predicted & true)
    return {
        "entity_precision": hits / max(len(predicted), 1),
        "entity_recall": hits / max(len(true), 1),
        "entity_f1": 2 * hits / max(len(predicted) + len(true), 1),
    }
