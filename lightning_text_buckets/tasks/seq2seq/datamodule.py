"""The DataModule for pairs of source and target."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from lightning_text_buckets.core.field import Field, TextColumn
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.options import SharedOptions, shows_shared_options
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

    @shows_shared_options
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
        **shared: Unpack[SharedOptions],
    ) -> None:
        text_task = Seq2SeqTask(
            source, target, references, group_references, fields, decoder_start_id, max_length_ratio
        )
        super().__init__(text_task, train, val, test, predict, **shared)

    @property
    def decoder_start_id(self) -> int | None:
        """The decoder's first input: as given, or else the BOS of a vocabulary of ours."""
        return self.text_task.start_id(self.context())
