"""Sources with their targets, and references to score against."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.core.field import (
    Field,
    TextColumn,
    as_field,
    as_text_columns,
    assemble,
    columns_in,
    fixed_texts,
    holds_text_lists,
)
from lightning_text_buckets.core.limits import GivenLimits, Limits
from lightning_text_buckets.core.task import SplitName, Task, Tokenizers, rows_as_text
from lightning_text_buckets.corpus import Block, CorpusError, Wanted, WantedColumns
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.collator import Collator, Padding
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Array, distinct, row_lengths
from lightning_text_buckets.store.table import ExampleTable, Selection
from lightning_text_buckets.tokens import Joined, Text, Tokenizer, whole

# Each would clash with another field, or with a key of the batch.
_TAKEN_NAMES = ("source", "target", "references", "text", "input", "attention", "decoder_input", "token_type")
_SCORED_SPLITS = ("val", "test")


class Seq2SeqTask(Task):
    """Its fields are ``source``, ``target`` and any that the user adds. Each target token adds a term to the loss."""

    output_field = "target"

    def __init__(
        self,
        source: TextColumn | Field | None,
        target: TextColumn | Field | None,
        further: Mapping[str, TextColumn | Field | None] | None,
        limits: GivenLimits,
        *,
        references: TextColumn | Sequence[TextColumn] | None,
        group_references: bool,
        decoder_start_id: int | None,
        max_length_ratio: float | None,
    ) -> None:
        self.fields = {
            "source": replace(as_field("source", source), target=False),
            "target": replace(as_field("target", target), target=True),
        }
        if further is not None and not isinstance(further, Mapping):
            raise ValueError(f"fields must map names to columns, got {further!r}")
        for name, field in (further or {}).items():
            if name in _TAKEN_NAMES:
                raise ValueError(f"fields cannot use the names {_TAKEN_NAMES}, got {name!r}")
            self.fields[name] = as_field(f"fields[{name!r}]", field)
        if max_length_ratio is not None and not (isinstance(max_length_ratio, int | float) and max_length_ratio >= 1):
            raise ValueError(f"max_length_ratio must be a number of at least 1, got {max_length_ratio!r}")
        self.limits = Limits(self.fields, limits)
        self.text_columns = {name: [name if each.column is None else each.column] for name, each in self.fields.items()}
        self._max_length_ratio = max_length_ratio
        self._references = () if references is None else as_text_columns("references", references)
        self.merges_equal_inputs = bool(group_references)
        self._start_id = None if decoder_start_id is None else whole_number("decoder_start_id", decoder_start_id, 0)

    def decoder_start_id(self, tokenizers: Tokenizers) -> int | None:
        return tokenizers["target"].decoder_start_id if self._start_id is None else self._start_id

    def tokenizer_of_each_field(self, given: Any) -> dict[str, Any]:
        """A further field that has none uses the source's or the target's."""
        chosen = super().tokenizer_of_each_field(given)
        for name, field in self.fields.items():
            if chosen[name] is None:
                chosen[name] = chosen["target" if field.target else "source"]
        return chosen

    def wanted(self, split_name: SplitName, *, aligned: bool) -> WantedColumns:
        wanted = {}
        for name, field in self.fields.items():
            # In evaluation the first reference can stand in for the target.
            required = not field.target or split_name == "train" or (split_name != "predict" and name != "target")
            position = {"source": 0, "target": 1}.get(name) if field.column is None else None
            wanted[name] = Wanted(columns_in(self.text_columns[name]), required=required, position=position)
        required = bool(self._references) and split_name in _SCORED_SPLITS and not aligned
        return wanted | {"references": Wanted(columns_in(self._references), required=required)}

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

    def _references_as_texts(self, block: Block) -> list[Text]:
        arrays = [self.fields["target"].texts(column) for column in block.fields.get("references", [])]
        return assemble(self._references, arrays, block.locate.name) if arrays else []

    def encode(self, block: Block, split_name: SplitName, tokenizers: Tokenizers) -> ExampleTable:
        fields, columns = self.tokenize(block, split_name, tokenizers), dict[str, Any]()
        for name in fields:
            # In evaluation, the target's other items are references.
            if not self.fields[name].joins and (name != "target" or split_name == "train"):
                several = np.zeros(len(block), dtype=bool)
                for column in filter(holds_text_lists, block.fields[name]):
                    several |= row_lengths(column) > 1
                columns[f"several in {name}"] = several
        if split_name in _SCORED_SPLITS:
            columns["references"] = Strings.from_lists(self._references_in(block, tokenizers["target"]))
            if self.merges_equal_inputs:
                columns["inputs"] = Strings.from_lists([row] for row in self.inputs(block))
        targets = np.ones(len(block), np.int8) if split_name == "predict" else fields["target"].lengths
        return ExampleTable(fields, targets, columns, block.locate)

    def inputs(self, block: Block) -> Iterator[str]:
        if not self.merges_equal_inputs:
            return super().inputs(block)
        # The cells as they are written: their digests order the examples, and so decide a checkpoint's split.
        names = [name for name, field in self.fields.items() if not field.target]
        return rows_as_text([array for name in names for array in block.fields[name]])

    def _references_in(self, block: Block, tokenizer: Tokenizer) -> Iterator[list[str]]:
        """The references that were named or, without any, the target as it is written."""
        target, columns = self.fields["target"], []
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

    def encoding_key(self, split_name: SplitName, tokenizers: Tokenizers) -> dict[str, Any]:
        key = super().encoding_key(split_name, tokenizers)
        if split_name in _SCORED_SPLITS:
            key["references"] = [
                self.merges_equal_inputs,
                fixed_texts(self._references),
                tokenizers["target"].decoding_key,
            ]
        return key

    def reasons_to_drop(self, table: ExampleTable, split_name: SplitName) -> Iterator[tuple[str, Array]]:
        if split_name != "train":
            return
        yield from ((f"an empty {name}", table.fields[name].empty) for name in ("source", "target"))
        yield from super().reasons_to_drop(table, split_name)
        if (ratio := self._max_length_ratio) is not None:
            source, target = table.fields["source"].full_lengths, table.fields["target"].full_lengths
            lopsided = np.maximum(source, target) > float(ratio) * np.minimum(source, target)
            yield f"lengths beyond max_length_ratio={ratio}", lopsided

    def oddities(self, table: ExampleTable) -> Iterator[tuple[str, Array]]:
        yield from super().oddities(table)
        for name in table.fields:
            if (several := table.columns.get(f"several in {name}")) is not None:
                yield f"several items in the {name}, of which only the first is used", several

    def select(self, table: ExampleTable, split_name: SplitName, kept: Array) -> Selection:
        """Where references are grouped, the first row with the same inputs gets them all, and the others go."""
        if "inputs" in table.columns:
            groups = distinct(table.columns["inputs"].lists)[1].values
            first_row = np.unique(groups, return_index=True)[1][groups]
            references = table.columns["references"]
            in_order = Strings.from_arrow(references.lists.take(first_row.argsort(kind="stable")))
            counts = np.bincount(np.repeat(first_row, references.counts), minlength=len(table))
            table = replace(table, columns={**table.columns, "references": replace(in_order, counts=counts)})
            kept = kept & (first_row == np.arange(len(table)))
        return super().select(table, split_name, kept)

    def collator(self, split_name: SplitName, tokenizers: Tokenizers) -> Collator:
        paddings = {}
        for name, encoder in self.encoders(split_name, tokenizers).items():
            if name == "source":
                paddings[name] = Padding.of_input(encoder)
            elif name == "target":
                paddings[name] = Padding("labels", None, IGNORED_LABEL, positions_key="decoder_position_ids")
            else:
                left = encoder.tokenizer.padding_side == "left" and not self.fields[name].target
                keys = f"{name}_ids", f"{name}_mask"
                paddings[name] = Padding(*keys, encoder.tokenizer.pad_id, left, positions_key=f"{name}_position_ids")
        if split_name == "predict" or (start_id := self.decoder_start_id(tokenizers)) is None:
            return Collator(paddings)
        return Collator(paddings, partial(_decoder_inputs, start_id, tokenizers["target"].pad_id))

    def read_prediction(self, value: Any, data: Any) -> Any:
        """Token ids become their text."""
        holds_ids = isinstance(value, list) and all(isinstance(item, int) for item in value)
        return data.decode(value) if holds_ids else value

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"max_length_ratio": self._max_length_ratio}

    def state(self) -> dict[str, Any]:
        return super().state() | {"decoder_start_id": self._start_id}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        if self._start_id is None:
            self._start_id = state["decoder_start_id"]


def _decoder_inputs(
    start_id: int, pad_id: int, table: ExampleTable, rows: Array, inputs: Mapping[str, Array]
) -> dict[str, Array]:
    """The labels, one place to the right."""
    shifted = np.empty_like(inputs["labels"])
    shifted.ravel()[1:] = inputs["labels"].ravel()[:-1]  # one copy for all rows
    shifted[:, 0] = start_id
    if "decoder_position_ids" in inputs:  # packed rows each begin anew
        np.putmask(shifted, inputs["decoder_position_ids"] == 0, start_id)
    np.putmask(shifted, shifted == IGNORED_LABEL, pad_id)
    return {"decoder_input_ids": shifted}
