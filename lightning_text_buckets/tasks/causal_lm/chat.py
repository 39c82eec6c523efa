"""Chats, for a decoder-only model."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.context import Context, SplitName, Tokenizers
from lightning_text_buckets.core.field import as_columns
from lightning_text_buckets.corpus import Block, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.corpus.values import parse_json, value_of
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.ragged import common_start
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tasks.causal_lm.task import CausalLMTask
from lightning_text_buckets.tokens import Text
from lightning_text_buckets.tokens.chat import ChatTemplate, Message, as_messages, text_of


@dataclass(frozen=True)
class ChatTask(CausalLMTask):
    """The ids are those of the chat template's text, and every assistant turn is learned, with its end token."""

    messages: Any = "messages"
    chat_template: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template, str | None):
            raise ValueError(f"chat_template must be the text of a Jinja template, got {self.chat_template!r}")
        self._set(messages=as_columns("messages", self.messages))

    def learn(self, blocks: Iterator[Block], tokenizers: Tokenizers) -> Mapping[str, Any]:
        """A checkpoint keeps the template, since the tokenizer's may be edited, and the model knows only this one."""
        return {"chat": asdict(ChatTemplate.of(tokenizers.given("text"), tokenizers["text"], self.chat_template))}

    def template(self, context: Context) -> ChatTemplate:
        kept = context.learned.facts["chat"]
        if self.chat_template in (None, kept["source"]):
            return ChatTemplate(**kept)
        return ChatTemplate(**{**kept, "source": self.chat_template})

    def columns(self, split: SplitName) -> WantedColumns:
        return {"messages": Wanted(self.messages, "value")}

    def rows(self, block: Block, context: Context) -> Completions:
        encoder, rendered = context.encoders["text"], self._each_chat(block, self.template(context).render)
        ids = encoder.content(pa.array([text for text, _ in rendered], pa.string()))
        # A place in the text is found among the tokens by tokenizing the text before it.
        rows = np.repeat(np.arange(len(block)), [2 * len(turns) for _, turns in rendered])
        starts = [text[:place] for text, turns in rendered for turn in turns for place in turn]
        before = encoder.content(pa.array(starts, pa.string()))
        places = common_start(before, ids.take(rows))
        places[1::2] += places[1::2] < before.lengths[1::2]  # a token with any of the turn is learned
        learned = spans(ids.starts[rows[::2]] + places[::2], np.minimum(places, ids.lengths[rows])[1::2] - places[::2])
        labels = np.full(len(ids.values), IGNORED_LABEL)
        labels[learned] = ids.values[learned]
        return Completions.split(ids, labels)

    def prompts(self, block: Block, context: Context) -> Completions:
        template, encoder = self.template(context), context.encoders["text"]

        def prompt(chat: list[Message]) -> str:
            is_question = context.split == "predict" and chat[-1]["role"] != "assistant"
            return template.prompt(chat if is_question else chat[: _last_answer(chat)])

        ids = encoder.content(pa.array(self._each_chat(block, prompt, context.split), pa.string()))
        return Completions.split(ids, np.full(len(ids.values), IGNORED_LABEL))

    def reference_texts(self, block: Block, context: Context) -> list[list[str]]:
        return self._each_chat(block, lambda chat: [text_of(chat[at]) if (at := _last_answer(chat)) else ""])

    def end_ids(self, context: Context) -> list[int]:
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        text, ((_, end), *_) = self.template(context).render(chat)
        turn = context.encoders["text"].content(pa.array([text[:end].rstrip()])).values.tolist()
        special = [] if context.tokenizers["text"].decode(turn[-1:]) else turn[-1:]
        return list(dict.fromkeys(super().end_ids(context) + special))

    def texts(self, block: Block, name: str) -> list[Text]:
        return [pa.array(self._each_chat(block, lambda chat: " ".join(map(text_of, chat)), "predict"), pa.string())]

    def identities(self, block: Block) -> Iterator[str]:
        """All that comes before the last answer."""

        def prompt(chat: list[Message]) -> str:
            return repr([(turn["role"], text_of(turn), turn.get("tool_calls")) for turn in chat[: _last_answer(chat)]])

        return iter(self._each_chat(block, prompt))

    def _each_chat(
        self, block: Block, function: Callable[[list[Message]], Any], split: SplitName = "train"
    ) -> list[Any]:
        results = []
        for row, cell in enumerate(block.fields["messages"][0].to_pylist()):
            try:
                results.append(function(_chat_in(cell, split)))
            except ValueError as error:
                raise CorpusError(f"{block.locate(row)}: in the messages, {error}") from error
        return results


def _chat_in(cell: str | bytes, split: SplitName) -> list[Message]:
    """A chat that was saved as text is held to the limit on the depth of JSON. To predict, plain text is a question."""
    if isinstance(value := value_of(cell), str):
        if split == "predict" and value.strip() and not re.match(r"\s*\[\s*[\[{\]]", value):
            return [{"role": "user", "content": value}]
        with suppress(json.JSONDecodeError):  # `as_messages` says what is wrong with the text
            if isinstance(parsed := parse_json(value), list):
                value = parsed
    return as_messages(value)


def _last_answer(chat: list[Message]) -> int | None:
    return max((at for at, message in enumerate(chat) if at and message["role"] == "assistant"), default=None)
