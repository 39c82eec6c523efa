"""Texts that a decoder-only model learns whole, and token ids made elsewhere."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import TextColumn, as_columns, columns_in
from lightning_text_buckets.core.tokenized import is_blank, value_per_token, without_padding
from lightning_text_buckets.corpus import Block, Column, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tasks.causal_lm.task import CausalLMTask
from lightning_text_buckets.tasks.causal_lm.texts import as_prompts, column_text, one_text, with_end
from lightning_text_buckets.tokens import BadRow, Text, whole
from lightning_text_buckets.tokens.base import holds_ids

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # as TRL, transformers and NeMo call them


@dataclass(frozen=True)
class PlainTextTask(CausalLMTask):
    """Every token is learned, unless ids made elsewhere come with labels or a mask."""

    text: TextColumn = "text"
    labels: Column | None = None

    has_references = False
    evaluates_as_trained = True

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

    def rows(self, block: Block, context: Context) -> Completions:
        text, encoder, limits = column_text(block, "text", self.text), context.encoders["text"], context.limits
        ids = encoder.content(whole(text))
        if holds_ids(whole(text)):
            return Completions.split(ids, self._labels(block, ids, context))
        if "labels" in block.fields:
            raise BadRow("labels= goes with token ids, but the text is not tokenized", 0)
        start, ended = encoder.start_ids, with_end(ids, encoder)
        if (most := limits.max_length["text"]) and most - len(start) > 1:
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


def _per_real_token(block: Block, key: str, default: int | None) -> Ragged | None:
    given = value_per_token(block, key, "text", default)
    return None if given is None else Ragged.from_arrow(without_padding(given, block, "text"))
