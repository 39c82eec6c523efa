"""Chats as one row each, with their messages as they are saved, for a run whose ``Rules`` say that it began so."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.chats.template import ANSWER, ChatTemplate, Span
from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.context import Context
from lightning_text_buckets.corpus import Block
from lightning_text_buckets.corpus.values import value_of
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.ragged import common_start
from lightning_text_buckets.tasks.causal_lm.completions import Completions
from lightning_text_buckets.tasks.causal_lm.layouts import each_row
from lightning_text_buckets.tasks.causal_lm.task import CausalLMTask

Record = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_KEYS = {"from": "role", "value": "content"}


@dataclass(frozen=True)
class WholeChats(CausalLMTask):
    """Every assistant turn is learned as it stands in the template's text of the whole chat."""

    template: ChatTemplate

    def rows(self, block: Block, context: Context) -> Completions:
        encoder, rendered = context.encoders["text"], _each_chat(block, self._render)
        ids = encoder.content(pa.array([text for text, _ in rendered], pa.string()))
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
        texts = _each_chat(block, lambda chat: self._prompt(chat[: _last_answer(chat)]))
        ids = context.encoders["text"].content(pa.array(texts, pa.string()))
        return Completions.split(ids, np.full(len(ids.values), IGNORED_LABEL))

    def reference_texts(self, block: Block, context: Context) -> list[list[str]]:
        return _each_chat(block, lambda chat: [_text_of(chat[at]) if (at := _last_answer(chat)) else ""])

    def _prompt(self, chat: list[Record]) -> str:
        return self.template.run(chat, add_generation_prompt=True)[0]

    def _render(self, chat: list[Record]) -> tuple[str, list[Span]]:
        text, tagged = self.template.run(chat, return_assistant_tokens_mask=self.template.has_generation_tags)
        if self.template.has_generation_tags:
            return text, [self._with_end_token(text, *span) for span in tagged]
        if not (turns := [at for at, message in enumerate(chat) if message["role"] == "assistant"]):
            return text, []
        is_in_parts = isinstance(chat[turns[0]]["content"], list)
        probe = {
            "role": "assistant",
            "content": [{"type": "text", "text": ANSWER.content}] if is_in_parts else ANSWER.content,
        }
        opening, _, after = self.template.run([*chat[: turns[0]], probe])[0].rpartition(ANSWER.content)
        closers = len(self._special.findall(after)) - 1
        return text, [
            self._turn(text, chat, at, len(self._prompt(chat[:at]) if at else opening), closers) for at in turns
        ]

    def _turn(self, text: str, chat: list[Record], at: int, start: int, closers: int) -> Span:
        """Once other turns follow one, a template may drop its reasoning, or give it another end token."""
        so_far = self.template.run(chat[: at + 1])[0]
        specials = list(self._special.finditer(so_far, start))
        if len(specials) > closers >= 0:
            own = specials[-1 - closers]
            said = so_far[start : own.start()].rstrip()
            for end in reversed([*islice(self._special.finditer(text, start), len(specials) - closers)]):
                kept = text[start : end.start()].strip()
                if said.endswith(kept) and (kept or not said or end[0] == own[0]):
                    return start, end.end()
        raise ValueError(f"the chat template rewrites message {at}")

    def _with_end_token(self, text: str, start: int, end: int) -> Span:
        if text[start:end].rstrip().endswith(tuple(self.template.specials)):
            return start, end
        following = self._special.match(text, len(text) - len(text[end:].lstrip()))
        return start, following.end() if following else end

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.template.specials, key=len, reverse=True))) or "(?!)")


def _each_chat(block: Block, function: Callable[[list[Record]], Any]) -> list[Any]:
    return each_row(block, block.fields["messages"][0].to_pylist(), lambda cell: function(_records(value_of(cell))))


def _records(value: Any) -> list[Record]:
    chat = json.loads(value) if isinstance(value, str) else value
    chat = [{_KEYS.get(key, key): item for key, item in each.items() if item is not None} for each in chat]
    roles = (each["role"].strip().lower() for each in chat)
    return [{"content": "", **each, "role": _ROLES.get(role, role)} for each, role in zip(chat, roles, strict=True)]


def _text_of(message: Record) -> str:
    if not isinstance(content := message["content"], list):
        return str(content)
    return "".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in content)


def _last_answer(chat: list[Record]) -> int | None:
    return max((at for at, message in enumerate(chat) if at and message["role"] == "assistant"), default=None)
