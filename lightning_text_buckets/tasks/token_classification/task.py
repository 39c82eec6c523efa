"""Sentences with a tag for each word."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import as_columns
from lightning_text_buckets.core.labels.parsing import saved_items
from lightning_text_buckets.core.labels.weights import GivenWeights
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.options import LEARNED, NOT_ENCODED
from lightning_text_buckets.core.task import Part, Task
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL, NO_WORD
from lightning_text_buckets.loading.inputs import Inputs, PerToken
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged, distinct, row_lengths
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.token_classification.tags import Tags
from lightning_text_buckets.tokens import BadRow, FieldEncoder, Text
from lightning_text_buckets.tokens.base import holds_ids

_FEWEST_LONE_WORDS = 10
_FEWEST_LONE_WORDS_BESIDE_TAGS = 3


@dataclass(frozen=True)
class TokenClassificationTask(Task):
    """Its one field is ``text``, and each word adds one term to the loss. A long sentence becomes several rows."""

    words: Column | None = None
    tags: Column | None = None
    classes: Sequence[Any] | None = field(default=None, metadata=LEARNED)
    class_weights: GivenWeights = field(default=None, metadata=NOT_ENCODED)

    evaluates_as_trained = True
    windows = "always"

    def __post_init__(self) -> None:
        for name, column in ("words", self.words), ("tags", self.tags):
            if column is not None and as_columns(name, column) != (column,):
                raise ValueError(f"{name} takes one column, got {column!r}")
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
        return [_words_in(block)]

    def check_file(self, blocks: Iterator[Block], split: SplitName) -> Iterator[Block]:
        """A table with a word in each row would be read as sentences of one word, with no context to learn from."""
        for number, block in enumerate(blocks):
            is_text, has_tags = pa.types.is_string(block.fields["words"][0].type), split != "predict"
            fewest = _FEWEST_LONE_WORDS_BESIDE_TAGS if is_text and has_tags else _FEWEST_LONE_WORDS
            is_doubted = not number and (is_text or has_tags) and len(block) >= fewest
            if is_doubted and all(row_lengths(_words_in(rows)).max() <= 1 for rows in (block[:fewest], block)):
                raise CorpusError(
                    f"{block.locate(0)}: each row has one word, but a row is a sentence. Give each row the list of its "
                    "sentence's words, or save the corpus as CoNLL, with a blank line after each sentence. For words "
                    "that stand alone, use ClassificationDataModule"
                )
            yield block

    def encode(self, block: Block, context: Context) -> ExampleTable:
        encoder, sentences = context.encoders["text"], _words_in(block)
        word_counts = row_lengths(sentences)
        tags = None if context.split == "predict" else self.labelling.encode(block, context.learned)["labels"]
        if tags is not None and (wrong := np.flatnonzero(tags.lengths != word_counts)).size:
            row = int(wrong[0])
            raise CorpusError(f"{block.locate(row)}: there are {word_counts[row]} words, but {tags.lengths[row]} tags")
        whole_words, (start, end) = _tokenize_words(sentences, encoder, block), encoder.special_ids
        room = (context.limits.max_length["text"] or 2**31) - len(start) - len(end)
        if room < 1:
            raise ValueError(f"max_length must be at least {len(start) + len(end) + 1}, to hold a token of a word")
        words = whole_words.first(np.minimum(whole_words.lengths, room))
        input_rows, words_in_row = _cut_between_words(Ragged(words.lengths, word_counts), room)
        row_ids = words.merge(words_in_row)

        def in_rows(values: Array, before: Sequence[int], after: Sequence[int]) -> Ragged:
            count = len(input_rows)
            first, last = (Ragged.repeated(each, count) for each in (before, after))
            return Ragged.concatenate([first, Ragged(values, row_ids.lengths), last])

        def per_token(values: Array, special: int) -> Array:
            return in_rows(values, [special] * len(start), [special] * len(end)).values.astype(np.int32)

        word_numbers = np.repeat(spans(np.zeros_like(word_counts), word_counts), words.lengths)
        values = {"word_ids": per_token(word_numbers, NO_WORD)}
        if tags is not None:
            labels = np.full(len(words.values), IGNORED_LABEL)
            labels[words.starts] = tags.values
            values["labels"] = per_token(labels, IGNORED_LABEL)
        ids, empty = in_rows(words.values, start, end), words_in_row == 0
        full_lengths = whole_words.merge(word_counts).lengths[input_rows] + len(start) + len(end)
        lengths = ids.lengths.astype(np.int32), ids.lengths.astype(np.int32)
        fields = {"text": TokenColumn(ids.values.astype(encoder.dtype), ids.starts, *lengths, empty, values)}
        targets, columns = words_in_row.astype(np.int32), {"input_rows": input_rows, "whole text": full_lengths}
        return ExampleTable(fields, targets, columns, block.locate, untrainable={"having no words": empty})

    def inputs(self, context: Context) -> Inputs:
        labels = {} if context.split == "predict" else {"labels": PerToken("text", "labels", pad=IGNORED_LABEL)}
        word_ids = PerToken("text", "word_ids", pad=NO_WORD, to_model=False)
        return {**labels, **context.text_inputs(), "word_ids": word_ids}

    def objective(self, context: Context) -> Objective:
        return Objective.of("token_classification")

    def merge(self, parts: Sequence[Part]) -> Any:
        """What was predicted at the first token of each word, in the order of the words."""
        return _in_word_order([_by_word(part.side["word_ids"], part.value) for part in parts])


def _words_in(block: Block) -> pa.Array:
    """A list of words for each row. A text is split at white space, unless it is a list that was saved as text."""
    (column, *others) = block.fields["words"]
    if others or (holds_ids(column) and not pa.types.is_string(column.type.value_type) and len(column.flatten())):
        raise CorpusError(f"{block.locate(0)}: words must be one column of words, and not token ids")
    if holds_ids(column):
        return column.cast(pa.list_(pa.string()))
    sentences = []
    for row, text in enumerate(column.to_pylist()):
        is_saved_list = text.startswith(("['", '["')) and text.endswith(("']", '"]'))
        try:
            sentences.append(saved_items(text) if is_saved_list else re.findall("[^ \t\r\n]+", text))
        except (ValueError, SyntaxError):
            raise CorpusError(
                f"{block.locate(row)}: the words {text!r:.80} look like a list saved as text, but are no flat list of "
                "words. Save the file as JSON Lines"
            ) from None
    return pa.array(sentences, pa.list_(pa.string()))


def _tokenize_words(sentences: pa.Array, encoder: FieldEncoder, block: Block) -> Ragged:
    """The ids of each word. One that gives none gets the unknown token, so that it has a place for its tag."""
    tokenizer = encoder.tokenizer
    if tokenizer._content_has_specials and (tokenizer.bos_id, tokenizer.eos_id) != (None, None):
        raise ValueError("A tokenizer that is a function gets one word at a time here, so it may add no BOS or EOS")
    words, codes = distinct(sentences)
    # Some tokenizers, such as RoBERTa's, know a word that follows a space by another token.
    probe = encoder.content(pa.array(["a b", "a", "b"]))
    if probe.take(np.arange(1)).values.tolist() != probe.take(np.arange(1, 3)).values.tolist():
        words = pc.binary_join_element_wise(" ", words, "")
    try:
        ids = encoder.content(words)
    except BadRow as error:
        raise CorpusError(f"{block.locate(codes.row_of(int(np.argmax(codes.values == error.row))))}: {error}") from None
    lacking = (ids.lengths == 0).astype(np.int64)
    stand_in = np.full(lacking.sum(), tokenizer.pad_id if tokenizer.unk_id is None else tokenizer.unk_id)
    return Ragged.concatenate([ids, Ragged(stand_in, lacking)]).take(codes.values)


def _cut_between_words(sentences: Ragged, room: int) -> tuple[Array, Array]:
    """From the lengths of each sentence's words to each row's sentence, and its number of words."""
    words_in_row = [[count] for count in sentences.lengths.tolist()]
    ends = np.append(0, sentences.values.cumsum())
    starts, stops = sentences.starts, sentences.starts + sentences.lengths
    for sentence in np.flatnonzero(ends[stops] - ends[starts] > room):
        bounds = [starts[sentence]]
        while bounds[-1] < stops[sentence]:
            bounds.append(min(np.searchsorted(ends, ends[bounds[-1]] + room, side="right") - 1, stops[sentence]))
        words_in_row[sentence] = np.diff(bounds).tolist()
    rows = Ragged.from_lists(words_in_row)
    return np.repeat(np.arange(len(words_in_row)), rows.lengths), rows.values.astype(np.int64)


def _by_word(word_ids: list[int], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _by_word(word_ids, item) for key, item in value.items()}
    if not isinstance(value, list) or len(value) != len(word_ids):
        raise ValueError(
            f"predict_step must return a value for each of a row's {len(word_ids)} tokens, got {value!r:.80}"
        )
    firsts = zip([NO_WORD, *word_ids], word_ids, value, strict=False)
    return [(word, item) for before, word, item in firsts if word not in (before, NO_WORD)]


def _in_word_order(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _in_word_order([part[key] for part in parts]) for key in parts[0]}
    return [item for _, item in sorted((pair for part in parts for pair in part), key=lambda pair: pair[0])]
