"""The DataModule for pairs of source and target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import Unpack

from lightning_text_buckets.batching.arguments import whole_number
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import Options, TextDataModule
from lightning_text_buckets.datamodules.fields import Field, as_columns
from lightning_text_buckets.datamodules.references import ReferenceOptions, Seq2SeqPreparation

# Each would clash with another field, or with a key of the batch.
_TAKEN_NAMES = ("source", "target", "references", "text", "input", "attention", "decoder_input", "token_type")


class Seq2SeqDataModule(TextDataModule):
    """Sources with their targets, and references to score against.

    A batch has ``input_ids`` and ``attention_mask`` and, except in ``predict``, ``labels`` padded with -100
    and ``decoder_input_ids``. Validation and test batches carry ``references``.

    Args:
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from field to line-aligned
            file; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.
        source, target: A column name, a position from 0, or a ``Field``. By default the columns of these
            names, or the two columns of a file with no header.
        references: The columns of the references. By default, the target as it is written.
        group_references: Whether validation and test rows with the same source are one example.
        fields: Further fields by name, which appear as ``<name>_ids`` and ``<name>_mask``.
        decoder_start_id: The decoder's first input. It belongs to the model, so with a pretrained
            tokenizer batches have ``decoder_input_ids`` only when it is given.
        max_length_ratio: Drop training pairs with one side more than this many times as long as the other.
        **options: See :class:`~lightning_text_buckets.datamodules.base.TextDataModule`.
    """

    preparation: Seq2SeqPreparation
    _output_field = "target"

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        source: Column | Field | None = None,
        target: Column | Field | None = None,
        references: Column | Sequence[Column] | None = None,
        group_references: bool = False,
        fields: Mapping[str, Column | Field | None] | None = None,
        decoder_start_id: int | None = None,
        max_length_ratio: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        declared = {
            "source": replace(_as_field("source", source), target=False),
            "target": replace(_as_field("target", target), target=True),
        }
        if fields is not None and not isinstance(fields, Mapping):
            raise ValueError(f"fields must map names to columns, got {fields!r}")
        for name, field in (fields or {}).items():
            if name in _TAKEN_NAMES:
                raise ValueError(f"fields cannot use the names {_TAKEN_NAMES}, got {name!r}")
            declared[name] = _as_field(f"fields[{name!r}]", field)
        if decoder_start_id is not None:
            whole_number("decoder_start_id", decoder_start_id, 0)
        columns = () if references is None else as_columns("references", references)
        super().__init__(
            {"train": train, "val": val, "test": test, "predict": predict},
            declared,
            partial(Seq2SeqPreparation, ReferenceOptions(columns, group_references, decoder_start_id)),
            {"drop_empty": True, "max_length_ratio": max_length_ratio},
            **options,
        )

    @property
    def decoder_start_id(self) -> int | None:
        """The decoder's first input: as given, or else the BOS of a vocabulary of ours."""
        return self.preparation.decoder_start_id


def _as_field(argument: str, given: Column | Field | None) -> Field:
    field = given if isinstance(given, Field) else Field(given)
    if field.column is not None and as_columns(argument, field.column) != (field.column,):
        raise ValueError(f"{argument} takes one column, got {field.column!r}; declare others in fields=")
    return field
