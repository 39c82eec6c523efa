"""A pair in one form, read from any of the layouts in which people save one."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from lightning_text_buckets.chats.messages import INSTRUCTION_ROLES, Chat, Message, read_tools, with_system
from lightning_text_buckets.corpus.values import parse_json
from lightning_text_buckets.tasks.causal_lm.layouts import USUAL_COLUMNS, Cells, holds_messages, join_texts, read_side

ANSWERS = ("chosen", "rejected")
PROMPTS = ("prompt", *reversed(USUAL_COLUMNS))
LIKELY_PROMPTS = ("instruction", "question", "query", "input")  # which are read only once the user names them
CELLS = (*PROMPTS, *ANSWERS, *LIKELY_PROMPTS, "system", "tools", "functions")

_SAVED_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:""")


class TextPair(NamedTuple):
    """The prompt is empty where each answer begins with it. A row to predict for may have fewer than two answers."""

    prompt: str
    answers: Sequence[str]

    @property
    def beginning(self) -> str:
        """The prompt, or else what both answers begin with: whole words, unless the script may have no spaces."""
        common = commonprefix(self.answers)  # noqa: RUF071 - these are no paths
        return self.prompt or (common.rpartition(" ")[0] if common.isascii() or " " in common else common)


class ChatPair(NamedTuple):
    """No turn of the prompt is learned, and each answer begins with a turn of the assistant."""

    prompt: Chat
    answers: Sequence[Sequence[Message]]


def as_saved(value: Any) -> Any:
    """A table's cell holds a message or a list of them as JSON or, from pandas, as Python prints it."""
    if not (isinstance(value, str) and _SAVED_MESSAGES.match(value)):
        return value
    for parse in parse_json, lambda text: ast.literal_eval(text.strip().replace("}\n {", "}, {")):  # as NumPy prints
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            first = found[0] if isinstance(found := parse(value), list) else found
            keys = first.keys() if isinstance(first, dict) else set()
            return found if {"role", "content"} <= keys or {"from", "value"} <= keys else value
    return value


def has_messages(cells: Cells) -> bool:
    return any(holds_messages(cells[name]) for name in (*PROMPTS, *ANSWERS))


def pair_in(cells: Cells, roles: Mapping[str, str] | None, *, chat: bool, to_predict: bool) -> TextPair | ChatPair:
    """With ``chat``, a prompt that is a text is a user's turn."""
    prompt = next(filter(None, map(cells.__getitem__, PROMPTS)), [])
    answers = [cells[name] for name in ANSWERS]
    if to_predict:
        answers = answers[: 1 + bool(answers[1])] if any(answers) else []
    for value in (value for side in (prompt, *answers) for value in side):
        if isinstance(value, list) and value and not isinstance(value[0], dict):
            raise ValueError(f"a prompt or an answer must be a text or messages, but is {value!r:.80}")
    if not has_messages(cells) and not (chat and prompt):
        text = prompt[0] if len(prompt) == 1 and isinstance(prompt[0], str) else join_texts(prompt)
        return TextPair(text, list(map(join_texts, answers)))
    if not chat:
        raise ValueError("there are messages, though the first rows are plain texts. Pass chat=True")
    turns = [read_side(each, "assistant", roles) for each in answers]
    messages, turns = _chats(_whole(prompt, cells, turns, roles), turns, roles)
    (system, *_), (tools, *_) = cells["system"] or [None], cells["tools"] or cells["functions"] or [None]
    return ChatPair(Chat([each.muted() for each in with_system(messages, system)], read_tools(tools)), turns)


def unread_prompts(cells: Cells, pair: TextPair) -> list[str]:
    """The columns that look like the prompt of a pair which has none, and whose texts the answers do not hold."""
    texts = ((name, text) for name in LIKELY_PROMPTS for text in cells[name] if isinstance(text, str))
    unread = (name for name, text in texts if not any(text.strip() in answer for answer in pair.answers))
    return [] if pair.prompt else list(unread)


def _whole(
    prompt: Sequence[Any], cells: Cells, answers: list[list[Message]], roles: Mapping[str, str] | None
) -> Sequence[Any]:
    """Some corpora repeat one turn of a chat as a text under ``prompt``. The chat is then the prompt."""
    chat = next(filter(holds_messages, map(cells.__getitem__, PROMPTS)), prompt)
    if chat is prompt:
        return prompt
    messages, text = _before(answers, read_side(chat, "user", roles)), join_texts(prompt).strip()
    repeats = any(each.content.strip() == text for each in messages)
    return chat if repeats and messages[-1].role != "assistant" else prompt


def _before(answers: list[list[Message]], chat: list[Message]) -> list[Message]:
    """A column of messages may hold the chat as it went on, with one of the answers."""
    return chat[:-1] if any(chat[-1:] == each[-1:] and each[-1].role == "assistant" for each in answers) else chat


def _chats(
    prompt: Sequence[Any], answers: list[list[Message]], roles: Mapping[str, str] | None
) -> tuple[list[Message], list[list[Message]]]:
    """The messages of the prompt, with those that the answers have in common, and the rest of each answer."""
    given = read_side(prompt, "user", roles) if prompt else []
    if not answers and len(given) > 1 and given[-1].role == "assistant":
        return given[:-1], [given[-1:]]
    given = _before(answers, given)
    in_step = zip(*(each[:-1] for each in answers), strict=False)
    common = [turns[0] for turns in takewhile(lambda turns: turns[0] == turns[-1], in_step)]
    answers = [each[len(common) :] for each in answers]
    if role := next((each[0].role for each in answers if each[0].role != "assistant"), None):
        raise ValueError(
            f"an answer begins with a message of the {role!r} that the other lacks. Chosen and rejected must be equal "
            "up to a turn of the assistant"
        )
    said = [each for each in given if each.role not in INSTRUCTION_ROLES]
    asks_again = any(each.role == "user" for each in common) and not holds_messages(prompt)
    if asks_again or (said and said[0].role == "user" and said[0] in common):  # the answers repeat the prompt
        given = [each for each in given if each not in said and each not in common]
    if not given and not common:
        raise ValueError("the answers have no prompt. Name its column as prompt=")
    return [*given, *common], answers
