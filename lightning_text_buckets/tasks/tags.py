"""The labels of a task with a tag for each word."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus import Block, Column, CorpusError
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks import classes as class_rules
from lightning_text_buckets.tasks.label_text import Written, as_lists
from lightning_text_buckets.tasks.labels import Labels

_OUTSIDE = "O"


class Tags(Labels):
    """A row's tags are read as several labels are, but in order, and any sign may be a tag."""

    def __init__(self, column: Column, classes: Sequence[Any] | None) -> None:
        options: dict[str, Any] = {"unlabelled": None, "multi_hot": False, "decimal_comma": False}
        super().__init__("multilabel", [column], classes=classes, separator=" ", **options)

    @property
    def key(self) -> list[Any]:
        return ["tags"]

    def learn_classes(self, tables: Sequence[ExampleTable], listed: Sequence[str]) -> None:
        """Those that the files have ``listed``; or else ``O`` first, and the rest sorted."""
        found = [Written.of(table.columns["labels"].lists, table.locate) for table in tables]
        names = {name for each in found for name in each.names} - set(listed)
        for each in found:
            if "-100" in each.names:
                raise CorpusError(f"{each.where('-100')}: -100 is no tag. Give a tag for each word, not for each token")
        if all(isinstance(class_rules.spelled_value(name), int) for name in names):
            others = sorted(names, key=float)
        else:
            others = sorted(names, key=lambda name: (name != _OUTSIDE, name))
        self.classes, self.declared = [*listed, *others], bool(listed)
        if not self.classes:
            raise CorpusError(f"{tables[0].locate(0)}: neither this row nor any other has a tag")

    def _parse(self, block: Block) -> tuple[pa.Array, Array, int]:
        (column, *others) = block.fields["tags"]
        if others:
            raise CorpusError(f"{block.locate(0)}: tags takes one file, got {len(others) + 1}")
        if pa.types.is_string(column.type):
            column = pc.replace_substring(column, "\t", " ")
        return as_lists(column, " ", block.locate), np.zeros(len(block), dtype=bool), 0
