"""The DataModule for decoder-only models."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

from typing_extensions import Unpack

from lightning_text_buckets.core.field import TextColumn
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.options import SharedOptions, shows_shared_options
from lightning_text_buckets.tasks.causal_lm.chat import ChatTask
from lightning_text_buckets.tasks.causal_lm.plain_text import PlainTextTask
from lightning_text_buckets.tasks.causal_lm.prompt_completion import CompletionTask
from lightning_text_buckets.tasks.causal_lm.task import DecoderTask


class CausalLMDataModule(TextDataModule):
    """Prompts with completions, chats, or plain text, for a model that predicts each next token.

    Example::

        data = CausalLMDataModule("chats.jsonl", messages="messages", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")

    A batch has ``input_ids``, ``attention_mask`` and ``labels``, which are the unshifted ids with -100 on all that is
    not learned. Validation and test batches carry ``prompts`` and ``references``, and the batches of ``predict`` are
    such prompts, padded on the left. The one field is called ``text``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from ``prompt`` and ``completion``
            to line-aligned files; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        prompt, completion: A column name, a position from 0, or a ``Template``. By default the columns of these
            names. The completion is learned, with an end token. Several columns of a prompt are joined by a blank
            line, but for those that are empty. Lists of messages make a chat.
        chat: Whether a prompt and a completion are a user's turn and the answer, to be written by the chat template.
        messages: In place of those, the column of chats. Each assistant turn is learned, with its end token.
        chat_template: A Jinja template or its path, in place of the tokenizer's.
        tools, system: The columns with a chat's tools and its system turn. By default those of these names, where
            rows have them. False leaves them out.
        roles: What further names for roles stand for, as in ``{"agent": "assistant"}``.
        text: In place of those, the column of texts that are learned whole, or of token ids. A text over
            ``max_length`` becomes windows, in which every token is a target once, and any ``overlap`` is context.
            Beside ``messages``, it is the column of a ``Mix``'s plain text.
        labels: For token ids, the column with a label, or a 0 or 1, for each. With ``text="input_ids"``, the columns
            ``labels``, ``completion_mask``, ``assistant_masks`` and ``loss_mask`` are read if the corpus has them.

    The other arguments are those of every DataModule, and ``help()`` describes them under ``__init__``.
    """

    @shows_shared_options
    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        prompt: TextColumn | Sequence[Column] | None = None,
        completion: TextColumn | None = None,
        chat: bool = False,
        messages: Column | Sequence[Column] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        tools: Column | Literal[False] | None = None,
        system: Column | Literal[False] | None = None,
        roles: Mapping[str, str] | None = None,
        text: TextColumn | None = None,
        labels: Column | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        chat_options: dict[str, Any] = {
            "chat_template": chat_template,
            "tools": tools,
            "system": system,
            "roles": roles,
        }
        named = [f"{name}=" for name, value in chat_options.items() if value is not None]
        has_prompt, is_chat = prompt is not None or completion is not None, chat or messages is not None
        if labels is not None and (text is None or is_chat):
            raise ValueError("labels goes with text=, and not with chats")
        if named and not is_chat and text is not None:
            raise ValueError(f"{' and '.join(named)} go with messages= or chat=True, and not with plain text")
        if has_prompt and text is not None and not is_chat:
            raise ValueError("Give prompt= and completion=, or messages=, or text=; got prompt= and text=")
        if (is_chat or named) and shared.get("tokenizer") is None:
            kind = "chat=True" if messages is None else "messages="
            raise ValueError(f"{kind} needs a pretrained tokenizer=, since a chat template writes its special tokens")
        text_task: DecoderTask
        if is_chat or named:
            text_task = ChatTask(messages, prompt=prompt, completion=completion, text=cast(Any, text), **chat_options)
            text_task = text_task.mixed() if has_prompt and messages is not None else text_task
        elif text is not None:
            text_task = PlainTextTask(text, labels)
        else:
            text_task = CompletionTask(prompt, completion)
        super().__init__(text_task, train, val, test, predict, **shared)

    @property
    def end_ids(self) -> list[int]:
        """The ids at which generation should stop: the end token and, for chats, those that end a turn."""
        return self.text_task.end_ids(self.context())

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that chats are written with, or None for other rows."""
        task = self.text_task
        return task.template(self.context()).source if isinstance(task, ChatTask) else None
