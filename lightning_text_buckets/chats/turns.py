"""One turn of the assistant, found by rendering the chat without it and with it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from lightning_text_buckets.chats.messages import Chat, Message
from lightning_text_buckets.chats.template import (
    ANSWER,
    CALL,
    ESCAPE,
    QUESTION,
    RESULT,
    THINK_TAGS,
    ChatTemplate,
    Span,
    escape,
)
from lightning_text_buckets.chats.traces import find_end, has_tags, tagged, traces

_PROBE = "APlaceToFind"
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_ESCAPED_THINK_TAG = re.compile(f"<{ESCAPE}(/?think>)")


class Learned(NamedTuple):
    """The characters of a row that are learned for the message at ``message``."""

    message: int
    start: int
    end: int


class Row(NamedTuple):
    """A text that a template has written, and what is learned of it."""

    text: str
    learned: Sequence[Learned] = ()


@dataclass(frozen=True)
class TurnFinder:
    """Writes a turn after the context that the model would be given for it. Chats must be ``template.escaped``."""

    template: ChatTemplate

    def row(self, chat: Chat, at: int) -> Row:
        """The message at ``at`` after its context. It is an error if the template drops a part of either."""
        chat, faults = chat.before(at + 1), []
        for form in self._forms(chat.messages[at]):
            row, start = self._write(chat, form)
            lacking = _first_lacking(chat, row.text, start, lambda text, trace: find_end(text, trace) is not None)
            if lacking:  # the template may only have changed the text, as by replacing a word
                probe = tagged(chat)
                probed, probed_start = self._write(probe, form)
                lacking = _first_lacking(probe, probed.text, probed_start, has_tags)
            # A template that closes the reasoning by itself has no place for more.
            closings = row.text.count("</think>", max(start - 20, 0))
            if not lacking and (form is _as_given or closings == 1):
                return row
            faults.append(lacking)
        raise ValueError(f"the chat template does not write {faults[0]}")

    def prompt(self, chat: Chat) -> str:
        """The text after which the assistant answers a chat. It is an error if the template drops a part of that."""
        text = self.unchecked_prompt(chat)
        chat = chat.having(*map(Message.muted, chat.messages), Message("assistant"))
        if _first_lacking(chat, text, len(text), lambda text, trace: find_end(text, trace) is not None):
            text_with_tags = self.unchecked_prompt((probe := tagged(chat)).before(-1))
            if lacking := _first_lacking(probe, text_with_tags, len(text_with_tags), has_tags):
                raise ValueError(f"the chat template does not write {lacking}")
        return text

    def unchecked_prompt(self, chat: Chat) -> str:
        if chat.messages:
            return self.template.render(chat, prompt=True)
        return self.template.render(chat.having(ANSWER)).rpartition(ANSWER.content)[0]  # few take an empty chat

    @cached_property
    def end_marks(self) -> list[str]:
        """The marks with which the model ends an answer, and a call."""
        found = []
        for message in ANSWER, CALL:
            with suppress(ValueError):
                text, learned = self.row(Chat([QUESTION, message]), 1)
                found += [mark for mark in self.template.marks if text.endswith(mark, 0, learned[-1].end)]
        return list(dict.fromkeys(found))

    def _forms(self, message: Message) -> Iterator[Callable[[Message], Message]]:
        """The ways to hand a turn to the template. One that knows think tags may read reasoning only between those."""
        yield _as_given
        if "think>" in self.template.source and (message.reasoning or "</think>" in message.content):
            yield _reasoning_in_content

    def _render(self, chat: Chat) -> tuple[str, list[Span]]:
        text, spans = self.template.render_tagged(chat)
        text, hidden_tags = _ESCAPED_THINK_TAG.subn(r"<\1", text)
        return text, [] if hidden_tags else spans

    def _write(self, chat: Chat, form: Callable[[Message], Message]) -> tuple[Row, int]:
        """The row of a chat's last message, and where its context ends."""
        *context, message = chat.messages
        prompt = self.unchecked_prompt(chat.having(*context))
        text, spans = self._render(chat.having(*context, form(message)))
        start = len(prompt)
        if not text.startswith(prompt):
            start, in_text = self._parting(chat.having(*context), form(message), prompt, text)
            text = prompt[:start] + text[in_text:]
            spans = [(first + start - in_text, last + start - in_text) for first, last in spans]
        spans = [(max(first, start), last) for first, last in spans if last > start]
        if spans:
            if text[start : spans[0][0]].isspace():  # which the model has to write too
                spans[0] = start, spans[0][1]
            spans[-1] = self._with_end_mark(text, *spans[-1])
        else:
            text, end = self._ended(text, start, message, len(context))
            spans = [(start, end)]
        return Row(text, [Learned(len(context), *span) for span in spans]), start

    def _parting(self, context: Chat, message: Message, prompt: str, text: str) -> tuple[int, int]:
        """Where a turn begins in its prompt and in its chat, which do not begin alike.

        The prompt may open a tag that the turn does not have. The two may also differ earlier, so they are compared
        from the end of the context's last message.
        """
        tails = prompt, text
        if context.messages:
            *earlier, last = context.messages
            probe = context.having(*earlier, replace(last, content=last.content + _PROBE))
            probed = self.unchecked_prompt(probe), self._render(probe.having(*probe.messages, message))[0]
            if all(_PROBE in each for each in probed):
                tails = probed[0].rpartition(_PROBE)[2], probed[1].rpartition(_PROBE)[2]
        shared = len(_OPEN_TAG.sub("", commonprefix(tails)))  # noqa: RUF071 - these are no paths
        return len(prompt) - len(tails[0]) + shared, len(text) - len(tails[1]) + shared

    def _ended(self, text: str, start: int, message: Message, at: int) -> tuple[str, int]:
        """The text, and the end of the mark with which the model stops."""
        if self._marks_after_turn is not None:
            marks = list(self.template.mark_pattern.finditer(text, start))
            if len(marks) > self._marks_after_turn:
                return text, marks[-1 - self._marks_after_turn].end()
        elif mark := self._next_role_marks[bool(message.calls)]:
            return text + mark, len(text) + len(mark)
        if not text[start:].strip() or self._marks_after_turn is not None:
            return text, len(text)  # the turn is not written, which `row` reports
        raise ValueError(
            f"the chat template ends message {at} with no special token, so a model would never stop. "
            "Pass a chat_template= that writes one there, such as {{ eos_token }}"
        )

    @cached_property
    def _marks_after_turn(self) -> int | None:
        """How many marks close a chat and are no part of its last turn, or None if no mark ends a turn."""
        last, inner = self._after(ANSWER), self._after(ANSWER, QUESTION)
        marks, inner_marks = map(self.template.mark_pattern.findall, (last, inner))
        if not marks:
            return None
        if self.template.mark_pattern.sub("", last[last.index(marks[0]) :]).strip():  # it opens another turn
            return len(marks) - 1
        return len(marks) - max(len(commonprefix([marks, inner_marks])), 1)  # noqa: RUF071

    @cached_property
    def _next_role_marks(self) -> list[str | None]:
        """Some models stop by writing the next speaker's mark: the user's after an answer, a tool's after a call."""
        user, marks = self._after(ANSWER, QUESTION).strip(), self.template.mark_pattern
        if user not in self.template.marks:
            return [None, None]
        with suppress(ValueError):
            call, answered = (self.template.render(Chat([QUESTION, CALL, *more])) for more in ([], [RESULT]))
            if found := marks.search(answered, len(call)):
                return [user, found[0]]
        return [user, user]

    def _after(self, message: Message, *following: Message) -> str:
        """The text between an answer and what follows it."""
        text = self.template.render(Chat([QUESTION, message, *following]))
        return text.partition(message.content)[2].partition(QUESTION.content)[0]

    def _with_end_mark(self, text: str, start: int, end: int) -> Span:
        """A span between generation tags, which ends with the mark that stands last in it or first after it."""
        if (kept := text[start:end].rstrip()).endswith(tuple(self.template.marks)):
            return start, start + len(kept)
        following = self.template.mark_pattern.match(text, len(text) - len(text[end:].lstrip()))
        return start, following.end() if following else end


