"""Sentences with a tag for each word."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.labels.weights import GivenWeights
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.options import LEARNED, NOT_ENCODED
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.store.ragged import row_lengths
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.token_classification.tagging import TaggingTask
from lightning_text_buckets.tasks.token_classification.tags import Tags
from lightning_text_buckets.tasks.token_classification.words import tokenize_words, words_in
from lightning_text_buckets.tokens import Text

_FEWEST_LONE_WORDS = 10
_FEWEST_LONE_WORDS_BESIDE_TAGS = 3


@dataclass(frozen=True)
class TokenClassificationTask(TaggingTask):
    """The corpus lists the words and their tags."""

    words: Column | None = None
    tags: Column | None = None
    classes: Sequence[Any] | None = field(default=None, metadata=LEARNED)
    class_weights: GivenWeights = field(default=None, metadata=NOT_ENCODED)

    def __post_init__(self) -> None:
        self._check_columns("words", "tags")
        self._set(classes=self.labelling.classes, class_weights=self.labelling.weights)

    @cached_property
    def labelling(self) -> Tags:
        return Tags("tags" if self.tags is None else self.tags, classes=self.classes, weights=self.class_weights)

    def columns(self, split: SplitName) -> WantedColumns:
        words, tags, required = self.words, self.tags, split != "predict"
        return {
            "words": Wanted(("words",), "words", position=0) if words is None else Wanted((words,), "words"),
            "tags": Wanted(("tags" if tags is None else tags,), "label", required, 1 if tags is None else None),
        }

    def texts(self, block: Block, name: str) -> list[Text]:
        return [words_in(block)]

    def check_file(self, blocks: Iterator[Block], split: SplitName) -> Iterator[Block]:
        """A table with a word in each row would be read as sentences of one word, with no context to learn from."""
        for number, block in enumerate(blocks):
            is_text, has_tags = pa.types.is_string(block.fields["words"][0].type), split != "predict"
            fewest = _FEWEST_LONE_WORDS_BESIDE_TAGS if is_text and has_tags else _FEWEST_LONE_WORDS
            is_doubted = not number and (is_text or has_tags) and len(block) >= fewest
            if is_doubted and all(row_lengths(words_in(rows)).max() <= 1 for rows in (block[:fewest], block)):
                raise CorpusError(
                    f"{block.locate(0)}: each row has one word, but a row is a sentence. Give each row the list of its "
                    "sentence's words, or save the corpus as CoNLL, with a blank line after each sentence. For words "
                    "that stand alone, use ClassificationDataModule"
                )
            yield block

    def encode(self, block: Block, context: Context) -> ExampleTable:
        words = tokenize_words(words_in(block), block, context)
        if context.split == "predict":
            return self._table(words, None, block, context)
        tags, counts = self.labelling.encode(block, context.learned)["labels"], words.counts
        if (wrong := np.flatnonzero(tags.lengths != counts)).size:
            row = int(wrong[0])
            raise CorpusError(f"{block.locate(row)}: there are {counts[row]} words, but {tags.lengths[row]} tags")
        return self._table(words, tags.values, block, context)

    def objective(self, context: Context) -> Objective:
        return Objective.of("token_classification")
