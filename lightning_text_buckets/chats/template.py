"""A chat template, and the form in which it takes messages."""

import json
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from lightning_text_buckets.chats.messages import Call, Chat, Message, map_texts
from lightning_text_buckets.tokens.base import Tokenizer
from lightning_text_buckets.tokens.huggingface import HuggingFace

Span = tuple[int, int]

THINK_TAGS = re.compile("(</?think>)")
# Stands after the first character of a mark that is a message's text, so that nothing takes it for the mark. It is
# gone before the text is tokenized, and is random so that no text can have it.
ESCAPE = uuid.uuid4().hex

QUESTION, ANSWER = Message("user", "AQuestionToFind"), Message("assistant", "AnAnswerToFind", learned=True)
CALL = Message("assistant", calls=[Call("a_tool", {"a_key": "AValueToFind"}, {"id": "call00001"})], learned=True)
RESULT = Message("tool", "AResultToFind", other={"tool_call_id": "call00001", "name": "a_tool"})

_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def read_template(given: Any) -> str | None:
    """The text of a ``chat_template=``, which may be a path. A name among the tokenizer's templates stays a name."""
    if not isinstance(given, str | os.PathLike | None):
        raise ValueError(f"chat_template must be the text or the path of a Jinja template, got {given!r}")
    if given is None or (isinstance(given, str) and is_jinja(given)):
        return given
    if not (path := Path(given).expanduser()).is_file():
        if isinstance(given, str) and given.isidentifier():
            return given
        raise ValueError(f"chat_template is neither a Jinja template nor a file: {os.fspath(given)!r:.200}")
    text: Any = path.read_text(encoding="utf-8-sig")
    with suppress(json.JSONDecodeError):  # as chat_template.json and tokenizer_config.json hold it
        text = saved.get("chat_template") if isinstance(saved := json.loads(text), dict) else None
    if not (isinstance(text, str) and is_jinja(text)):
        raise ValueError(f"{path} is given as chat_template, but holds no Jinja template")
    return text


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template, which transformers runs in its sandbox.

    Attributes:
        variables: The special tokens by the names that templates use, such as ``eos_token``.
        specials: The special tokens, and any other added tokens with which the template frames a turn.
    """

    source: str
    variables: Mapping[str, Any]
    specials: Sequence[str]

    @classmethod
    def of(cls, spec: Any, tokenizer: Tokenizer, source: str | None) -> "ChatTemplate":
        """The template of the user's ``tokenizer=``, which is ``spec``, unless ``source`` is given."""
        if isinstance(spec, str | os.PathLike) and not os.path.isfile(spec):  # noqa: PTH113 - it may be a Hub name
            spec = _transformers().AutoTokenizer.from_pretrained(spec, trust_remote_code=False)
        if not isinstance(tokenizer, HuggingFace) or (source is None and not hasattr(spec, "apply_chat_template")):
            raise ValueError("Chats need a Hugging Face tokenizer= and its chat template, or another as chat_template=")
        if hasattr(spec, "apply_chat_template"):
            if source is None and not spec.chat_template:
                raise ValueError(f"The tokenizer {spec.name_or_path} has no chat template. Pass one as chat_template=")
            source, variables, named = spec.get_chat_template(source), spec.special_tokens_map, spec.all_special_tokens
        else:
            ids = {f"{role}_token": getattr(tokenizer, f"{role}_id") for role in ("bos", "eos", "pad", "unk")}
            variables = {name: tokenizer.spell([id_]) for name, id_ in ids.items() if id_ is not None}
            named = variables.values()
        if source is None or not is_jinja(source):
            raise ValueError(f"chat_template={source!r:.80} is no Jinja template, no file, and none of the tokenizer's")
        added = json.loads(tokenizer._definition).get("added_tokens") or ()
        template = cls(
            source, dict(variables), sorted({*named, *(each["content"] for each in added if each["special"])})
        )
        with suppress(ValueError):  # the first real chat reports it, with its line
            text = template.render(Chat([QUESTION, ANSWER, QUESTION]), prompt=True)
            frames = {each["content"] for each in added if re.fullmatch(r"[<\[].+[>\]]", each["content"])}
            template = replace(template, specials=sorted({*template.specials, *filter(text.__contains__, frames)}))
        return template

    @cached_property
    def marks(self) -> list[str]:
        """The tokens that only the template may write. Data sets write their reasoning between think tags."""
        is_unknown = re.compile(r"\W+unk\W+", re.IGNORECASE).fullmatch  # which a tokenizer also gives for rare text
        return [token for token in self.specials if not (is_unknown(token) or THINK_TAGS.fullmatch(token))]

    @cached_property
    def mark_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.marks, key=len, reverse=True))) or "(?!)")

    @cached_property
    def has_generation_tags(self) -> bool:
        return bool(_GENERATION_TAG.search(self.source))

    def escaped(self, chat: Chat) -> Chat:
        """The chat with no mark in any of its texts."""
        texts = [repr(chat.tools)] + [repr(each) if each.calls or each.other else "" for each in chat.messages]
        texts += [text for each in chat.messages for text in (each.content, each.reasoning)]
        if not self.mark_pattern.search("\n".join(texts)):
            return chat
        return map_texts(chat, lambda text: self.mark_pattern.sub(escape, text))

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        """The text of a chat or, with ``prompt``, the text after which the assistant speaks."""
        return self._render(chat, add_generation_prompt=prompt)[0]

    def render_tagged(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text of a chat, and the spans that the template puts between ``{% generation %}`` tags."""
        return self._render(chat, return_assistant_tokens_mask=self.has_generation_tags)

    def run(self, messages: list[dict[str, Any]], **options: Any) -> tuple[str, list[Span]]:
        """Give the template these messages as they are."""
        try:
            texts, spans = self._jinja([messages], chat_template=self.source, **options, **self.variables)
        except Exception as error:  # a template raises its own, as for roles that do not alternate
            raise ValueError(f"the chat template raised {type(error).__name__}: {error}") from error
        return texts[0], spans[0] if spans else []

    def _render(self, chat: Chat, **options: bool) -> tuple[str, list[Span]]:
        messages = [_record(message, self._form) for message in chat.messages]
        return self.run(messages, tools=list(chat.tools) or None, **options)

    @cached_property
    def _jinja(self) -> Callable[..., Any]:
        return _transformers().utils.chat_template_utils.render_jinja_template

    @cached_property
    def _form(self) -> "_Form":
        """The first form of a content, and of a call, that the template writes, and not as Python's ``repr``."""

        def written(form: _Form, *messages: Message) -> str:
            with suppress(ValueError):
                return self.run([_record(message, form) for message in messages])[0]
            return ""

        as_text, in_parts = (written(_Form(each), QUESTION) for each in (False, True))
        found = _Form(QUESTION.content not in as_text and QUESTION.content in in_parts and "'text'" not in in_parts)
        (call,) = CALL.calls
        for flat, json_text in product([False, True], repeat=2):
            text = written(form := _Form(found.in_parts, flat, json_text), QUESTION, CALL)
            if all(each in text for each in (call.name, *call.arguments)) and repr(call.arguments) not in text:
                return form
        return found


class _Form(NamedTuple):
    """Whether a content is a list of parts, a call lacks the key ``function``, and its arguments are JSON text."""

    in_parts: bool
    flat: bool = False
    json_text: bool = False


def escape(found: re.Match[str]) -> str:
    return found[0][0] + ESCAPE + found[0][1:]


def _record(message: Message, form: _Form) -> dict[str, Any]:
    """A message in OpenAI's form. Templates differ in what they call the reasoning."""
    content = [{"type": "text", "text": message.content}] if form.in_parts else message.content
    record = {**message.other, "role": message.role, "content": content}
    if message.reasoning:
        record |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
    for call in message.calls:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if form.json_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        wrapped = function if form.flat else {"function": function}
        record.setdefault("tool_calls", []).append({**call.other, "type": "function", **wrapped})
    return record


def _transformers() -> Any:
    try:
        import transformers.utils.chat_template_utils
    except ImportError as error:
        raise ImportError("Chats need transformers: pip install 'lightning-text-buckets[hf]'") from error
    return transformers
