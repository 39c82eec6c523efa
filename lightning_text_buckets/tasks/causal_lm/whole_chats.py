"""A chat template: the text that it makes of a chat, and where the assistant's turns lie in that text."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from lightning_text_buckets.tokens.base import Tokenizer
from lightning_text_buckets.tokens.huggingface import HuggingFace

Message = dict[str, Any]
Span = tuple[int, int]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PROBE = "AnAnswerToFindAgain"
_INEXACT = "so the assistant's turns cannot be found exactly. Pass a chat_template= with {% generation %} marks"


def as_messages(value: Any) -> list[Message]:
    """A chat with ``role`` and ``content``, also from ShareGPT's ``from`` and ``value``, or from JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f"the text {value!r:.80} is not JSON ({error.msg}, at character {error.pos})") from None
    if not isinstance(value, list) or not value or not all(isinstance(message, Mapping) for message in value):
        raise ValueError(f"a chat must be a list of messages, but is {value!r:.80}")
    messages = []
    for given in value:
        names = {"from": "role", "value": "content"}
        message = {names.get(key, key): item for key, item in given.items() if item is not None}
        if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
            raise ValueError(f"a message needs 'role' and 'content', or 'from' and 'value', but is {given!r:.80}")
        role = message["role"].strip().lower()
        messages.append({"content": "", **message, "role": _ROLES.get(role, role)})
    return messages


def text_of(message: Message) -> str:
    """A message's content is text, or a list of parts."""
    if not isinstance(content := message["content"], list):
        return str(content)
    return "".join(part.get("text") or "" if isinstance(part, Mapping) else str(part) for part in content)


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template, which transformers runs in its sandbox.

    Attributes:
        variables: The special tokens by the names that templates use, such as ``eos_token``.
        specials: All special tokens, any of which may end a turn.
    """

    source: str
    variables: Mapping[str, Any]
    specials: Sequence[str]

    @classmethod
    def of(cls, spec: Any, tokenizer: Tokenizer, source: str | None) -> "ChatTemplate":
        """The template of the user's ``tokenizer=``, which is ``spec``, unless ``source`` is given."""
        if isinstance(spec, str | os.PathLike) and not os.path.isfile(spec):  # noqa: PTH113 - it may be a Hub name
            spec = _transformers().AutoTokenizer.from_pretrained(spec, trust_remote_code=False)
        if hasattr(spec, "apply_chat_template"):
            if source is None and not spec.chat_template:
                raise ValueError(f"The tokenizer {spec.name_or_path} has no chat template. Pass one as chat_template=")
            added = (token.content for token in spec.added_tokens_decoder.values() if token.special)
            specials = sorted({*spec.all_special_tokens, *added})
            return cls(spec.get_chat_template(source), dict(spec.special_tokens_map), specials)
        if source is None or not isinstance(tokenizer, HuggingFace):
            raise ValueError(
                "messages= needs a Hugging Face tokenizer= and its chat template, or another as chat_template="
            )
        ids = {f"{role}_token": getattr(tokenizer, f"{role}_id") for role in ("bos", "eos", "pad", "unk")}
        variables = {name: tokenizer.spell([id_]) for name, id_ in ids.items() if id_ is not None}
        return cls(source, variables, sorted({*variables.values(), *tokenizer.special_tokens}))

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant speaks."""
        return self._render(messages, add_generation_prompt=True)[0]

    def render(self, messages: list[Message]) -> tuple[str, list[Span]]:
        """The text of a chat, and the span of each assistant turn with the token that ends it."""
        has_marks = bool(_GENERATION_MARK.search(self.source))
        text, marked = self._render(messages, return_assistant_tokens_mask=has_marks)
        if has_marks:
            return text, [self._with_end_token(text, *span) for span in marked]
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            return text, []
        opening, closers = self._frame(messages, turns[0])
        return text, [
            self._find_turn(text, messages, at, self.prompt(messages[:at]) if at else opening, closers) for at in turns
        ]

    def _frame(self, messages: list[Message], at: int) -> tuple[str, int]:
        """The text before an answer at this place, and how many special tokens close the chat after its end token."""
        content = [{"type": "text", "text": _PROBE}] if isinstance(messages[at]["content"], list) else _PROBE
        text = self._render([*messages[:at], {"role": "assistant", "content": content}])[0]
        before, found, after = text.rpartition(_PROBE)
        if not found:
            raise ValueError(f"the chat template does not write message {at}, {_INEXACT}")
        if not (specials := self._special.findall(after)):
            raise ValueError(
                f"the chat template ends message {at} with no special token, so a model would never stop. "
                "Pass a chat_template= that writes one there, such as {{ eos_token }}"
            )
        return before, len(specials) - 1

    def _find_turn(self, text: str, messages: list[Message], at: int, before: str, closers: int) -> Span:
        """A turn is what the chat up to it adds to the prompt for it.

        Once others follow it, a template may drop its beginning, which is reasoning, or give it another end token.
        """
        so_far, start = text if at == len(messages) - 1 else self._render(messages[: at + 1])[0], len(before)
        if not (text.startswith(before) and so_far.startswith(before)):
            raise ValueError(f"the chat template's prompt for message {at} is not how the chat begins, {_INEXACT}")
        specials = list(self._special.finditer(so_far, start))
        if len(specials) > closers:
            own = specials[-1 - closers]
            said = so_far[start : own.start()].rstrip()
            for end in reversed([*islice(self._special.finditer(text, start), len(specials) - closers)]):
                kept = text[start : end.start()].strip()
                if said.endswith(kept) and (kept or not said or end[0] == own[0]):
                    return start, end.end()
        raise ValueError(f"the chat template rewrites message {at}, {_INEXACT}")

    def _with_end_token(self, text: str, start: int, end: int) -> Span:
        if text[start:end].rstrip().endswith(tuple(self.specials)):
            return start, end
        following = self._special.match(text, len(text) - len(text[end:].lstrip()))
        return start, following.end() if following else end

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.specials, key=len, reverse=True))) or "(?!)")

    def _render(self, messages: list[Message], **options: bool) -> tuple[str, list[Span]]:
        render = _transformers().utils.chat_template_utils.render_jinja_template
        try:
            texts, spans = render([messages], chat_template=self.source, **options, **self.variables)
        except Exception as error:  # a template raises its own, as for roles that do not alternate
            raise ValueError(f"the chat template raised {type(error).__name__}: {error}") from error
        return texts[0], spans[0] if spans else []


def _transformers() -> Any:
    try:
        import transformers.utils.chat_template_utils
    except ImportError as error:
        raise ImportError("messages= needs transformers: pip install 'lightning-text-buckets[hf]'") from error
    return transformers
