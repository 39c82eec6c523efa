"""Raw text, with its entities as spans of characters."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np

from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.character_spans import covering_tokens
from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.labels.weights import GivenWeights
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.options import LEARNED, NOT_ENCODED
from lightning_text_buckets.core.parts import Part
from lightning_text_buckets.core.task import Task
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.inputs import Inputs, PerRow, PerToken
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.token_classification.annotations import (
    Annotation,
    annotation_columns,
    read_annotations,
    texts_in,
)
from lightning_text_buckets.tasks.token_classification.entities import SpanTags, TaggedText, tags_by_role
from lightning_text_buckets.tasks.token_classification.objective import Tagging, Unit
from lightning_text_buckets.tasks.token_classification.tagging import TaggingTask, by_word
from lightning_text_buckets.tasks.token_classification.words import (
    PlacedWords,
    places_when_joined,
    split_into_words,
    tokens_as_words,
    words_of_texts,
)
from lightning_text_buckets.tokens import Text

_OFFSETS = ("char_starts", "char_ends")


@dataclass(frozen=True)
class SpanTask(TaggingTask):
    """The words that get tags are the text's tokens or, where ``unit`` is ``"word"``, its words and signs."""

    text: Column | None = None
    spans: Column | None = None
    classes: Sequence[Any] | None = field(default=None, metadata=LEARNED)
    class_weights: GivenWeights = field(default=None, metadata=NOT_ENCODED)
    unit: Unit | None = None

    def __post_init__(self) -> None:
        self._check_columns("text", "spans")
        one_of("unit", self.unit or "token", get_args(Unit))
        self._set(classes=self.labelling.classes, class_weights=self.labelling.weights)

    @cached_property
    def labelling(self) -> SpanTags:
        column = "spans" if self.spans is None else self.spans
        if column == "annotations" and str(self.text).startswith("data."):
            column = "annotations.*.result"  # Label Studio's, where an empty list means that nobody has read the text
        return SpanTags(column, classes=self.classes, weights=self.class_weights)

    def columns(self, split: SplitName) -> WantedColumns:
        text = {"text": Wanted(("text",), position=0) if self.text in (None, "text") else Wanted((self.text,))}
        (column,) = self.labelling.columns
        return text if split == "predict" else {**text, **annotation_columns(column, 1 if column == "spans" else None)}

    def texts(self, block: Block, name: str) -> list[Text]:
        return [split_into_words(texts_in(block)) if self.unit == "word" else texts_in(block)]

    def check_file(self, blocks: Iterator[Block], split: SplitName) -> Iterator[Block]:
        """A record may lack its spans, so only the whole file shows that their column has another name."""
        name, has_column = None, split == "predict"
        for block in blocks:
            name = block.locate.name
            has_column = has_column or block.fields["spans"][0].unique().to_pylist() != [b"null"]
            yield block
        if name and not has_column:
            raise CorpusError(
                f"{name}: no record has the key {self.labelling.columns[0]!r}. Name the spans with spans=, which is "
                "'label' or 'entities' for doccano, and 'annotations' or, in JSON-MIN, 'label' for Label Studio"
            )

    def encode(self, block: Block, context: Context) -> ExampleTable:
        column = texts_in(block)
        texts = column.to_pylist()
        placed = (
            words_of_texts(column, block, context) if self.unit == "word" else tokens_as_words(texts, block, context)
        )
        words, *bounds = placed
        offsets = {key: words.at_first_tokens(each, -1) for key, each in zip(_OFFSETS, bounds, strict=True)}
        words = words._replace(column=words.column.with_values(**offsets))
        if context.split == "predict":
            return self._table(words, None, block, context, {"raw text": texts})
        rows = read_annotations(block, self.labelling.columns[0])
        tags, counted = self._tags(rows, placed, places_when_joined(texts), block, context.learned.classes or [])
        counted["of the spans moved to the text that they quote"] = np.array([row.moved for row in rows])
        noted = {"no list of spans, and so no entity": np.array([row.is_implied for row in rows])}
        dropped = {"being rejected or passed over by its annotator": np.array([not row.is_accepted for row in rows])}
        strings = {"spans": [json.dumps(row.spans) for row in rows]}
        return self._table(words, tags, block, context, strings, dropped=dropped, noted=noted, counted=counted)

    def inputs(self, context: Context) -> Inputs:
        if context.split == "train":
            return super().inputs(context)
        offsets = {key: PerToken("text", key, pad=-1, to_model=False) for key in _OFFSETS}
        key, column = ("text", "raw text") if context.split == "predict" else ("spans", "spans")
        return {**super().inputs(context), **offsets, key: PerRow(column, to_model=False)}

    def objective(self, context: Context) -> Objective:
        return Tagging(unit=self.unit)

    def merge(self, parts: Sequence[Part]) -> TaggedText:
        starts, ends = (by_word(parts, [part.side[key] for part in parts]) for key in _OFFSETS)
        return TaggedText(
            "".join(text for part in parts for text in part.side["text"]), starts, ends, super().merge(parts)
        )

    def inherit(self, saved: Mapping[str, Any]) -> Task:
        return replace(self, unit=saved.get("unit", "word") or self.unit)

    def for_objective(self, objective: Objective) -> Task:
        return replace(self, unit=objective.options.get("unit") or self.unit)

    def _tags(
        self, rows: list[Annotation], placed: PlacedWords, bases: Array, block: Block, classes: Sequence[str]
    ) -> tuple[Array, dict[str, Array]]:
        """The class number of each word, and for each row, counts of the spans that its tags do not say exactly."""
        outside, by_label = tags_by_role(classes)
        found = [(row, *span) for row, each in enumerate(rows) for span in each.spans]
        for row, _, _, label in found:
            # Words need no inner tag where the model's own corpus had no entity of several.
            if label not in by_label or (self.unit != "word" and f"B-{label}" == classes[by_label[label][0]]):
                raise CorpusError(
                    f"{block.locate(row)}: the label {label!r} needs the tags B-{label} and I-{label}, and the classes "
                    f"are {list(classes)!r:.200}. List all tags with classes="
                )
        span_rows, starts, ends = np.array([each[:3] for each in found], np.int64).reshape(-1, 3).T
        inner, last, first, lone = np.array([by_label[each[3]] for each in found], np.int64).reshape(-1, 4).T
        word_bases, span_bases = np.repeat(bases, placed.words.counts), bases[span_rows]
        firsts, stops, widened = covering_tokens(
            placed.starts + word_bases, placed.ends + word_bases, starts + span_bases, ends + span_bases
        )
        firsts = np.maximum(firsts, np.append(0, np.maximum.accumulate(stops))[:-1])  # two spans may widen to one word
        sizes, tags = np.maximum(stops - firsts, 0), np.full(len(word_bases), outside)
        tags[spans(firsts, sizes)] = np.repeat(inner, sizes)
        tags[stops[sizes > 1] - 1] = last[sizes > 1]
        tags[firsts[sizes > 0]] = np.where(sizes > 1, first, lone)[sizes > 0]
        unit = self.unit or "token"
        changed = {f"widened to whole {unit}s": widened, f"left with no {unit} of their own": sizes == 0}
        return tags, {
            f"of the spans {how}": np.bincount(span_rows[mask], minlength=len(rows)) for how, mask in changed.items()
        }
