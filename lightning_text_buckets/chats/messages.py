"""A chat in one form, read from any of the forms in which people save one."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_text_buckets.corpus.values import parse_json

INSTRUCTION_ROLES = ("system", "developer")

_CALLER = "function_call"  # a turn of the assistant whose content is the JSON of its calls
_ROLES = {
    **{role: role for role in INSTRUCTION_ROLES},
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys([_CALLER, "tool_call"], _CALLER),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_USUAL_ROLES = f"'system', 'user', 'assistant', {_CALLER!r} or 'tool'"
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_CONTENT_KEYS = {"content", "value"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "tool_call", "function_calls", "function_call")
_SWITCH_KEYS = ("weight", "train")
_READ_KEYS = {"role", "content", "refusal", *_REASONING_KEYS, *_CALL_KEYS, *_SWITCH_KEYS}


@dataclass(frozen=True)
class Call:
    """A call of a tool. ``other`` has keys such as ``id``, which a template may use."""

    name: str
    arguments: Mapping[str, Any]
    other: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Message:
    """One turn of a chat.

    Attributes:
        learned: Whether it is a turn of the assistant that is neither muted nor empty.
        other: Keys such as ``name`` and ``tool_call_id``, which a template may use.
    """

    role: str
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    learned: bool = False
    other: Mapping[str, Any] = field(default_factory=dict)

    def muted(self) -> "Message":
        return replace(self, learned=False)


@dataclass(frozen=True)
class Chat:
    """Messages, and the JSON schema of each tool that the assistant may call."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()

    @property
    def learned(self) -> list[int]:
        return [at for at, message in enumerate(self.messages) if message.learned]

    def having(self, *messages: Message) -> "Chat":
        return Chat(messages, self.tools)

    def before(self, at: int | None) -> "Chat":
        return Chat(self.messages[:at], self.tools)

    def question(self) -> "Chat":
        """All that comes before the last answer."""
        answers = [at for at, message in enumerate(self.messages) if at and message.role == "assistant"]
        return self.before(max(answers, default=None))


def check_roles(roles: Any) -> None:
    """A name that stands for itself is a role of the template's own, and is never learned."""
    if not isinstance(roles, Mapping) or not all(isinstance(each, str) for pair in roles.items() for each in pair):
        raise ValueError(f"roles maps names to roles, as in {{'agent': 'assistant'}}, got {roles!r}")
    for name, role in roles.items():
        if role.lower() not in _ROLES and role != name:
            raise ValueError(f"roles must map {name!r} to {_USUAL_ROLES}, or else to itself, got {role!r}")


def read_messages(value: Any, roles: Mapping[str, str] | None = None) -> list[Message]:
    """From a list of messages, or its JSON. ``roles`` gives the meaning of further names for roles."""
    value = _parsed(value)
    if not isinstance(value, list) or not value or not all(isinstance(message, dict) for message in value):
        raise ValueError(f"a chat must be a list of messages, but is {value!r:.80}")
    records = [{_KEYS.get(key, key): item for key, item in given.items() if item is not None} for given in value]
    for given, record in zip(value, records, strict=True):
        says = given.keys() & _CONTENT_KEYS or record.keys() & {"refusal", *_CALL_KEYS, *_REASONING_KEYS}
        if not isinstance(record.get("role"), str) or not says:
            raise ValueError(f"a message needs 'role' and 'content', or 'from' and 'value', but is {given!r:.80}")
        record["role"] = record["role"].strip().lower()
    known = _ROLES | {name.strip().lower(): _ROLES.get(role.lower(), role) for name, role in (roles or {}).items()}
    found = list(dict.fromkeys(record["role"] for record in records))
    if unknown := [role for role in found if role not in known]:
        raise ValueError(
            f"the roles are {found!r:.200}, of which {unknown!r:.200} are not known. Say whether each stands for "
            f"{_USUAL_ROLES}, as in roles={{{unknown[-1]!r:.40}: 'assistant'}}"
        )
    return [_message(record, known[record["role"]]) for record in records]


