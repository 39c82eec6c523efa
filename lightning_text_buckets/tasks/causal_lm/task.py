"""Prompts with their completions, or plain text, for a decoder-only model."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow.compute as pc

from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import Field, TextColumn, as_columns, as_text_columns, assemble, columns_in
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.task import Task, rows_as_text
from lightning_text_buckets.core.tokenized import is_blank, value_per_token, without_padding
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.inputs import Inputs, PerRow, PerToken, Tokens
from lightning_text_buckets.loading.token_inputs import TokenInputs
from lightning_text_buckets.store.columns import Strings, TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged, common_start
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tokens import BadRow, FieldEncoder, Text, whole
from lightning_text_buckets.tokens.base import holds_ids

_SCORED_SPLITS = ("val", "test")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # as TRL, transformers and NeMo call them


@dataclass(frozen=True)
class CausalLMTask(Task):
    """Its one field is ``text``, the joined row. Each label after a row's first token adds a term to the loss.

    Attributes:
        has_references: Whether validation and test have prompts to generate from, and references to score against.
    """

    has_references: ClassVar[bool] = True

    @abstractmethod
    def rows(self, block: Block, context: Context) -> Completions:
        """The whole rows."""

    @abstractmethod
    def prompts(self, block: Block, context: Context) -> Completions:
        """What the model goes on from when it generates."""

    def reference_texts(self, block: Block, context: Context) -> list[list[str]]:
        raise NotImplementedError

    def end_ids(self, context: Context) -> list[int]:
        """The ids at which generation should stop."""
        return [] if (end := context.tokenizers["text"].eos_id) is None else [end]

    def encode(self, block: Block, context: Context) -> ExampleTable:
        limits, columns = context.limits, dict[str, Any]()
        shape = context.encoders["text"], limits.max_length["text"], limits.sides.get("text", "left")
        try:
            if context.split == "predict":
                prompts = replace(self.prompts(block, context).column(*shape), values={})
                if not prompts.lengths.all():
                    raise BadRow("the prompt is empty, and there is no start token", int(prompts.lengths.argmin()))
                return ExampleTable({"text": prompts}, np.ones(len(block), np.int8), {}, block.locate)
            rows = self.rows(block, context)
            if context.split in _SCORED_SPLITS and self.has_references:
                columns["references"] = Strings.from_lists(self.reference_texts(block, context))
                prompts = self.prompts(block, context).column(*shape)
                columns["prompts"] = Ragged(prompts.ids, prompts.lengths)
            tokens = rows.column(*shape)
        except BadRow as error:
            raise CorpusError(f"{block.locate(error.row)}: {error}") from None
        is_target = tokens.values["labels"] != IGNORED_LABEL
        is_target[tokens.starts[tokens.lengths > 0]] = False  # nothing comes before a row's first token
        targets = Ragged(is_target, tokens.lengths).keep(is_target).lengths.astype(np.int32)
        untrainable = {"having nothing to learn": (targets == 0) | rows.is_blank}
        return ExampleTable({"text": tokens}, targets, columns, block.locate, untrainable=untrainable, noted=rows.noted)

    def inputs(self, context: Context) -> Inputs:
        """A decoder goes on from the last place of a row, and is trained with the first place real."""
        tokens = Tokens("text", context.tokenizers["text"].pad_id)
        if context.split == "predict":
            return {"input_ids": replace(tokens, left=True)}
        labels = PerToken("text", "labels", pad=IGNORED_LABEL, causal=True)
        if context.split not in _SCORED_SPLITS or not self.has_references:
            return {"input_ids": tokens, "labels": labels}
        prompts = PerRow("prompts", to_model=False, convert=partial(_padded_prompts, replace(tokens, left=True)))
        references = PerRow("references", to_model=False)
        return {"input_ids": tokens, "labels": labels, "prompts": prompts, "references": references}

    def objective(self, context: Context) -> Objective:
        return Objective.of("causal_lm")


@dataclass(frozen=True)
class CompletionTask(CausalLMTask):
    """A pretrained tokenizer gets the two as one text, and a token with any of the completion is learned."""

    prompt: TextColumn | None = None
    completion: TextColumn | None = None

    def __post_init__(self) -> None:
        self._set(prompt=_one_text("prompt", self.prompt), completion=_one_text("completion", self.completion))

    def columns(self, split: SplitName) -> WantedColumns:
        return {
            name: Wanted(
                columns_in([name if text is None else text]),
                required=name == "prompt" or split != "predict",
                position=position if text is None else None,
            )
            for position, (name, text) in enumerate({"prompt": self.prompt, "completion": self.completion}.items())
        }

    def texts(self, block: Block, name: str) -> list[Text]:
        return [_text(block, each, getattr(self, each)) for each in ("prompt", "completion") if each in block.fields]

    def prompts(self, block: Block, context: Context) -> Completions:
        return _as_prompts(_text(block, "prompt", self.prompt), context.encoders["text"])

    def rows(self, block: Block, context: Context) -> Completions:
        (prompt, completion), encoder = self.texts(block, "text"), context.encoders["text"]
        if holds_ids(whole(prompt)) != holds_ids(whole(completion)):
            raise BadRow("the prompt and the completion must both be text, or both be token ids", 0)
        alone = _as_prompts(prompt, encoder)
        if holds_ids(whole(prompt)) or encoder.has_own_vocabulary:
            first, rest = alone.prompt, encoder.content(whole(completion))
            rest = rest if holds_ids(whole(prompt)) else _ended(rest, encoder)
        else:
            ids = _ended(encoder.content(pc.binary_join_element_wise(whole(prompt), whole(completion), "")), encoder)
            first = ids.first(common_start(alone.prompt, ids))
            rest = ids.last(ids.lengths - first.lengths)
        joined = first.lengths < alone.prompt.lengths
        noted = {"an empty prompt": is_blank(prompt), "a token that joins the prompt to the completion": joined}
        rows = replace(alone, prompt=first, completion=rest, labels=rest.values)
        return replace(rows, is_blank=is_blank(completion), noted=noted)

    def identities(self, block: Block) -> Iterator[str]:
        """The prompt. Rows that have none are equal only if their completions are."""
        prompt, completion = self.texts(block, "text")
        rows = zip(rows_as_text([whole(prompt)]), rows_as_text([whole(completion)]), is_blank(prompt), strict=True)
        return (given + learned * bool(is_empty) for given, learned, is_empty in rows)

    def reference_texts(self, block: Block, context: Context) -> list[list[str]]:
        column, decode = whole(_text(block, "completion", self.completion)), context.tokenizers["text"].decode
        return [[decode(cell) if holds_ids(column) else cell] for cell in column.to_pylist()]


@dataclass(frozen=True)
class PlainTextTask(CausalLMTask):
    """Every token is learned, unless ids made elsewhere come with labels or a mask."""

    text: TextColumn = "text"
    labels: Column | None = None

    has_references = False
    evaluates_as_trained = True

    def __post_init__(self) -> None:
        self._set(text=_one_text("text", self.text))
        self.columns("train")

    def columns(self, split: SplitName) -> WantedColumns:
        wanted = {"text": Wanted(columns_in([self.text]))}
        if isinstance(self.text, str) and self.text.endswith("input_ids"):
            keys = ("attention_mask",) if split == "predict" else ("labels", "attention_mask", *_MASKS)
            wanted |= {key: Wanted((self.text.removesuffix("input_ids") + key,), required=False) for key in keys}
        if self.labels is not None and split != "predict":
            wanted["labels"] = Wanted(as_columns("labels", self.labels))
        return wanted

    def texts(self, block: Block, name: str) -> list[Text]:
        return [_text(block, "text", self.text)]

    def prompts(self, block: Block, context: Context) -> Completions:
        return _as_prompts(_text(block, "text", self.text), context.encoders["text"])

    def rows(self, block: Block, context: Context) -> Completions:
        text, encoder, limits = _text(block, "text", self.text), context.encoders["text"], context.limits
        ids = encoder.content(whole(text))
        if holds_ids(whole(text)):
            return Completions.split(ids, self._labels(block, ids, context))
        if "labels" in block.fields:
            raise BadRow("labels= goes with token ids, but the text is not tokenized", 0)
        start, ended = encoder.start_ids, _ended(ids, encoder)
        if (most := limits.max_length["text"]) and most - len(start) > 1:
            # A text that keeps its end needs room for the end token. From any other, `column` cuts that again.
            side, room = limits.sides.get("text", "right"), most - len(start)
            kept = np.minimum(ids.lengths, room - (ended.lengths - ids.lengths) * (side == "left"))
            lost = ids.lengths - kept
            ended = _ended(encoder.shorten(text, ids, kept, side), encoder)
        else:
            lost = np.zeros_like(ids.lengths)
        prompts = ended.first(np.zeros_like(lost))
        return Completions(prompts, ended, ended.values, start, lost=lost, is_blank=is_blank(text))

    def _labels(self, block: Block, ids: Ragged, context: Context) -> Array:
        ids = replace(ids, values=ids.values.astype(np.int64, copy=False))
        labels, limit = _per_real_token(block, "labels", default=None) or ids, context.encoders["text"].id_limit
        wrong = (labels.values != IGNORED_LABEL) & ((labels.values < 0) | (labels.values >= limit))
        if wrong.any():
            place = int(wrong.argmax())
            raise BadRow(f"a label must be -100 or a token id, but is {labels.values[place]}", labels.row_of(place))
        values = labels.values
        if labels is not ids and context.learned.rules.label_masks:
            # Labels that are all 0 and 1, and are not the row's ids, are a mask.
            has_ids = labels.keep((values != 0) & (values != 1)).lengths > 0
            is_mask = np.repeat(~has_ids & (labels.keep(values != ids.values).lengths > 0), ids.lengths)
            values = np.where(is_mask, np.where(values, ids.values, IGNORED_LABEL), values)
        for key in _MASKS:
            if mask := _per_real_token(block, key, default=1):
                values = np.where(mask.values == 0, IGNORED_LABEL, values)
        return values


def _one_text(name: str, given: Any) -> TextColumn | None:
    if given is not None and len(texts := as_text_columns(name, given)) != 1:
        raise ValueError(f"{name} takes one column, got {given!r}; a Template joins several")
    return None if given is None else texts[0]


def _text(block: Block, name: str, column: TextColumn | None) -> Text:
    arrays = list(map(Field(target=name == "completion").texts, block.fields[name]))
    (text, *others) = assemble([] if column is None else [column], arrays, block.locate.name)
    if others:
        raise CorpusError(f"{block.locate(0)}: {name} is given {len(arrays)} files, and takes 1")
    return without_padding(text, block, name)


def _padded_prompts(tokens: Tokens, prompts: Ragged) -> dict[str, Array]:
    lengths = prompts.lengths
    column = TokenColumn(prompts.values, prompts.starts, lengths, lengths, lengths == 0)
    return TokenInputs("input_ids", tokens).padded(column, np.arange(len(lengths)), lengths, max(int(lengths.max()), 1))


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
