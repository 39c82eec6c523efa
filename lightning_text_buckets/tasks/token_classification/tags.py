"""The labels of a task with a tag for each word."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.labels import ambiguous, classes as class_rules
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.core.labels.parsing import RowLabels, as_lists
from lightning_text_buckets.core.labels.scores import checked_probabilities
from lightning_text_buckets.core.learned import Rules
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.token_classification.tag_schemes import OUTSIDE, tag_scheme


@dataclass(frozen=True)
class Tags(Labels):
    """A row's tags are read as several labels are, but in order, and any sign may be a tag."""

    kind: Any = "tags"

    list_separator: ClassVar[str] = " "

    def target_classes(self, table: ExampleTable) -> Ragged:
        column = table.fields["text"]
        labels = column.values["labels"][spans(column.starts, column.lengths)]
        return Ragged(labels[labels != IGNORED_LABEL], table.targets)

    def read_prediction(self, value: Any, classes: Sequence[str]) -> Any:
        """Class numbers become their names."""
        are_numbers = isinstance(value, list) and all(isinstance(item, int) for item in value)
        return [class_rules.class_name(number, classes) for number in value] if are_numbers else value

    def read_scores(self, probabilities: Any, classes: Sequence[str]) -> tuple[Any, dict[str, Any]]:
        """Each class has a list, with a probability for each word."""
        shape = len(probabilities), len(classes)
        found = checked_probabilities(probabilities or np.empty(shape), shape, add_up=True)
        return found.argmax(1).tolist(), dict(zip(classes, found.T.tolist(), strict=True))

    def _refuse_ambiguous(self, names: list[str], where: Callable[[str], str], found: Sequence[RowLabels]) -> None:
        if "-100" in names:
            raise CorpusError(f"{where('-100')}: -100 is no tag. Give a tag for each word, not for each token")
        if scheme := tag_scheme(names):
            for stray in scheme.strays:
                raise CorpusError(
                    f"{where(stray)}: the tag {stray!r} in this sentence does not fit the scheme of the other tags, "
                    f"so it marks no entity. Mend it. If it is meant, list all tags with classes="
                )
            # Only where tags mark entities, since parts of speech may differ in case alone, or be punctuation.
            ambiguous.refuse_other_spellings(names, where)
            tag_of = dict(zip(scheme.types, names, strict=True))  # B-PER and I-per would be two types
            ambiguous.refuse_other_spellings(list(filter(None, tag_of)), lambda name: where(tag_of[name]))

    def _in_order(self, names: list[str]) -> list[str]:
        return sorted(class_rules.in_order(names), key=lambda name: name != OUTSIDE)

    def _parse(self, block: Block, rules: Rules) -> tuple[pa.Array, Array, int]:
        (column, *others) = block.fields["tags"]
        if others:
            raise CorpusError(f"{block.locate(0)}: tags takes one file, got {len(others) + 1}")
        if pa.types.is_string(column.type):
            column = pc.replace_substring(column, "\t", " ")
        return as_lists(column, " ", block.locate), np.zeros(len(block), dtype=bool), 0
