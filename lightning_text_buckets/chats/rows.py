"""A chat as rows of text: one where the template keeps the history as it was written, and else several."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from lightning_text_buckets.chats.messages import Chat, Message
from lightning_text_buckets.chats.template import CALL, RESULT, THINK_TAGS, ChatTemplate
from lightning_text_buckets.chats.traces import TAG_END, find_end, tagged, traces
from lightning_text_buckets.chats.turns import Learned, Row, TurnFinder

MOST_TURNS_RENDERED = 256  # each with all before it, so that time and tokens grow with the square

_PARAMETERS = {"type": "object", "properties": {"a_key": {"type": "string", "description": "A key"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "a_tool", "description": "A tool", "parameters": _PARAMETERS}}


class _Shape(NamedTuple):
    """All that a template may tell a message by, but for its words."""

    role: str
    content: str
    has_reasoning: bool
    calls: int
    learned: bool


# The messages since the turn that was learned before, with the next one that is. The last step may have none.
_Step = tuple[_Shape, ...]
_Transition = tuple[_Step, _Step]


class _Frame(NamedTuple):
    """The text around a turn.

    Attributes:
        opening, openings: The text before the turn, and how often that stands since the turn that was learned before.
        end_mark, end_marks: The mark that ends the turn, and how often the turn has it.
        overhang: How far the turn's prompt goes on past its start, as by a tag that the turn lacks.
    """

    opening: str
    openings: int
    end_mark: str
    end_marks: int
    overhang: int


class RowWriter:
    """Writes chats by one template.

    To render each turn with its context takes quadratic time. So that is done for an outline of the chat, in which
    each kind of step follows each other kind once. If the outline is one row, the chat is rendered once, and its turns
    are found by the text that frames them in the outline. Since a word such as ``/no_think`` may steer a template, the
    prompt for the last turn is rendered too.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.turns = template, TurnFinder(template)
        self._frames = lru_cache(4096)(self._find_frames)

    def rows(self, chat: Chat) -> list[Row]:
        """Each turn is learned in one row. A chat with no turn to learn is one row too."""
        chat = self.template.escaped(chat)
        if not chat.learned:
            return [Row(self.template.render(chat))]
        transitions = list(pairwise([(), *_steps(chat)]))
        is_whole, frames = self._frames(tuple(dict.fromkeys(transitions)), bool(chat.tools))
        if frames and (row := self._scan(chat, [frames.get(each) for each in transitions])):
            return [row]
        if len(chat.learned) > MOST_TURNS_RENDERED:
            self.turns.row(chat, chat.learned[0])  # a fault that is easier to mend comes first
            raise ValueError(
                f"there are {len(chat.learned):,} turns to learn, and the limit is {MOST_TURNS_RENDERED} where a chat "
                "template rewrites earlier turns. Split the chat, or pass a chat_template= that keeps them"
            )
        if not is_whole:  # a short text that is dropped may also stand elsewhere, and a tagged one does not
            self._turn_by_turn(tagged(chat))
        return self._turn_by_turn(chat)

    def prompt(self, chat: Chat) -> str:
        """The text after which the assistant answers a chat."""
        return self.turns.prompt(self.template.escaped(chat))

    def _turn_by_turn(self, chat: Chat) -> list[Row]:
        """A turn joins the row of the one before if that, as the model wrote it, is how its context begins."""
        rows = list[Row]()
        for at in chat.learned:
            row = self.turns.row(chat, at)
            if rows and _goes_on(rows[-1], row.text[: row.learned[0].start]):
                row = Row(row.text, [*rows.pop().learned, *row.learned])
            rows.append(row)
        if not chat.messages[-1].learned and _goes_on(rows[-1], text := self.template.render(chat)):
            rows[-1] = Row(text, rows[-1].learned)
        return rows

    def _find_frames(
        self, transitions: Sequence[_Transition], has_tools: bool
    ) -> tuple[bool, Mapping[_Transition, _Frame]]:
        """Whether the template writes all of the outline and, if that is one row, the frame of each transition."""
        steps: list[_Step] = [()]
        for before, step in transitions:
            steps += [step] if steps[-1] == before else [before, step]
        outline = tagged(Chat([_example(shape) for step in steps for shape in step], [_TOOL] * has_tools))
        if len(outline.learned) > MOST_TURNS_RENDERED:
            return False, {}
        try:
            (text, learned), *others = self._turn_by_turn(outline)
            if others or text != self.template.render(outline) or len(learned) != len(outline.learned):
                return True, {}
        except ValueError:
            return False, {}
        frames, place = {}, 0
        for transition, (at, start, end) in zip(pairwise(steps), learned, strict=False):
            context, marks = text[place:start], self.template.mark_pattern.findall(text, start, end)
            opening, place = context.rpartition(TAG_END)[2], end
            if not (opening.strip() and marks and text.endswith(marks[-1], start, end)):
                return True, {}
            overhang = len(self.turns.unchecked_prompt(outline.before(at))) - start
            frames[transition] = _Frame(opening, context.count(opening), marks[-1], marks.count(marks[-1]), overhang)
        return True, frames

    def _scan(self, chat: Chat, frames: Sequence[_Frame | None]) -> Row | None:
        """The chat as one row, or None if its text is not as the outline's was."""
        text, learned, place = self.template.render(chat), list[Learned](), 0
        if not all(tool["function"]["name"] in text for tool in chat.tools):
            return None
        for before, at, frame in zip([-1, *chat.learned], chat.learned, frames, strict=False):
            assert frame is not None
            start = _end_of(text, frame.opening, frame.openings, place)
            if start is None or (end := _end_of(text, frame.end_mark, frame.end_marks, start)) is None:
                return None
            given = [trace for message in chat.messages[before + 1 : at] for _, trace in traces(message)]
            written = [trace for _, trace in traces(chat.messages[at])]
            is_framed = _has_all(text[place:start], given) and _has_all(text[start:end], written)
            if not is_framed or any(frame.opening in trace for trace in given):
                return None
            learned.append(Learned(at, start, place := end))
            prompt_length = start + frame.overhang
        last = learned[-1]
        prompt = self.turns.unchecked_prompt(chat.before(last.message))
        return Row(text, learned) if len(prompt) == prompt_length and text.startswith(prompt[: last.start]) else None


