"""The labels of a task with a tag for each word."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.core.labels import ambiguous as ambiguous_labels, classes as class_rules
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.core.labels.parsing import Written, as_lists
from lightning_text_buckets.corpus import Block, Column, CorpusError
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.tasks.token_classification.tag_schemes import OUTSIDE, tag_scheme


class Tags(Labels):
    """A row's tags are read as several labels are, but in order, and any sign may be a tag."""

    def __init__(self, column: Column, classes: Sequence[Any] | None) -> None:
        options: dict[str, Any] = {"unlabelled": None, "multi_hot": False, "decimal_comma": False}
        super().__init__("multilabel", [column], classes=classes, separator=" ", **options)

    @property
    def key(self) -> list[Any]:
        return ["tags"]

    def _refuse_ambiguous(self, names: list[str], where: Callable[[str], str], found: Sequence[Written]) -> None:
        if "-100" in names:
            raise CorpusError(f"{where('-100')}: -100 is no tag. Give a tag for each word, not for each token")
        if scheme := tag_scheme(names):
            for stray in scheme.strays:
                raise CorpusError(
                    f"{where(stray)}: the tag {stray!r} in this sentence does not fit the scheme of the other tags, "
                    f"so it marks no entity. Mend it. If it is meant, list all tags with classes="
                )
            # Only where tags mark entities, since parts of speech may differ in case alone, or be punctuation.
            ambiguous_labels.refuse_other_spellings(names, where)

    def _in_order(self, names: list[str]) -> list[str]:
        return sorted(class_rules.in_order(names), key=lambda name: name != OUTSIDE)

    def _parse(self, block: Block) -> tuple[pa.Array, Array, int]:
        (column, *others) = block.fields["tags"]
        if others:
            raise CorpusError(f"{block.locate(0)}: tags takes one file, got {len(others) + 1}")
        if pa.types.is_string(column.type):
            column = pc.replace_substring(column, "\t", " ")
        return as_lists(column, " ", block.locate), np.zeros(len(block), dtype=bool), 0
