"""The DataModule for decoder-only models."""

from typing import Any

from typing_extensions import Unpack

from lightning_text_buckets.core.field import TextColumn
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.options import SharedOptions, shows_shared_options
from lightning_text_buckets.tasks.causal_lm.chat import ChatTask
from lightning_text_buckets.tasks.causal_lm.plain_text import PlainTextTask
from lightning_text_buckets.tasks.causal_lm.prompt_completion import CompletionTask
from lightning_text_buckets.tasks.causal_lm.task import CausalLMTask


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
            names. The completion is learned, with an end token.
        messages: In place of those, the column of chats. The assistant's turns are learned, with their end tokens.
        chat_template: A Jinja template for ``messages``, in place of the tokenizer's.
        text: In place of those, the column of texts that are learned whole, or of token ids.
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
        prompt: TextColumn | None = None,
        completion: TextColumn | None = None,
        messages: Column | None = None,
        chat_template: str | None = None,
        text: TextColumn | None = None,
        labels: Column | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        kinds = {"prompt": prompt if completion is None else completion, "messages": messages, "text": text}
        if len(given := [f"{name}=" for name, column in kinds.items() if column is not None]) > 1:
            raise ValueError(f"Give prompt= and completion=, or messages=, or text=; got {' and '.join(given)}")
        if (chat_template is not None and messages is None) or (labels is not None and text is None):
            raise ValueError("chat_template goes with messages=, and labels with text=")
        if messages is not None and shared.get("tokenizer") is None:
            raise ValueError("messages= needs a pretrained tokenizer=, since a chat template writes its special tokens")
        text_task: CausalLMTask
        if messages is not None:
            text_task = ChatTask(messages, chat_template)
        elif text is not None:
            text_task = PlainTextTask(text, labels)
        else:
            text_task = CompletionTask(prompt, completion)
        super().__init__(text_task, train, val, test, predict, **shared)

    @property
    def end_ids(self) -> list[int]:
        """The ids at which generation should stop: the end token and, for chats, the one that ends a turn."""
        return self.text_task.end_ids(self.context())

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that chats are written with, or None without ``messages=``."""
        task = self.text_task
        return task.template(self.context()).source if isinstance(task, ChatTask) else None
