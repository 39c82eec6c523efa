"""A chat that is too long loses whole early turns, and then text inside its messages."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from lightning_text_buckets.chats.messages import INSTRUCTION_ROLES, Chat, Message
from lightning_text_buckets.tokens.base import Side

# The tokens of a chat before its last message's own, if that is learned, and the tokens from there on.
Measure = Callable[[Chat], tuple[int, int]]


def shortened(chat: Chat, measure: Measure, max_length: int, side: Side) -> Chat | None:
    """The most of a chat that fits, or None if its system turn, tools and role headers leave no room.

    A last message that is learned stays whole, for the caller to cut. It is left half of the room, if it needs that.
    """
    starts = _starts(chat)
    first = bisect_left(starts, True, key=lambda start: sum(measure(_from(chat, *start))) <= max_length)
    if first < len(starts):
        return _from(chat, *starts[first])
    chat = _from(chat, *starts[-1])
    frame, answer = measure(_capped(chat, 1, side))
    if frame + bool(answer) > max_length:
        return None
    room = max_length - min(answer, (max_length - frame + 1) // 2)
    caps = range(2, max(len(message.content) for message in chat.messages) + 1)
    fitting = bisect_left(caps, True, key=lambda cap: measure(_capped(chat, cap, side))[0] > room)
    return _capped(chat, 1 + fitting, side)


def _starts(chat: Chat) -> list[tuple[int, int]]:
    """The ways to lose more and more: the first question that stays, and the first message after it that does.

    A chat goes on at a question. After the last one it goes on at a call, so that no result lacks its call.
    """
    roles = [message.role for message in chat.messages]
    questions = [0, *(at for at, role in enumerate(roles) if at and role == "user")]
    calls = [at for at in range(questions[-1] + 2, len(roles) - 1) if roles[at] == "assistant"]
    return [(at, at + 1) for at in questions] + [(questions[-1], at) for at in calls]


def _from(chat: Chat, question: int, rest: int) -> Chat:
    kept = (at == question or at >= rest or each.role in INSTRUCTION_ROLES for at, each in enumerate(chat.messages))
    return chat.having(*(message for message, is_kept in zip(chat.messages, kept, strict=True) if is_kept))


def _capped(chat: Chat, characters: int, side: Side) -> Chat:
    def cut(message: Message) -> Message:
        if message.role in INSTRUCTION_ROLES or len(message.content) <= characters:
            return message
        content = message.content[-characters:] if side == "left" else message.content[:characters]
        return replace(message, content=content, learned=False)

    *context, last = chat.messages
    return chat.having(*map(cut, context), last if last.learned else cut(last))
