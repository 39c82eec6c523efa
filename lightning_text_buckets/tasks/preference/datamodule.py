"""The DataModule for preferences."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from typing_extensions import Unpack

from lightning_text_buckets.batching import Packed
from lightning_text_buckets.common.arguments import flag
from lightning_text_buckets.core.field import TextColumn
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.options import SharedOptions, shows_shared_options
from lightning_text_buckets.tasks.preference.task import PreferenceTask


class PreferenceDataModule(TextDataModule):
    """Pairs of a chosen and a rejected answer to one prompt, for DPO or a reward model.

    Example::

        data = PreferenceDataModule("pairs.jsonl", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
        model = HuggingFaceModel.from_data(data, "HuggingFaceTB/SmolLM2-135M-Instruct", objective="dpo")

    A row is a pair. Its fields are ``chosen`` and ``rejected``, each the prompt and then that answer, and
    ``max_length`` and a budget hold for each. A batch has ``input_ids``, ``attention_mask`` and ``chosen_labels``, and
    ``rejected_ids``, ``rejected_mask`` and ``rejected_labels``. The labels are the unshifted ids of the answer.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from ``prompt``, ``chosen`` and
            ``rejected`` to line-aligned files; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test``
            ``NamedSets``.
        prompt: The column of a text or of messages, several columns to join, or a ``Template``. By default it is
            ``prompt``, ``conversations`` or ``messages``. Else, or with False, it is what the answers begin with.
        chosen, rejected: The columns of the answers, each a text, a message or a list of messages.
        chat: Whether texts are a user's turn and its answers, to be written by the chat template. They are where the
            corpus has messages too.
        chat_template, tools, system, roles: As for ``CausalLMDataModule``.

    The other arguments are those of every DataModule, and ``help()`` describes them under ``__init__``.
    """

    objectives = ("dpo", "reward")  # of which an export says which it was trained for

    @shows_shared_options
    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        prompt: TextColumn | Sequence[Column] | Literal[False] | None = None,
        chosen: Column = "chosen",
        rejected: Column = "rejected",
        chat: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        tools: Column | Literal[False] | None = None,
        system: Column | Literal[False] | None = None,
        roles: Mapping[str, str] | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        for name in "tokenizer", "max_length", "truncation_side":
            if isinstance(given := shared.get(name), Mapping) and given.get("chosen") != given.get("rejected"):
                raise ValueError(f"Both answers of a pair follow one prompt, so {name} must be the same for both")
        options: Any = shared
        for name in "batching", "eval_batching":  # the objectives share each pair's prompt under any policy
            if isinstance(policy := options.get(name), Packed):
                options[name] = replace(policy, share_prefixes=False)
        task = PreferenceTask(prompt, chosen, rejected, flag("chat", chat), chat_template, tools, system, roles)
        super().__init__(task, train, val, test, predict, **shared)

    @property
    def end_ids(self) -> list[int]:
        """The ids at which generation should stop: the end token and, for chats, those that end a turn."""
        return self.text_task.end_ids(self.context())

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that chats are written with, or None for plain texts."""
        return self.text_task.template(self.context()).source if self.text_task.chat else None
