"""What tagging is for listed words and for raw text alike: windows, in one of which each word has its tag."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_text_buckets.core.context import Context
from lightning_text_buckets.core.field import as_columns
from lightning_text_buckets.core.parts import Part
from lightning_text_buckets.core.task import Task
from lightning_text_buckets.corpus import Block
from lightning_text_buckets.loading.batch import IGNORED_LABEL, NO_WORD
from lightning_text_buckets.loading.inputs import Inputs, PerToken
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.token_classification.words import Words


@dataclass(frozen=True)
class TaggingTask(Task):
    """Its one field is ``text``. Each word adds one term to the loss, in the window where it has most context."""

    evaluates_as_trained = True
    windows = "always"
    default_overlap = 0.25

    def inputs(self, context: Context) -> Inputs:
        labels = {} if context.split == "predict" else {"labels": PerToken("text", "labels", pad=IGNORED_LABEL)}
        side = {"word_ids": PerToken("text", "word_ids", pad=NO_WORD, to_model=False)}
        if context.split != "train":
            side["has_tag"] = PerToken("text", "has_tag", to_model=False)
        return {**labels, **context.text_inputs(), **side}

    def merge(self, parts: Sequence[Part]) -> Any:
        """What was predicted at the first token of each word, in the order of the words."""
        return by_word(parts, [part.value for part in parts])

    def _check_columns(self, *options: str) -> None:
        for name in options:
            if (column := getattr(self, name)) is not None and as_columns(name, column) != (column,):
                raise ValueError(f"{name} takes one column, got {column!r}")

    def _table(
        self,
        words: Words,
        tags: Array | None,
        block: Block,
        context: Context,
        strings: Mapping[str, Sequence[str]] | None = None,
        **masks: Mapping[str, Array],
    ) -> ExampleTable:
        """``strings`` and ``masks`` have an item for each row. Only its first window gets the string."""
        word_ids = words.column.values["word_ids"]
        is_first = words.at_first_tokens(np.ones(len(words.firsts)), 0).astype(bool)
        windows = context.windows(words.column, block, breaks=is_first | (word_ids == NO_WORD))
        has_tag = is_first[windows.sources] & windows.central
        values = {"has_tag": has_tag.astype(np.uint8)}
        if tags is not None:
            labels = words.at_first_tokens(tags, IGNORED_LABEL)
            values["labels"] = np.where(has_tag, labels[windows.sources], IGNORED_LABEL)
        opens_row = (np.diff(windows.rows, prepend=-1) > 0).astype(np.int32)
        columns = {}
        for name, by_row in (strings or {}).items():
            whole = Strings.from_lists([each] for each in by_row)
            columns[name] = Strings(whole.utf8, whole.sizes, opens_row)
        masks = masks | {"untrainable": {"having no words": words.counts == 0}}
        by_window: Any = {kind: {why: windows.take(mask) for why, mask in own.items()} for kind, own in masks.items()}
        return windows.table("text", block, windows.sums(has_tag), columns, values=values, **by_window)


def by_word(parts: Sequence[Part], values: Sequence[Any]) -> Any:
    """From a value for each token of each window, or a dict of those, to one for each word."""
    if isinstance(values[0], dict):
        return {key: by_word(parts, [each[key] for each in values]) for key in values[0]}
    found: dict[int, Any] = {}
    for part, value in zip(parts, values, strict=True):
        word_ids, has_tag = part.side["word_ids"], part.side["has_tag"]
        if not isinstance(value, list) or len(value) != len(word_ids):
            raise ValueError(
                f"predict_step must return a value for each of a row's {len(word_ids)} tokens, got {value!r:.80}"
            )
        found |= {word: item for word, item, is_kept in zip(word_ids, value, has_tag, strict=True) if is_kept}
    return [found[word] for word in sorted(found)]
