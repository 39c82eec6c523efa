"""Prompts with their completions, or plain text, for a decoder-only model."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from lightning_text_buckets.core.field import Field, TextColumn, as_columns, as_text_columns, assemble, columns_in
from lightning_text_buckets.core.limits import GivenLimits, Limits
from lightning_text_buckets.core.showing import show_ids
from lightning_text_buckets.core.task import SplitName, Task, Tokenizers, rows_as_text
from lightning_text_buckets.core.tokenized import is_blank, value_per_token, without_padding
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.collator import Collator, Padding
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array, Ragged, common_start
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tokens import BadRow, FieldEncoder, Text, whole
from lightning_text_buckets.tokens.base import holds_ids

_SCORED_SPLITS = ("val", "test")
_MASKS = ("completion_mask", "assistant_masks")  # as TRL and transformers call them


class CausalLMTask(Task):
    """Its one field is ``text``, the joined row. Each label after a row's first token adds a term to the loss."""

    output_field = "text"

    def __init__(self, columns: Mapping[str, TextColumn], limits: GivenLimits) -> None:
        self.fields = {"text": Field()}
        self.limits = Limits(self.fields, limits)
        self.text_columns = {name: as_text_columns(name, column) for name, column in columns.items()}
        for name, texts in self.text_columns.items():
            if len(texts) != 1:
                raise ValueError(f"{name} takes one column, got {columns[name]!r}; a Template joins several")

    def encode(self, block: Block, split_name: SplitName, tokenizers: Tokenizers) -> ExampleTable:
        encoder, columns = self.encoders(split_name, tokenizers)["text"], dict[str, Any]()
        shape = encoder, self.limits.max_length["text"], self.limits.sides.get("text", "left")
        try:
            if split_name == "predict":
                prompts = replace(self.prompts(block, encoder, split_name).column(*shape), labels=None)
                if not prompts.lengths.all():
                    raise BadRow("the prompt is empty, and there is no start token", int(prompts.lengths.argmin()))
                return ExampleTable({"text": prompts}, np.ones(len(block), np.int8), {}, block.locate)
            rows, oddities = self.rows(block, encoder)
            if split_name in _SCORED_SPLITS and (references := self.references(block, encoder)) is not None:
                prompts = self.prompts(block, encoder, split_name).column(*shape)
                columns = {
                    "prompts": Ragged(prompts.ids, prompts.lengths),
                    "references": Strings.from_lists(references),
                }
            tokens = rows.column(*shape)
        except BadRow as error:
            raise CorpusError(f"{block.locate(error.row)}: {error}") from None
        assert tokens.labels is not None
        is_target = tokens.labels != IGNORED_LABEL
        is_target[tokens.starts[tokens.lengths > 0]] = False  # nothing comes before a row's first token
        targets = Ragged(is_target, tokens.lengths).keep(is_target).lengths.astype(np.int32)
        return ExampleTable({"text": tokens}, targets, columns | oddities, block.locate)

    @abstractmethod
    def rows(self, block: Block, encoder: FieldEncoder) -> tuple[Completions, dict[str, Array]]:
        """The whole rows, and masks of those that are odd in some way."""

    def prompts(self, block: Block, encoder: FieldEncoder, split_name: SplitName) -> Completions:
        """What the model goes on from when it generates."""
        return _as_prompts(self._text(block, next(iter(self.text_columns))), encoder)

    def references(self, block: Block, encoder: FieldEncoder) -> list[list[str]] | None:
        return None

    def _text(self, block: Block, name: str) -> Text:
        arrays = [Field(target=not self.is_input(name)).texts(column) for column in block.fields[name]]
        (text, *others) = assemble(self.text_columns[name], arrays, block.locate.name)
        if others:
            raise CorpusError(f"{block.locate(0)}: {name} is given {len(arrays)} files, and takes 1")
        return without_padding(text, block, name)

    def is_input(self, name: str) -> bool:
        return name != "completion"

    def texts(self, block: Block, name: str) -> list[Text]:
        return [self._text(block, each) for each in self.text_columns if each in block.fields]

    def encoding_key(self, split_name: SplitName, tokenizers: Tokenizers) -> dict[str, Any]:
        key = super().encoding_key(split_name, tokenizers) | {"sides": self.limits.sides}
        if split_name in _SCORED_SPLITS:
            return key | {"references": tokenizers["text"].decoding_key}
        return key | {"split": split_name}

    def reasons_to_drop(self, table: ExampleTable, split_name: SplitName) -> Iterator[tuple[str, Array]]:
        if split_name == "train":
            yield "having nothing to learn", (table.targets == 0) | table.columns.get("no completion", False)
        yield from super().reasons_to_drop(table, split_name)

    def oddities(self, table: ExampleTable) -> Iterator[tuple[str, Array]]:
        for name in "an empty prompt", "a token that joins the prompt to the completion":
            if name in table.columns:
                yield name, table.columns[name]

    def collator(self, split_name: SplitName, tokenizers: Tokenizers) -> Collator:
        # A decoder goes on from the last place of a row, and is trained with the first place real.
        padding = Padding("input_ids", "attention_mask", tokenizers["text"].pad_id, left=split_name == "predict")
        return Collator({"text": padding}, causal=True)

    def end_ids(self, tokenizers: Tokenizers) -> list[int]:
        return [] if (end := tokenizers["text"].eos_id) is None else [end]

    def read_prediction(self, value: Any, data: Any) -> Any:
        """Token ids become their text."""
        is_ids = isinstance(value, list) and all(isinstance(item, int) for item in value)
        return data.decode(value) if is_ids else value

    def show(self, inputs: Mapping[str, Array], paddings: Mapping[str, Padding], data: Any) -> dict[str, str]:
        ignored = inputs["labels"] == IGNORED_LABEL if "labels" in inputs else None
        real = paddings["text"].real(inputs)
        return {"input_ids": show_ids(inputs["input_ids"], real, data.tokenizers["text"], ignored)}


