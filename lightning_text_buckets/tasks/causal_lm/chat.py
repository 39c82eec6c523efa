"""Chats, for a decoder-only model."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.field import as_columns
from lightning_text_buckets.core.limits import GivenLimits
from lightning_text_buckets.core.task import SplitName, Tokenizers
from lightning_text_buckets.corpus import Block, Column, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.corpus.values import parse_json, value_of
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.ragged import Array, common_start
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tasks.causal_lm.task import CausalLMTask
from lightning_text_buckets.tokens import FieldEncoder, Text
from lightning_text_buckets.tokens.chat import ChatTemplate, Message, as_messages, text_of


class ChatTask(CausalLMTask):
    """The ids are those of the chat template's text, and every assistant turn is learned, with its end token."""

    def __init__(self, messages: Column, template: str | None, tokenizer: Any, limits: GivenLimits) -> None:
        if not isinstance(template, str | None):
            raise ValueError(f"chat_template must be the text of a Jinja template, got {template!r}")
        super().__init__({}, limits)
        self._column, self._source = as_columns("messages", messages), template
        self._tokenizer = self.tokenizer_of_each_field(tokenizer)["text"]
        if self._tokenizer is None:
            raise ValueError("messages= needs a pretrained tokenizer=, since a chat template writes its special tokens")
        self._template: ChatTemplate | None = None

    def template(self, tokenizers: Tokenizers) -> ChatTemplate:
        self._template = self._template or ChatTemplate.of(self._tokenizer, tokenizers["text"], self._source)
        return self._template

    def wanted(self, split_name: SplitName, *, aligned: bool) -> WantedColumns:
        return {"messages": Wanted(self._column, "value")}

    def encoding_key(self, split_name: SplitName, tokenizers: Tokenizers) -> dict[str, Any]:
        return super().encoding_key(split_name, tokenizers) | {"chat": asdict(self.template(tokenizers))}

    def rows(self, block: Block, encoder: FieldEncoder) -> tuple[Completions, dict[str, Array]]:
        rendered = self._each_chat(block, self.template({"text": encoder.tokenizer}).render)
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
        return Completions.split(ids, labels), {}

    def prompts(self, block: Block, encoder: FieldEncoder, split_name: SplitName) -> Completions:
        template = self.template({"text": encoder.tokenizer})

        def prompt(chat: list[Message]) -> str:
            is_question = split_name == "predict" and chat[-1]["role"] != "assistant"
            return template.prompt(chat if is_question else chat[: _last_answer(chat)])

        ids = encoder.content(pa.array(self._each_chat(block, prompt), pa.string()))
        return Completions.split(ids, np.full(len(ids.values), IGNORED_LABEL))

    def references(self, block: Block, encoder: FieldEncoder) -> list[list[str]]:
        return self._each_chat(block, lambda chat: [text_of(chat[at]) if (at := _last_answer(chat)) else ""])

    def end_ids(self, tokenizers: Tokenizers) -> list[int]:
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        text, ((_, end), *_) = self.template(tokenizers).render(chat)
        turn = self.encoders("train", tokenizers)["text"].content(pa.array([text[:end].rstrip()])).values.tolist()
        special = [] if tokenizers["text"].decode(turn[-1:]) else turn[-1:]
        return list(dict.fromkeys(super().end_ids(tokenizers) + special))

    def texts(self, block: Block, name: str) -> list[Text]:
        return [pa.array(self._each_chat(block, lambda chat: " ".join(map(text_of, chat))), pa.string())]

    def inputs(self, block: Block) -> Iterator[str]:
        """All that comes before the last answer."""

        def prompt(chat: list[Message]) -> str:
            return repr([(turn["role"], text_of(turn), turn.get("tool_calls")) for turn in chat[: _last_answer(chat)]])

        return iter(self._each_chat(block, prompt))

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"chat_template": self._source}

    def state(self) -> dict[str, Any]:
        return super().state() | {"chat": self._template and asdict(self._template)}

    def resume(self, state: Mapping[str, Any]) -> bool:
        """A tokenizer's template may have been edited since, and the model knows the one that it was trained with."""
        before = self._template
        if state.get("chat") and self._source in (None, state["chat"]["source"]):
            self._template = ChatTemplate(**state["chat"])
        return super().resume(state) or self._template != before

    def _each_chat(self, block: Block, function: Callable[[list[Message]], Any]) -> list[Any]:
        results = []
        for row, cell in enumerate(block.fields["messages"][0].to_pylist()):
            try:
                results.append(function(_chat_in(cell)))
            except ValueError as error:
                raise CorpusError(f"{block.locate(row)}: in the messages, {error}") from error
        return results


def _chat_in(cell: str | bytes) -> list[Message]:
    """A chat that was saved as text is held to the limit on the depth of JSON."""
    if isinstance(value := value_of(cell), str):
        with suppress(json.JSONDecodeError):  # `as_messages` says what is wrong with the text
            if isinstance(parsed := parse_json(value), list):
                value = parsed
    return as_messages(value)


def _last_answer(chat: list[Message]) -> int | None:
    return max((at for at, message in enumerate(chat) if at and message["role"] == "assistant"), default=None)
