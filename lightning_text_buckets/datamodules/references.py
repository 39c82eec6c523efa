"""The parts of preparation that belong to seq2seq: references and the decoder's inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_text_buckets.corpus import Block, Column, Wanted
from lightning_text_buckets.datamodules.fields import holds_text_lists
from lightning_text_buckets.datamodules.preparation import Preparation, Stage
from lightning_text_buckets.datamodules.source import Source
from lightning_text_buckets.loading.examples import Array, Decoder, Examples
from lightning_text_buckets.tokens import Writer


@dataclass(frozen=True)
class ReferenceOptions:
    references: tuple[Column, ...]
    group_references: bool
    decoder_start_id: int | None


class Seq2SeqPreparation(Preparation):
    """Validation and test rows carry references: those named or, without any, the target as written."""

    def __init__(self, options: ReferenceOptions, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.options = options

    @property
    def decoder_start_id(self) -> int | None:
        given = self.options.decoder_start_id
        return self.tokenizers["target"].decoder_start_id if given is None else given

    def learned(self) -> dict[str, Any]:
        return super().learned() | {"decoder_start_id": self.options.decoder_start_id}

    def adopt(self, state: Mapping[str, Any]) -> None:
        super().adopt(state)
        if self.options.decoder_start_id is None:
            self.options = replace(self.options, decoder_start_id=state["decoder_start_id"])

    def _wanted(self, stage: Stage) -> dict[str, Wanted]:
        wanted = {}
        for name, field in self.fields.items():
            # In evaluation the first reference can stand in for the target.
            required = not field.target or stage == "train" or (stage != "predict" and name != "target")
            position = {"source": 0, "target": 1}.get(name) if field.column is None else None
            column = name if field.column is None else field.column
            wanted[name] = Wanted((column,), required=required, position=position)
        columns = self.options.references
        required = bool(columns) and stage in ("val", "test") and not isinstance(self.given[stage], Mapping)
        return wanted | {"references": Wanted(columns, required=required)}

    def _complete(self, stage: Stage, source: Source, examples: Examples) -> tuple[Examples, Array | None]:
        if stage == "predict":
            return examples, None
        examples = self._complete_buffer(examples, {})
        if stage == "train":
            return examples, None
        key = [self.options.group_references, self.layout(stage).key]
        arrays = self.cached("references", source, key, partial(self._write_references, source)).arrays
        references = _References(arrays, len(examples))
        return replace(examples, references=references), arrays["owner_of_row"] == np.arange(len(examples))

    def _complete_buffer(self, examples: Examples, arrays: Mapping[str, Array]) -> Examples:
        start_id = self.decoder_start_id
        if start_id is None:
            return examples
        return replace(examples, decoder=Decoder(start_id, self.tokenizers["target"].pad_id))

    def _write_references(self, source: Source, writer: Writer) -> None:
        """Each reference belongs to its row or, when grouping, to the first row with the same inputs."""
        first_with: dict[str, int] = {}
        first = 0
        for block in source.blocks():
            owners = np.arange(first, first + len(block))
            if self.options.group_references:
                inputs = [block.fields[name][0].to_pylist() for name, f in self.fields.items() if not f.target]
                keys = map(repr, zip(*inputs, strict=True))
                owners = np.array([first_with.setdefault(key, row) for row, key in enumerate(keys, first)])
            texts = [[text.encode() for text in row] for row in self._references_in(block)]
            writer.append("owner_of_row", owners)
            writer.append("owner", np.repeat(owners, list(map(len, texts))))
            writer.append("size", np.array([len(text) for row in texts for text in row], dtype=np.int64))
            writer.append("utf8", np.frombuffer(b"".join(text for row in texts for text in row), np.uint8))
            writer.advance(len(block))
            first += len(block)

    def _references_in(self, block: Block) -> Iterator[list[str]]:
        target = self.fields["target"]
        columns = []
        for column in block.fields.get("references") or block.fields["target"]:
            if holds_text_lists(column) and not target.joins:
                columns.append(column.to_pylist())
            elif pa.types.is_string((texts := target.texts(column)).type):
                columns.append([[text] for text in texts.to_pylist()])
            else:
                columns.append([[self.tokenizers["target"].decode(ids)] for ids in texts.to_pylist()])
        # Rows with fewer references than others leave cells empty, and an empty one would skew BLEU.
        for cells in zip(*columns, strict=True):
            yield [text for cell in cells for text in cell if text.strip()] or [""]


class _References:
    def __init__(self, arrays: Mapping[str, Array], rows: int) -> None:
        self._utf8 = arrays["utf8"]
        order = np.argsort(arrays["owner"], kind="stable")
        ends = np.cumsum(arrays["size"])
        self._spans = np.stack([ends - arrays["size"], ends], axis=1)[order]
        self._firsts = np.searchsorted(arrays["owner"][order], np.arange(rows + 1))

    def __call__(self, rows: Array) -> list[list[str]]:
        spans = (self._spans[self._firsts[row] : self._firsts[row + 1]].tolist() for row in rows.tolist())
        return [[self._utf8[start:end].tobytes().decode() for start, end in row] for row in spans]