class CompletionTask(CausalLMTask):
    """A pretrained tokenizer gets the two as one text, and a token with any of the completion is learned."""

    def __init__(self, prompt: TextColumn | None, completion: TextColumn | None, limits: GivenLimits) -> None:
        given = {"prompt": prompt, "completion": completion}
        self._positions = {name: at for at, (name, column) in enumerate(given.items()) if column is None}
        super().__init__({name: name if column is None else column for name, column in given.items()}, limits)

    def wanted(self, split_name: SplitName, *, aligned: bool) -> WantedColumns:
        return {
            name: Wanted(
                columns_in(texts),
                required=name == "prompt" or split_name != "predict",
                position=self._positions.get(name),
            )
            for name, texts in self.text_columns.items()
        }

    def rows(self, block: Block, encoder: FieldEncoder) -> tuple[Completions, dict[str, Array]]:
        prompt, completion = self._text(block, "prompt"), self._text(block, "completion")
        if holds_ids(whole(prompt)) != holds_ids(whole(completion)):
            raise BadRow("the prompt and the completion must both be text, or both be token ids", 0)
        alone = _as_prompts(prompt, encoder)
        oddities = {"an empty prompt": is_blank(prompt), "no completion": is_blank(completion)}
        if holds_ids(whole(prompt)) or encoder.has_own_vocabulary:
            rest = encoder.content(whole(completion))
            rest = _ended(rest, encoder) if not holds_ids(whole(prompt)) else rest
            return replace(alone, completion=rest, labels=rest.values), oddities
        ids = _ended(encoder.content(pc.binary_join_element_wise(whole(prompt), whole(completion), "")), encoder)
        shared = common_start(alone.prompt, ids)
        oddities["a token that joins the prompt to the completion"] = shared < alone.prompt.lengths
        rest = ids.last(ids.lengths - shared)
        return replace(alone, prompt=ids.first(shared), completion=rest, labels=rest.values), oddities

    def inputs(self, block: Block) -> Iterator[str]:
        """The prompt. Rows that have none are equal only if their completions are."""
        prompt, completion = self.texts(block, "text")
        rows = zip(rows_as_text([whole(prompt)]), rows_as_text([whole(completion)]), is_blank(prompt), strict=True)
        return (given + learned * bool(is_empty) for given, learned, is_empty in rows)

    def references(self, block: Block, encoder: FieldEncoder) -> list[list[str]]:
        column = whole(self._text(block, "completion"))
        return [[encoder.tokenizer.decode(cell) if holds_ids(column) else cell] for cell in column.to_pylist()]


