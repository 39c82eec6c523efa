"""What a message must leave in a template's text, and how to tell a text that is changed from one that is dropped."""

import json
from collections.abc import Iterator
from dataclasses import replace

from lightning_text_buckets.chats.messages import Chat, Message
from lightning_text_buckets.chats.template import THINK_TAGS

TAG_END = "Tagend"


def traces(message: Message) -> Iterator[tuple[str, str]]:
    """Each text of a message, after the name of the part that it belongs to."""
    for call in message.calls:
        yield from (("call", text) for text in (call.name, *call.arguments))
    if reasoning := message.reasoning.strip():
        yield "reasoning", reasoning
    *thoughts, content = THINK_TAGS.split(message.content)[::2] if message.role == "assistant" else [message.content]
    yield from (("reasoning", text) for text in map(str.strip, thoughts) if text)
    if content := content.strip():
        yield "text", content


def find_end(text: str, trace: str, start: int = 0) -> int | None:
    """Where a trace ends in a text, which may have it as it is or inside JSON."""
    if (at := text.find(trace, start)) < 0:
        at = text.find(trace := json.dumps(trace, ensure_ascii=False)[1:-1], start)
    return None if at < 0 else at + len(trace)


def tagged(chat: Chat) -> Chat:
    """The chat with a word of its own at both ends of each trace, and the name of each tool."""
    numbers = iter(range(1 << 62))

    def tag(text: str) -> str:
        if not (inner := text.strip()) or THINK_TAGS.fullmatch(text):
            return text
        return text.replace(inner, f"Tag{(number := next(numbers))}x{inner}Tag{number}{TAG_END}", 1)

    def tag_message(message: Message) -> Message:
        pieces = THINK_TAGS.split(message.content) if message.role == "assistant" else [message.content]
        calls = [
            replace(call, name=tag(call.name), arguments={tag(key): item for key, item in call.arguments.items()})
            for call in message.calls
        ]
        return replace(message, content="".join(map(tag, pieces)), reasoning=tag(message.reasoning), calls=calls)

    tools = [{**tool, "function": {**tool["function"], "name": tag(tool["function"]["name"])}} for tool in chat.tools]
    return Chat(list(map(tag_message, chat.messages)), tools)


def has_tags(text: str, trace: str) -> bool:
    """Whether a text has both ends of a trace of a `tagged` chat, whatever a template has made of the rest."""
    number = trace[: trace.index("x")]
    return f"{number}x" in text and number + TAG_END in text
