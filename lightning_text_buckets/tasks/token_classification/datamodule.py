"""The DataModule for tagging and named entities."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from lightning_text_buckets.core.labels.weights import GivenWeights
from lightning_text_buckets.core.task import Task
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.options import SharedOptions, shows_shared_options
from lightning_text_buckets.tasks.token_classification.objective import Unit
from lightning_text_buckets.tasks.token_classification.span_task import SpanTask
from lightning_text_buckets.tasks.token_classification.task import TokenClassificationTask


class TokenClassificationDataModule(TextDataModule):
    """Sentences with a tag for each word, or raw text with spans.

    Example::

        data = TokenClassificationDataModule("train.conll", "dev.conll", tokenizer="google-bert/bert-base-cased")
        data = TokenClassificationDataModule("annotated.jsonl", text="text", spans="label")

    A batch has ``input_ids``, ``attention_mask`` and, except in ``predict``, ``labels``: a word's class at its first
    token, and -100 elsewhere. ``batch.word_ids`` has each token's word. A row over ``max_length`` becomes windows,
    which share its number in ``batch.indices``, and a word has its label in one of them. The one field is ``text``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from ``words`` and ``tags``
            to line-aligned files; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        words, tags: A column of lists, or of text with spaces between the items. By default the columns of these
            names or, in CoNLL, the first and the last.
        text, spans: In place of those, a column of raw text, and one of spans as ``[start, end, label]`` or as
            Prodigy, doccano and Label Studio write them. Once either is given, the other defaults to its own name, and
            a prediction is a list of ``{"start", "end", "label", "text"}``.
        unit: What gets a tag in raw text: each ``"token"``, which is the default for training, or each ``"word"``
            and sign. With no ``train``, it is what the model was trained on.
        classes: The tags, in the order of their numbers. By default those of ``train``: as its ``ClassLabel`` lists
            them, or else ``O`` and then the rest sorted.
        class_weights: ``"balanced"`` gives each tag the same share of the loss. A mapping gives weights by tag.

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
        words: Column | None = None,
        tags: Column | None = None,
        text: Column | None = None,
        spans: Column | None = None,
        unit: Unit | None = None,
        classes: Sequence[Any] | None = None,
        class_weights: GivenWeights = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if shared.get("truncation_side") is not None:
            raise ValueError("truncation_side has no use here, since a long sentence becomes several rows")
        text_task: Task
        if text is None and spans is None:
            text_task = TokenClassificationTask(words, tags, classes, class_weights)
        else:
            text_task = SpanTask(text, spans, classes, class_weights, unit or (None if train is None else "token"))
        super().__init__(text_task, train, val, test, predict, **shared)