def _as_given(message: Message) -> Message:
    return message


def _reasoning_in_content(message: Message) -> Message:
    """With tags that the template does not see, since some take the reasoning even from the last turn."""
    content = f"<think>\n{message.reasoning.strip()}\n</think>\n\n" * bool(message.reasoning) + message.content
    return replace(message, content=THINK_TAGS.sub(escape, content), reasoning="")


def _first_lacking(chat: Chat, text: str, start: int, is_in: Callable[[str, str], bool]) -> str | None:
    """Words for a part that a row lacks: of its turn, of the messages since the turn before, or of the tools."""
    at, context = len(chat.messages) - 1, text[:start]
    advice = ". Pass a chat_template= that does"
    for part, trace in traces(chat.messages[at]):
        if not is_in(text[start:], trace):
            return f"the {part} of message {at}{advice}"
    for earlier in reversed(range(at)):
        if (message := chat.messages[earlier]).learned:
            break
        # At inference too, a template may keep no more of the assistant's earlier turns than their calls or answers.
        needed = (
            ("call" if message.calls else "text",) if message.role == "assistant" else ("call", "reasoning", "text")
        )
        for part, trace in traces(message):
            if part in needed and not is_in(context, trace):
                return f"the {part} of message {earlier}, whose role is {message.role!r}{advice}"
    if not all(is_in(context, tool["function"]["name"]) for tool in chat.tools):
        return f"the list of tools{advice}, or tools=False to leave it out"
    return None
