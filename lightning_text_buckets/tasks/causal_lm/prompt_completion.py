"""Prompts with their completions, for a decoder-only model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import TextColumn, as_columns, as_text_columns, columns_in
from lightning_text_buckets.core.task import Peek, Task, rows_as_text
from lightning_text_buckets.core.template import Template
from lightning_text_buckets.core.tokenized import is_blank
from lightning_text_buckets.corpus import Block, Wanted, WantedColumns
from lightning_text_buckets.store.ragged import common_start
from lightning_text_buckets.tasks.causal_lm import layouts
from lightning_text_buckets.tasks.causal_lm.chat import ChatTask
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tasks.causal_lm.task import CausalLMTask
from lightning_text_buckets.tasks.causal_lm.texts import as_prompts, column_text, content, one_text, with_end
from lightning_text_buckets.tokens import BadRow, Text, whole
from lightning_text_buckets.tokens.base import holds_ids


@dataclass(frozen=True)
class CompletionTask(CausalLMTask):
    """A pretrained tokenizer gets the two as one text, and a token with any of the completion is learned."""

    prompt: Any = None
    completion: TextColumn | None = None

    def __post_init__(self) -> None:
        is_several = self.prompt is not None and len(as_text_columns("prompt", self.prompt)) > 1
        prompt = as_columns("prompt", self.prompt) if is_several else one_text("prompt", self.prompt)
        self._set(prompt=prompt, completion=one_text("completion", self.completion))

    def for_corpus(self, peek: Peek) -> Task:
        """A prompt that is a list of messages makes a chat. So does a usual column of chats, where none is named."""
        if any(isinstance(each, Template | int) for each in (self.prompt, self.completion)):
            return self
        chats, names = (
            ChatTask(None, prompt=self.prompt, completion=self.completion),
            ("prompt", *layouts.USUAL_COLUMNS),
        )
        blocks = peek(chats.mixed().columns("train"))
        for block in blocks:
            (row,) = layouts.cells_of(block[:1], (*names, "completion"))
            layout = layouts.layout_of(row, names)
            may_be_any = len(blocks) > 1 or (self.prompt is None and self.completion is None)
            if layouts.is_messages(row["prompt"][0]) if layout == "prompt" else layout and may_be_any:
                return chats.for_corpus(peek)
        return self

    def inherit(self, saved: Mapping[str, Any]) -> Task:
        """A model that was trained on chats is given chats."""
        return (
            ChatTask(None, prompt=self.prompt, completion=self.completion).inherit(saved) if saved.get("chat") else self
        )

    def columns(self, split: SplitName) -> WantedColumns:
        first, *further = self._prompt_columns
        return {
            name: Wanted(
                columns_in([name if text is None else text]),
                required=name == "prompt" or split != "predict",
                position=position if text is None else None,
            )
            for position, (name, text) in enumerate({"prompt": first, "completion": self.completion}.items())
        } | layouts.numbered("prompt", further, first=1)

    def check_file(self, blocks: Iterator[Block], split: SplitName) -> Iterator[Block]:
        named = {name: each for name, each in self.columns(split).items() if each.sparse and split == "train"}
        return layouts.refuse_absent(blocks, named)

    def texts(self, block: Block, name: str) -> list[Text]:
        completion = [column_text(block, "completion", self.completion)] if "completion" in block.fields else []
        return [self._prompt(block), *completion]

    def prompts(self, block: Block, context: Context) -> Completions:
        return as_prompts(self._prompt(block), context.encoders["text"])

    def rows(self, block: Block, context: Context) -> Completions:
        (prompt, completion), encoder = self.texts(block, "text"), context.encoders["text"]
        if holds_ids(whole(prompt)) != holds_ids(whole(completion)):
            raise BadRow("the prompt and the completion must both be text, or both be token ids", 0)
        alone = as_prompts(prompt, encoder)
        if holds_ids(whole(prompt)) or encoder.has_own_vocabulary:
            first, rest = alone.prompt, encoder.content(whole(completion))
            rest = rest if holds_ids(whole(prompt)) else with_end(rest, encoder)
        else:
            ids = with_end(content(pc.binary_join_element_wise(whole(prompt), whole(completion), ""), encoder), encoder)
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
        """Without special tokens, which a prediction loses when it is decoded."""
        column, tokenizer = whole(column_text(block, "completion", self.completion)), context.tokenizers["text"]
        if holds_ids(column):
            return [[tokenizer.decode(cell)] for cell in column.to_pylist()]
        if specials := sorted(getattr(tokenizer, "special_tokens", ()), key=len, reverse=True):
            column = pc.replace_substring_regex(column, "|".join(map(re.escape, specials)), "")
        return [[cell] for cell in column.to_pylist()]

    @property
    def _prompt_columns(self) -> tuple[Any, ...]:
        return self.prompt if isinstance(self.prompt, tuple) else (self.prompt,)

    def _prompt(self, block: Block) -> Text:
        first = column_text(block, "prompt", self._prompt_columns[0])
        if len(self._prompt_columns) == 1:
            return first
        rows = layouts.cells_of(replace(block, fields=block.fields | {"prompt": [first]}), ["prompt"])
        return pa.array(layouts.each_row(block, [row["prompt"] for row in rows], layouts.join_texts), pa.string())
