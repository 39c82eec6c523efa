"""The DataModule for pairs of source and target."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_text_buckets.batching import BatchingPolicy
from lightning_text_buckets.core.field import Field, TextColumn
from lightning_text_buckets.core.limits import (
    DEFAULT_MAX_LENGTH,
    GivenLimits,
    MaxLength,
    MinLength,
    Overlong,
    TruncationSide,
)
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.feeds import FeedOptions
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.prepare.extras import ExtraColumns, Extras
from lightning_text_buckets.prepare.subsets import Subsets
from lightning_text_buckets.tasks.seq2seq.task import Seq2SeqTask


class Seq2SeqDataModule(TextDataModule):
    """Sources with their targets, and references to score against.

    Example::

        data = Seq2SeqDataModule({"source": "train.en", "target": "train.de"}, tokenizer="google-t5/t5-small")

    A batch has ``input_ids`` and ``attention_mask`` and, except in ``predict``, ``labels`` padded with -100
    and ``decoder_input_ids``. Validation and test batches carry ``references``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from field to line-aligned
            file; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        source, target: A column name, a position from 0, a ``Template`` or a ``Field``. By default the
            columns of these names, or the two columns of a file with no header.
        references: The columns of the references. By default, the target as it is written.
        group_references: Whether validation and test rows with the same source are one example.
        fields: Further fields by name, which appear as ``<name>_ids`` and ``<name>_mask``.
        decoder_start_id: The decoder's first input. It belongs to the model, so with a pretrained
            tokenizer batches have ``decoder_input_ids`` only when it is given.
        max_length_ratio: Drop training pairs with one side more than this many times as long as the other.

    The other arguments are those of every DataModule, and ``help()`` describes them under ``__init__``.
    """

    _text_task: Seq2SeqTask

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        source: TextColumn | Field | None = None,
        target: TextColumn | Field | None = None,
        references: TextColumn | Sequence[TextColumn] | None = None,
        group_references: bool = False,
        fields: Mapping[str, TextColumn | Field | None] | None = None,
        decoder_start_id: int | None = None,
        max_length_ratio: float | None = None,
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
        truncation_side: TruncationSide = None,
        header: bool | None = None,
        seed: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        transform: Callable[[Batch], Any] | None = None,
        scale_loss: bool | None = None,
        streaming: bool = False,
        buffer_size: int = 16_384,
        steps_per_epoch: int | None = None,
    ) -> None:
        task = Seq2SeqTask(
            source,
            target,
            fields,
            GivenLimits(min_length, max_length, overlong, truncation_side),
            references=references,
            group_references=group_references,
            decoder_start_id=decoder_start_id,
            max_length_ratio=max_length_ratio,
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
    def decoder_start_id(self) -> int | None:
        """The decoder's first input: as given, or else the BOS of a vocabulary of ours."""
        return self._text_task.decoder_start_id(self.tokenizers)
