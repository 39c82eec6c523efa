"""What the tasks of a decoder-only model share: their columns and their batches."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from lightning_text_buckets.core.context import Context
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.task import Task
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.inputs import Inputs, PerRow, PerToken, Tokens
from lightning_text_buckets.loading.token_inputs import TokenInputs
from lightning_text_buckets.store.columns import Strings, TokenColumn
from lightning_text_buckets.store.ragged import Array, Ragged
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tokens import BadRow

SCORED_SPLITS = ("val", "test")
NOTHING_TO_LEARN = "having nothing to learn"


@dataclass(frozen=True)
class DecoderTask(Task):
    """Its one field is ``text``, the joined row. Each label after a row's first token adds a term to the loss.

    Attributes:
        has_references: Whether validation and test have prompts to generate from, and references to score against.
    """

    has_references: ClassVar[bool] = True

    def end_ids(self, context: Context) -> list[int]:
        """The ids at which generation should stop."""
        return [] if (end := context.tokenizers["text"].eos_id) is None else [end]

    def inputs(self, context: Context) -> Inputs:
        """A decoder goes on from the last place of a row, and is trained with the first place real."""
        tokens = Tokens("text", context.tokenizers["text"].pad_id)
        if context.split == "predict":
            return {"input_ids": replace(tokens, left=True)}
        labels = PerToken("text", "labels", pad=IGNORED_LABEL, causal=True)
        if context.split not in SCORED_SPLITS or not self.has_references:
            return {"input_ids": tokens, "labels": labels}
        prompts = PerRow("prompts", to_model=False, convert=partial(padded_prompts, replace(tokens, left=True)))
        references = PerRow("references", to_model=False)
        return {"input_ids": tokens, "labels": labels, "prompts": prompts, "references": references}

    def objective(self, context: Context) -> Objective:
        return Objective.of("causal_lm")


@dataclass(frozen=True)
class CausalLMTask(DecoderTask):
    """Rows in which a prompt, if there is any, is followed by what is learned."""

    @abstractmethod
    def rows(self, block: Block, context: Context) -> Completions:
        """The whole rows."""

    @abstractmethod
    def prompts(self, block: Block, context: Context) -> Completions:
        """What the model goes on from when it generates."""

    def reference_texts(self, block: Block, context: Context) -> list[list[str]]:
        raise NotImplementedError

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
            if context.split in SCORED_SPLITS and self.has_references:
                columns["references"] = Strings.from_lists(self.reference_texts(block, context))
                prompts = self.prompts(block, context).column(*shape)
                columns["prompts"] = Ragged(prompts.ids, prompts.lengths)
            tokens = rows.column(*shape)
        except BadRow as error:
            raise CorpusError(f"{block.locate(error.row)}: {error}") from None
        targets = count_targets(tokens)
        untrainable = {NOTHING_TO_LEARN: (targets == 0) | rows.is_blank}
        return ExampleTable({"text": tokens}, targets, columns, block.locate, untrainable=untrainable, noted=rows.noted)


def count_targets(tokens: TokenColumn) -> Array:
    is_target = tokens.values["labels"] != IGNORED_LABEL
    is_target[tokens.starts[tokens.lengths > 0]] = False  # nothing comes before a row's first token
    return Ragged(is_target, tokens.lengths).keep(is_target).lengths.astype(np.int32)


def padded_prompts(tokens: Tokens, prompts: Ragged) -> dict[str, Array]:
    lengths = prompts.lengths
    column = TokenColumn.uncut(prompts)
    return TokenInputs("input_ids", tokens).padded(column, np.arange(len(lengths)), lengths, max(int(lengths.max()), 1))
