"""From spans to the tags of their words, and from predicted tags back to spans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lightning_text_buckets.core.labels.classes import class_name
from lightning_text_buckets.core.labels.parsing import RowLabels
from lightning_text_buckets.core.learned import Learned, Rules
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.token_classification.annotations import read_annotations
from lightning_text_buckets.tasks.token_classification.tag_schemes import OUTSIDE, TagScheme, tag_scheme
from lightning_text_buckets.tasks.token_classification.tags import Tags


class TaggedText(NamedTuple):
    """A text, the characters that each of its words covers, and what a model gave for each word."""

    text: str
    starts: list[int]
    ends: list[int]
    values: Any


@dataclass(frozen=True)
class SpanTags(Tags):
    """The classes are ``O``, and ``B-`` and ``I-`` for each label of a span."""

    def check(self, table: ExampleTable, learned: Learned) -> None:
        """`tags_by_role` raises for a label that has no tags, since the classes may follow any scheme."""

    def read_prediction(self, value: Any, classes: Sequence[str]) -> Any:
        """Class numbers become entities."""
        if not isinstance(value, TaggedText):
            return value
        if not (isinstance(value.values, list) and all(isinstance(item, int) for item in value.values)):
            return value.values
        found = ((value.starts[first], value.ends[last], label) for first, last, label in _runs(value.values, classes))
        return [
            {"start": start, "end": end, "label": label, "text": value.text[start:end]} for start, end, label in found
        ]

    def read_scores(self, probabilities: Any, classes: Sequence[str]) -> tuple[Any, dict[str, Any]]:
        """Each label has a list, with its mean probability over the words of each entity."""
        numbers, by_class = super().read_scores(probabilities.values, classes)
        by_label = dict[str, Any]()
        for name, label in zip(classes, _scheme_of(classes).types, strict=True):
            by_label[label or name] = by_label.get(label or name, 0) + np.array(by_class[name])
        runs = _runs(numbers, classes)
        scores = {
            label: [own[first : last + 1].mean().item() for first, last, _ in runs] for label, own in by_label.items()
        }
        return probabilities._replace(values=numbers), scores

    def _refuse_ambiguous(self, names: list[str], where: Callable[[str], str], found: Sequence[RowLabels]) -> None:
        if names == [OUTSIDE]:
            raise CorpusError(f"{where(OUTSIDE)}: neither this row nor any other has a span. Check spans=")
        super()._refuse_ambiguous(names, where, found)

    def _parse(self, block: Block, rules: Rules) -> tuple[pa.Array, Array, int]:
        rows = read_annotations(block, self.columns[0])
        labels = (dict.fromkeys(span.label for span in row.spans) for row in rows)
        tags = [[OUTSIDE, *(f"{role}-{label}" for label in own for role in "BI")] for own in labels]
        return pa.array(tags, pa.large_list(pa.string())), np.array([not row.is_accepted for row in rows]), 0


def tags_by_role(classes: Sequence[str]) -> tuple[int, dict[str, list[int]]]:
    """The class number outside entities; and by label, those of an inner word, a last, a first and a lone one."""
    if (scheme := tag_scheme(classes)) is None or OUTSIDE not in scheme.roles:
        raise ValueError(f"For spans the classes are tags, as in ['O', 'B-PER', 'I-PER'], got {list(classes)!r:.200}")
    numbers = {meaning: number for number, meaning in enumerate(zip(scheme.roles, scheme.types, strict=True))}
    found = {}
    for label in {label for role, label in numbers if role != OUTSIDE}:
        # A scheme may lack a role, as BIO lacks E. The first in each string that it has stands in.
        choices = ("IBES", "EIBS", "BIES", "SBEI")
        found[label] = [next(numbers[role, label] for role in own if (role, label) in numbers) for own in choices]
    is_outside = [role == OUTSIDE and tag not in scheme.strays for tag, role in zip(classes, scheme.roles, strict=True)]
    return int(np.argmax(is_outside)), found


def _scheme_of(classes: Sequence[str]) -> TagScheme:
    """Where tags mark no entities, as parts of speech do not, each word is a span."""
    return tag_scheme(classes) or TagScheme(["S"] * len(classes), list(classes), [])


def _runs(numbers: list[int], classes: Sequence[str]) -> list[tuple[int, int, str]]:
    """The first word, the last word and the label of each entity."""
    for number in set(numbers):
        class_name(number, classes)
    scheme = _scheme_of(classes)
    bounds = scheme.entities(np.array(numbers, np.int64), np.zeros(len(numbers)))
    return [(first, last, scheme.types[numbers[first]]) for first, last in np.transpose(bounds).tolist()]
