"""The DataModule for extractive question answering."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.options import SharedOptions, shows_shared_options
from lightning_text_buckets.tasks.question_answering.task import QuestionAnsweringTask


class QuestionAnsweringDataModule(TextDataModule):
    """Questions whose answers are spans of a context, as in SQuAD.

    Example::

        data = QuestionAnsweringDataModule("train-v2.0.json", "dev-v2.0.json", tokenizer="FacebookAI/roberta-base")

    A long context is split into windows, each with the whole question. A batch has ``input_ids``, ``attention_mask``,
    ``token_type_ids`` where the tokenizer has them and, except in ``predict``, ``start_positions`` and
    ``end_positions``. Those are a window's first token where it lacks the answer. The one field is called ``text``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; or rows in memory. JSON may be nested as
            SQuAD's is. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        question, context: Their columns: names, or positions from 0.
        answers: The column of the answers, as SQuAD or ``datasets`` has them, or as texts alone; or two columns, of
            their texts and of their starts.
        no_answer: Whether the model may find that a question has no answer. By default it may if it was trained on
            such questions.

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
        question: Column = "question",
        context: Column = "context",
        answers: Column | Sequence[Column] = "answers",
        no_answer: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        task = QuestionAnsweringTask(question, context, answers, no_answer)
        super().__init__(task, train, val, test, predict, **shared)
