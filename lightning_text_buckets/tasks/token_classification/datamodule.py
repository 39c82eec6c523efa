"""The DataModule for tagging and named entities."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_text_buckets.batching import BatchingPolicy
from lightning_text_buckets.core.labels.weights import GivenWeights
from lightning_text_buckets.core.limits import DEFAULT_MAX_LENGTH, GivenLimits, MaxLength, MinLength, Overlong
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.feeds import FeedOptions
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.prepare.extras import ExtraColumns, Extras
from lightning_text_buckets.prepare.subsets import Subsets
from lightning_text_buckets.tasks.token_classification.task import TokenClassificationTask


class TokenClassificationDataModule(TextDataModule):
    """Sentences with a tag for each word.

    Example::

        data = TokenClassificationDataModule("train.conll", "dev.conll", tokenizer="google-bert/bert-base-cased")

    A batch has ``input_ids``, ``attention_mask`` and, except in ``predict``, ``labels``: a word's class at its first
    token, and -100 elsewhere. ``batch.word_ids`` has each token's word. A sentence over ``max_length`` is cut between
    words into several rows, which share its number in ``batch.indices``. The one field is called ``text``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from ``words`` and ``tags``
            to line-aligned files; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        words, tags: A column of lists, or of text with spaces between the items. By default the columns of these
            names or, in CoNLL, the first and the last.
        classes: The tags, in the order of their numbers. By default those of ``train``: as its ``ClassLabel`` lists
            them, or else ``O`` and then the rest sorted.
        class_weights: ``"balanced"`` gives each tag the same share of the loss. A mapping gives weights by tag.

    The other arguments are those of every DataModule, and ``help()`` describes them under ``__init__``.
    """

    _text_task: TokenClassificationTask

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        words: Column | None = None,
        tags: Column | None = None,
        classes: Sequence[Any] | None = None,
        class_weights: GivenWeights = None,
        extras: ExtraColumns = None,
        weight: Column | None = None,
        val_fraction: float | None = None,
        fold: Sequence[int] | None = None,
        train_fraction: float | None = None,
        tokenizer: Any = None,
        batching: BatchingPolicy | None = None,
        eval_batching: BatchingPolicy | None = None,
        max_length: MaxLength = DEFAULT_MAX_LENGTH,
        min_length: MinLength = 0,
        overlong: Overlong = "truncate",
        header: bool | None = None,
        seed: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        transform: Callable[[Batch], Any] | None = None,
        scale_loss: bool | None = None,
        streaming: bool = False,
        buffer_size: int = 16_384,
        steps_per_epoch: int | None = None,
    ) -> None:
        task = TokenClassificationTask(
            words, tags, classes, class_weights, GivenLimits(min_length, max_length, overlong)
        )
        super().__init__(
            task,
            {"train": train, "val": val, "test": test, "predict": predict},
            FeedOptions(batching, eval_batching, seed, buffer_size, steps_per_epoch, scale_loss=scale_loss),
            tokenizer=tokenizer,
            header=header,
            cache_dir=cache_dir,
            transform=transform,
            streaming=streaming,
            extras=Extras(extras, weight),
            subsets=Subsets(seed, val_fraction=val_fraction, fold=fold, train_fraction=train_fraction),
        )

    @property
    def classes(self) -> list[str]:
        """The tag of each class number."""
        self._pipeline.learn_classes()
        return self._text_task.labels.classes or []

    @property
    def num_classes(self) -> int:
        """The width of the model's output for each token."""
        return len(self.classes)

    @property
    def class_weights(self) -> torch.Tensor | None:
        """The weight of each class number, or None without ``class_weights=``. It is on the CPU."""
        return None if (weights := self._pipeline.class_weights()) is None else torch.from_numpy(weights)