def _end_of(text: str, part: str, count: int, place: int) -> int | None:
    """Where a part has stood so many times in a text, from a place on."""
    for _ in range(count):
        if (place := text.find(part, place)) < 0:
            return None
        place += len(part)
    return place


def _has_all(text: str, parts: Sequence[str]) -> bool:
    """In linear time, where the parts come in their order."""
    place: int | None = 0
    return all(place := find_end(text, part, place or 0) or find_end(text, part) for part in parts)


def _goes_on(row: Row, text: str) -> bool:
    return text.startswith(row.text[: row.learned[-1].end])


def _steps(chat: Chat) -> Iterator[_Step]:
    step = list[_Shape]()
    for each in chat.messages:
        content = "text" * bool(each.content.strip())
        if each.role == "assistant" and "think>" in each.content:
            content = "".join(map(_without_words, THINK_TAGS.split(each.content)))
        step.append(_Shape(each.role, content, bool(each.reasoning), len(each.calls), each.learned))
        if each.learned:
            yield tuple(step)
            step = []
    if step:
        yield tuple(step)


def _without_words(piece: str) -> str:
    return piece.replace(piece.strip(), "text", 1) if piece.strip() and not THINK_TAGS.fullmatch(piece) else piece


def _example(shape: _Shape) -> Message:
    calls, other = list(CALL.calls) * shape.calls, RESULT.other if shape.role == "tool" else {}
    return Message(shape.role, shape.content, "reasoning" * shape.has_reasoning, calls, shape.learned, other)