class PlainTextTask(CausalLMTask):
    """Every token is learned, unless ids made elsewhere come with labels or a mask."""

    def __init__(self, text: TextColumn, labels: Column | None, limits: GivenLimits) -> None:
        super().__init__({"text": text}, limits)
        self._siblings: dict[str, Wanted] = {}
        if isinstance(text, str) and text.endswith("input_ids"):
            stem = text.removesuffix("input_ids")
            keys = "labels", "attention_mask", *_MASKS
            self._siblings = {key: Wanted((stem + key,), required=False) for key in keys}
        if labels is not None:
            self._siblings["labels"] = Wanted(as_columns("labels", labels))

    def wanted(self, split_name: SplitName, *, aligned: bool) -> WantedColumns:
        unread = ("labels", *_MASKS) if split_name == "predict" else () if self.strict else _MASKS
        siblings = {key: want for key, want in self._siblings.items() if key not in unread}
        return {"text": Wanted(columns_in(self.text_columns["text"])), **siblings}

    def rows(self, block: Block, encoder: FieldEncoder) -> tuple[Completions, dict[str, Array]]:
        text = self._text(block, "text")
        ids = encoder.content(whole(text))
        if holds_ids(whole(text)):
            return Completions.split(ids, self._labels(block, ids, encoder)), {}
        if "labels" in block.fields:
            raise BadRow("labels= goes with token ids, but the text is not tokenized", 0)
        start, ended = encoder.start_ids, _ended(ids, encoder)
        if (most := self.limits.max_length["text"]) and most - len(start) > 1:
            # A text that keeps its end needs room for the end token. From any other, `column` cuts that again.
            side, room = self.limits.sides.get("text", "right"), most - len(start)
            kept = np.minimum(ids.lengths, room - (ended.lengths - ids.lengths) * (side == "left"))
            lost = ids.lengths - kept
            ended = _ended(encoder.shorten(text, ids, kept, side), encoder)
        else:
            lost = np.zeros_like(ids.lengths)
        rows = Completions(ended.first(np.zeros_like(lost)), ended, ended.values, start, lost=lost)
        return rows, {"no completion": is_blank(text)}

    def _labels(self, block: Block, ids: Ragged, encoder: FieldEncoder) -> Array:
        ids = replace(ids, values=ids.values.astype(np.int64, copy=False))
        labels = _per_real_token(block, "labels", default=None) or ids
        wrong = (labels.values != IGNORED_LABEL) & ((labels.values < 0) | (labels.values >= encoder.id_limit))
        if wrong.any():
            place = int(wrong.argmax())
            raise BadRow(f"a label must be -100 or a token id, but is {labels.values[place]}", labels.row_of(place))
        if not self.strict:
            return labels.values
        # Labels that are all 0 and 1, and are not the row's ids, are a mask.
        has_ids = labels.keep((labels.values != 0) & (labels.values != 1)).lengths > 0
        is_mask = np.repeat(~has_ids & (labels.keep(labels.values != ids.values).lengths > 0), ids.lengths)
        values = np.where(is_mask, np.where(labels.values, ids.values, IGNORED_LABEL), labels.values)
        for key in _MASKS:
            if mask := _per_real_token(block, key, default=1):
                values[mask.values == 0] = IGNORED_LABEL
        return values


def _per_real_token(block: Block, key: str, default: int | None) -> Ragged | None:
    given = value_per_token(block, key, "text", default)
    return None if given is None else Ragged.from_arrow(without_padding(given, block, "text"))


def _as_prompts(text: Text, encoder: FieldEncoder) -> Completions:
    ids, is_text = encoder.content(whole(text)), not holds_ids(whole(text))
    if is_text and encoder.tokenizer._content_has_specials:
        ids = ids.first(ids.lengths - _has_end(ids, encoder))
    return Completions(
        ids, ids.first(np.zeros_like(ids.lengths)), ids.values[:0], encoder.start_ids if is_text else (), text
    )


def _has_end(ids: Ragged, encoder: FieldEncoder) -> Array:
    return (np.append(ids.values, -1)[ids.starts + ids.lengths - 1] == encoder.tokenizer.eos_id) & (ids.lengths > 0)


def _ended(ids: Ragged, encoder: FieldEncoder) -> Ragged:
    """With the end token, once."""
    if (end := encoder.tokenizer.eos_id) is None:
        raise ValueError("The tokenizer has no end token (EOS), so a model could not learn to stop. Give it one")
    lacking = ~_has_end(ids, encoder)
    return Ragged.concatenate([ids, Ragged(np.full(lacking.sum(), end), lacking.astype(np.int64))])
