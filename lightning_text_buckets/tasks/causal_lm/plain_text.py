"""Texts that a decoder-only model learns whole, and token ids made elsewhere."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import TextColumn, as_columns, columns_in
from lightning_text_buckets.core.tokenized import is_blank, value_per_token, without_padding
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tasks.causal_lm.task import CausalLMTask
from lightning_text_buckets.tasks.causal_lm.texts import as_prompts, column_text, content, one_text, with_end
from lightning_text_buckets.tokens import BadRow, Text, whole
from lightning_text_buckets.tokens.base import holds_ids

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # as TRL, transformers and NeMo call them


@dataclass(frozen=True)
class PlainTextTask(CausalLMTask):
    """Every token is learned once, unless ids made elsewhere come with labels or a mask.

    A long text becomes windows. Each repeats the start token or, where there is none, the last token of the window
    before, so that its own first token can be predicted. Only the last has the end token.
    """

    text: TextColumn = "text"
    labels: Column | None = None

    has_references = False
    evaluates_as_trained = True
    windows = "by default"

    def __post_init__(self) -> None:
        self._set(text=one_text("text", self.text))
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
        return [column_text(block, "text", self.text)]

    def prompts(self, block: Block, context: Context) -> Completions:
        return as_prompts(column_text(block, "text", self.text), context.encoders["text"])

    def encode(self, block: Block, context: Context) -> ExampleTable:
        # A Mix of chats may have plain text too, and the limits are then those of the chats' task.
        context = replace(context, limits=replace(context.limits, windows=self.windows))
        if context.split == "predict":
            return super().encode(block, context)
        if not context.limits.splits:
            table = super().encode(block, context)
            columns = {"input_rows": np.arange(len(block)), "whole text": table.fields["text"].full_lengths}
            return replace(table, columns=columns)
        try:
            rows = self.rows(block, context)
            windows = context.windows(_whole_rows(rows, context), block, least_overlap=int(not rows.start))
        except BadRow as error:
            raise CorpusError(f"{block.locate(error.row)}: {error}") from None
        column, is_first_window = windows.column, np.diff(windows.rows, prepend=-1) > 0
        is_new = windows.first | np.repeat(is_first_window, column.lengths)
        labels = np.where(is_new, column.values["labels"], IGNORED_LABEL)
        is_target = labels != IGNORED_LABEL
        is_target[column.starts[column.lengths > 0]] = False  # nothing comes before a window's first token
        targets = windows.sums(is_target)
        is_idle = (targets == 0) | windows.take(np.broadcast_to(rows.is_blank, len(block)))
        return windows.table(
            "text", block, targets, values={"labels": labels}, untrainable={"having nothing to learn": is_idle}
        )

    def rows(self, block: Block, context: Context) -> Completions:
        text, encoder, limits = column_text(block, "text", self.text), context.encoders["text"], context.limits
        ids = content(whole(text), encoder)
        if holds_ids(whole(text)):
            return Completions.split(ids, self._labels(block, ids, context))
        if "labels" in block.fields:
            raise BadRow("labels= goes with token ids, but the text is not tokenized", 0)
        start, ended = encoder.start_ids, with_end(ids, encoder)
        if not limits.splits and (most := limits.max_length["text"]) and most - len(start) > 1:
            # A text that keeps its end needs room for the end token. From any other, `column` cuts that again.
            side, room = limits.sides.get("text", "right"), most - len(start)
            kept = np.minimum(ids.lengths, room - (ended.lengths - ids.lengths) * (side == "left"))
            lost = ids.lengths - kept
            ended = with_end(encoder.shorten(text, ids, kept, side), encoder)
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


def _whole_rows(rows: Completions, context: Context) -> TokenColumn:
    """For windows. Ids that begin with a prompt are cut as a prompt is, unless the user asked for windows."""
    encoder, limits = context.encoders["text"], context.limits
    has_prompt = (rows.prompt.lengths > 1) & (limits.overlong is None)
    most = limits.max_length["text"]
    longest = most and np.where(has_prompt | (most < len(rows.start) + 2), most, np.iinfo(np.int32).max)
    column = rows.column(encoder, longest, limits.sides.get("text", "left"))
    parts, starts = np.ones(len(column.ids), np.int8), column.starts[column.lengths > 0]
    if rows.start:
        parts[(starts[:, None] + np.arange(len(rows.start))).ravel()] = 0
    elif encoder.tokenizer.bos_id not in (None, encoder.tokenizer.eos_id):
        parts[starts] = column.ids[starts] != encoder.tokenizer.bos_id
    return column.with_values(parts=parts)


def _per_real_token(block: Block, key: str, default: int | None) -> Ragged | None:
    given = value_per_token(block, key, "text", default)
    return None if given is None else Ragged.from_arrow(without_padding(given, block, "text"))