def read_tools(value: Any) -> list[Mapping[str, Any]]:
    """From a list of schemas or its JSON, with or without OpenAI's wrapping, to the form that templates take."""
    if not value or (isinstance(value, str) and not value.strip()):
        return []
    tools = [_parsed(tool) for tool in _listed(_parsed(value))]
    tools = [tool if isinstance(tool, dict) and "function" in tool else {"function": tool} for tool in tools]
    for tool in tools:
        if not isinstance(tool["function"], dict) or not isinstance(tool["function"].get("name"), str):
            raise ValueError(f"a tool must be a JSON schema with a 'name', but is {tool['function']!r:.80}")
    return [{"type": "function", **tool} for tool in tools]


def with_system(messages: Sequence[Message], system: Any) -> list[Message]:
    """With a system turn that was saved apart from the messages, unless they begin with that one."""
    text, _ = _content(system or "")
    is_there = messages[0].role in INSTRUCTION_ROLES and messages[0].content.strip() == text.strip()
    return [Message("system", text), *messages] if text.strip() and not is_there else list(messages)


def without_nulls(value: Any, kept: Collection[str] = _CONTENT_KEYS) -> Any:
    """A table with a schema gives each object the keys of all the others, as nulls. A message's content may be null."""
    if isinstance(value, dict):
        return {key: without_nulls(item, ()) for key, item in value.items() if item is not None or key in kept}
    return [without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a chat, or of any part of one, with each of its texts changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Chat | Message | Call):
        return type(value)(**{name: map_texts(item, change) for name, item in vars(value).items()})
    if isinstance(value, dict):
        return {change(key): map_texts(item, change) for key, item in value.items()}
    return [map_texts(item, change) for item in value] if isinstance(value, list | tuple) else value


def _message(record: Mapping[str, Any], role: str) -> Message:
    content, is_caller = record.get("content", ""), role == _CALLER
    content, role = content or record.get("refusal") or content, "assistant" if is_caller else role
    if role == "tool" and isinstance(content, list) and not (content and all(map(_is_text_part, content))):
        content = json.dumps(content, ensure_ascii=False)  # a result that is a list, and no list of parts
    content, thoughts = _content(content)
    if record.keys() <= {"role", "content"} and not is_caller and not thoughts:
        return Message(role, content, learned=role == "assistant" and bool(content.strip()))
    calls = [call for key in _CALL_KEYS for call in _listed(_parsed(record.get(key) or []))]
    if is_caller and not calls:  # the JSON may follow some reasoning
        thought, end, call = content.rpartition("</think>") if content.lstrip().startswith("<") else ("", "", content)
        content, calls = thought + end, _listed(_parsed(call))
    reasoning = "".join(_content(next(filter(None, map(record.get, _REASONING_KEYS)), ""))) + thoughts
    for key in _SWITCH_KEYS:
        if record.get(key, 1) not in (0, 1):
            raise ValueError(f"a message's {key!r} must be 0 or 1, or false or true, but is {record[key]!r:.40}")
    says_something = bool(content.strip() or reasoning.strip() or calls)
    learned = role == "assistant" and says_something and all(record.get(key, 1) for key in _SWITCH_KEYS)
    other = {key: item for key, item in record.items() if key not in _READ_KEYS}
    return Message(role, content, reasoning, list(map(_call, calls)), learned, other)


def _content(value: Any) -> tuple[str, str]:
    """The text, and any reasoning among its parts. Other values, such as a tool's result, become their JSON."""
    if isinstance(value, str):
        return value, ""
    if not isinstance(value, list) or not all(map(_is_part, value)):
        return json.dumps(value, ensure_ascii=False), ""
    texts, thoughts = list[str](), list[str]()
    for part in value:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = part.get("type", "text")
        text = next((part[key] for key in ("text", kind, "content", "value") if part.get(key) is not None), None)
        if not isinstance(text, str) or not (kind in _REASONING_KEYS or kind.endswith("text")):
            raise ValueError(f"only text can be read, but a message has the part {part!r:.80}")
        (thoughts if kind in _REASONING_KEYS else texts).append(text)
    return "".join(texts), "".join(thoughts)


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text"


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str)
    return isinstance(value.get("type"), str) or value.keys() == {"text"}


def _call(given: Any) -> Call:
    call = _parsed(given)
    function = (_parsed(call.get("function")) or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a call needs a 'name' and 'arguments', but is {given!r:.80}")
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call must be a JSON object, but are {arguments!r:.80}")
    return Call(function["name"], arguments, {key: call[key] for key in ("id", "type") if call.get(key)})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _parsed(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"the text {value!r:.80} is not JSON ({error.msg}, at character {error.pos})") from None
