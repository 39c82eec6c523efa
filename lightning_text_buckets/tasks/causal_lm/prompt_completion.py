"""Prompts with their completions, for a decoder-only model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow.compute as pc

from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import TextColumn, columns_in
from lightning_text_buckets.core.task import rows_as_text
from lightning_text_buckets.core.tokenized import is_blank
from lightning_text_buckets.corpus import Block, Wanted, WantedColumns
from lightning_text_buckets.store.ragged import common_start
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tasks.causal_lm.task import CausalLMTask
from lightning_text_buckets.tasks.causal_lm.texts import as_prompts, column_text, one_text, with_end
from lightning_text_buckets.tokens import BadRow, Text, whole
from lightning_text_buckets.tokens.base import holds_ids


@dataclass(frozen=True)
class CompletionTask(CausalLMTask):
    """A pretrained tokenizer gets the two as one text, and a token with any of the completion is learned."""

    prompt: TextColumn | None = None
    completion: TextColumn | None = None

    def __post_init__(self) -> None:
        self._set(prompt=one_text("prompt", self.prompt), completion=one_text("completion", self.completion))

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
        return [
            column_text(block, each, getattr(self, each)) for each in ("prompt", "completion") if each in block.fields
        ]

    def prompts(self, block: Block, context: Context) -> Completions:
        return as_prompts(column_text(block, "prompt", self.prompt), context.encoders["text"])

    def rows(self, block: Block, context: Context) -> Completions:
        (prompt, completion), encoder = self.texts(block, "text"), context.encoders["text"]
        if holds_ids(whole(prompt)) != holds_ids(whole(completion)):
            raise BadRow("the prompt and the completion must both be text, or both be token ids", 0)
        alone = as_prompts(prompt, encoder)
        if holds_ids(whole(prompt)) or encoder.has_own_vocabulary:
            first, rest = alone.prompt, encoder.content(whole(completion))
            rest = rest if holds_ids(whole(prompt)) else with_end(rest, encoder)
        else:
            ids = with_end(encoder.content(pc.binary_join_element_wise(whole(prompt), whole(completion), "")), encoder)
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
        column, decode = whole(column_text(block, "completion", self.completion)), context.tokenizers["text"].decode
        return [[decode(cell) if holds_ids(column) else cell] for cell in column.to_pylist()]
