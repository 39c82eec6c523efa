"""Sources with their targets, and references to score against."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.field import (
    Field,
    as_field,
    as_text_columns,
    assemble,
    columns_in,
    has_default_options,
    holds_text_lists,
)
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.task import Task, rows_as_text
from lightning_text_buckets.corpus import Block, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.inputs import Derived, Inputs, PerRow, Tokens
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array, row_lengths
from lightning_text_buckets.store.table import ExampleTable
from lightning_text_buckets.tokens import Joined, Text, Tokenizer, whole

# Each would clash with another field, or with a key of the batch.
_TAKEN_NAMES = ("source", "target", "references", "text", "input", "attention", "decoder_input", "token_type")
_SCORED_SPLITS = ("val", "test")


@dataclass(frozen=True)
class Seq2SeqTask(Task):
    """Its fields are ``source``, ``target`` and any that the user adds. Each target token adds a term to the loss."""

    source: Any = None
    target: Any = None
    references: Any = None
    group_references: bool = False
    fields: Any = None
    decoder_start_id: int | None = None
    max_length_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.fields is not None and not isinstance(self.fields, Mapping):
            raise ValueError(f"fields must map names to columns, got {self.fields!r}")
        for name in (name for name in self.fields or {} if name in _TAKEN_NAMES):
            raise ValueError(f"fields cannot use the names {_TAKEN_NAMES}, got {name!r}")
        if (ratio := self.max_length_ratio) is not None and not (isinstance(ratio, int | float) and ratio >= 1):
            raise ValueError(f"max_length_ratio must be a number of at least 1, got {ratio!r}")
        if self.decoder_start_id is not None:
            self._set(decoder_start_id=whole_number("decoder_start_id", self.decoder_start_id, 0))
        self._set(
            source=replace(as_field("source", self.source), target=False),
            target=replace(as_field("target", self.target), target=True),
            references=() if self.references is None else as_text_columns("references", self.references),
            fields={name: as_field(f"fields[{name!r}]", field) for name, field in (self.fields or {}).items()},
        )

    @cached_property
    def token_fields(self) -> dict[str, Field]:
        return {"source": self.source, "target": self.target, **self.fields}

    @property
    def merges_equal_inputs(self) -> bool:
        return bool(self.group_references)

    def start_id(self, context: Context) -> int | None:
        """The decoder's first input: as given, or else the BOS of a vocabulary of ours."""
        given = self.decoder_start_id
        return context.tokenizers["target"].decoder_start_id if given is None else given

    def columns(self, split: SplitName) -> WantedColumns:
        wanted = dict(super().columns(split))
        for position, name in enumerate(("source", "target")):
            if self.token_fields[name].column is None:
                wanted[name] = replace(wanted[name], position=position)
        wanted["target"] = replace(wanted["target"], required=split == "train")  # or the first reference stands in
        required = bool(self.references) and split in _SCORED_SPLITS
        return wanted | {"references": Wanted(columns_in(self.references), required=required)}

    def texts(self, block: Block, name: str) -> list[Text]:
        columns = super().texts(block, name) if name in block.fields else self._references_as_texts(block)[:1]
        if not columns:
            raise CorpusError(
                f"{block.locate(0)}: found neither a target nor references. Name their columns with target= or "
                "references=; rows with only a source belong in predict"
            )
        if len(columns) > 1:
            raise CorpusError(f"{block.locate(0)}: {name} is given {len(columns)} files, and takes at most 1")
        return columns

    def identities(self, block: Block) -> Iterator[str]:
        if not self.group_references:
            return super().identities(block)
        # The cells as they are written: their digests order the examples, and so decide a checkpoint's split.
        names = [name for name, field in self.token_fields.items() if not field.target]
        return rows_as_text([array for name in names for array in block.fields[name]])

    def encode(self, block: Block, context: Context) -> ExampleTable:
        fields, split, columns, noted, untrainable = context.tokenize(block), context.split, {}, {}, {}
        for name in fields:
            # In evaluation, the target's other items are references.
            if not self.token_fields[name].joins and (name != "target" or split == "train"):
                several = np.zeros(len(block), dtype=bool)
                for column in filter(holds_text_lists, block.fields[name]):
                    several |= row_lengths(column) > 1
                noted[f"several items in the {name}, of which only the first is used"] = several
        if split == "train":
            untrainable = {f"an empty {name}": fields[name].empty for name in ("source", "target")}
            if (ratio := self.max_length_ratio) is not None:
                source, target = fields["source"].full_lengths, fields["target"].full_lengths
                lopsided = np.maximum(source, target) > float(ratio) * np.minimum(source, target)
                untrainable[f"lengths beyond max_length_ratio={ratio}"] = lopsided
        if split in _SCORED_SPLITS:
            columns["references"] = Strings.from_lists(self._references_in(block, context.tokenizers["target"]))
        targets = np.ones(len(block), np.int8) if split == "predict" else fields["target"].lengths
        return ExampleTable(fields, targets, columns, block.locate, untrainable=untrainable, noted=noted)

    def inputs(self, context: Context) -> Inputs:
        inputs: dict[str, Any] = context.text_inputs()
        if context.split == "predict":
            return inputs
        del inputs["target_ids"]
        inputs["labels"] = Tokens("target", IGNORED_LABEL, mask=None, positions="decoder_position_ids")
        if (start_id := self.start_id(context)) is not None:
            shift = partial(_decoder_inputs, start_id, context.tokenizers["target"].pad_id)
            inputs["decoder_input_ids"] = Derived(shift, field="target")
        if context.split in _SCORED_SPLITS:
            inputs["references"] = PerRow("references", to_model=False)
        return inputs

    def objective(self, context: Context) -> Objective:
        return Objective.of("seq2seq")

    def inherit(self, saved: Mapping[str, Any]) -> Task:
        """A field that the user gave no options takes the checkpoint's."""
        before: dict[str, Any] = {name: saved.get(name) for name in ("source", "target")}
        before |= saved.get("fields") or {}
        fields = dict(self.token_fields)
        for name, field in self.token_fields.items():
            if before.get(name) and has_default_options(field):
                fields[name] = Field(**before[name] | {"column": field.column})
        start_id = saved.get("decoder_start_id") if self.decoder_start_id is None else self.decoder_start_id
        source, target = fields.pop("source"), fields.pop("target")
        return replace(self, source=source, target=target, fields=fields, decoder_start_id=start_id)

    def _references_as_texts(self, block: Block) -> list[Text]:
        arrays = [self.target.texts(column) for column in block.fields.get("references", [])]
        return assemble(self.references, arrays, block.locate.name) if arrays else []

    def _references_in(self, block: Block, tokenizer: Tokenizer) -> Iterator[list[str]]:
        """The references that were named or, without any, the target as it is written."""
        target, columns = self.target, []
        named = "references" in block.fields
        written = block.fields["references" if named else "target"]
        texts = self._references_as_texts(block) if named else self.texts(block, "target")
        for column in map(whole, texts) if any(isinstance(text, Joined) for text in texts) else written:
            if holds_text_lists(column) and not target.joins:
                columns.append(column.to_pylist())
            elif pa.types.is_string((cells := target.texts(column)).type):
                columns.append([[text] for text in cells.to_pylist()])
            else:
                columns.append([[tokenizer.decode(ids)] for ids in cells.to_pylist()])
        # Rows with fewer references than others leave cells empty, and an empty one would skew BLEU.
        for row in zip(*columns, strict=True):
            yield [text for cell in row for text in cell if text.strip()] or [""]


def _decoder_inputs(start_id: int, pad_id: int, inputs: Mapping[str, Array]) -> Array:
    """The labels, one place to the right."""
    shifted = np.empty_like(inputs["labels"])
    shifted.ravel()[1:] = inputs["labels"].ravel()[:-1]  # one copy for all rows
    shifted[:, 0] = start_id
    if "decoder_position_ids" in inputs:  # packed rows each begin anew
        np.putmask(shifted, inputs["decoder_position_ids"] == 0, start_id)
    np.putmask(shifted, shifted == IGNORED_LABEL, pad_id)
    return shifted
