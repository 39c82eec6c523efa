"""The layout of a token store: a few flat arrays for each field, on disk or in a stream's buffer."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.datamodules.fields import Field, read_field
from lightning_text_buckets.datamodules.source import Rows
from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.loading.examples import Array, TokenColumn
from lightning_text_buckets.tokens import BadRow, FieldEncoder

# Part of every cache key, so that arrays are never read under a layout that did not write them.
LAYOUT_VERSION = 1


class Sink(Protocol):
    def append(self, name: str, values: Array) -> None: ...


class MemorySink:
    """Collects a stream's buffer as the cache's writer collects a corpus."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[Array]] = defaultdict(list)

    def append(self, name: str, values: Array) -> None:
        self._pieces[name].append(values)

    def latest(self) -> dict[str, Array]:
        return {name: pieces[-1] for name, pieces in self._pieces.items()}

    def arrays(self) -> dict[str, Array]:
        return {name: np.concatenate(pieces) for name, pieces in self._pieces.items()}


class FieldLengths(NamedTuple):
    """For each row: its length as stored, its length before truncation, and whether it had no text."""

    stored: Array
    full: Array
    empty: Array

    @property
    def truncated(self) -> Array:
        return self.full > self.stored


@dataclass(frozen=True)
class Layout:
    """How some fields are tokenized, written and read back."""

    fields: Mapping[str, Field]
    encoders: Mapping[str, FieldEncoder]

    @property
    def key(self) -> dict[str, Any]:
        return {name: encoder.key | {"join": self.fields[name].joins} for name, encoder in self.encoders.items()}

    def write(self, rows: Rows, sink: Sink, tokens_written: Counter[str]) -> None:
        for name, encoder in self.encoders.items():
            try:
                encoded = encoder.encode(read_field(rows, name, self.fields[name]))
            except BadRow as error:
                raise CorpusError(f"{rows.locate(error.row)}: in the {name}, {error}") from None
            ends = tokens_written[name] + np.cumsum(encoded.lengths, dtype=np.int64)
            tokens_written[name] += len(encoded.ids)
            sink.append(f"{name}.ids", encoded.ids)
            sink.append(f"{name}.starts", ends - encoded.lengths)
            sink.append(f"{name}.lengths", encoded.lengths)
            sink.append(f"{name}.full_lengths", encoded.full_lengths)
            sink.append(f"{name}.empty", encoded.empty)
            if encoded.type_ids is not None:
                sink.append(f"{name}.type_ids", encoded.type_ids)

    def lengths(self, arrays: Mapping[str, Array]) -> dict[str, FieldLengths]:
        return {
            name: FieldLengths(*(arrays[f"{name}.{part}"] for part in ("lengths", "full_lengths", "empty")))
            for name in self.encoders
        }

    def columns(self, arrays: Mapping[str, Array]) -> dict[str, TokenColumn]:
        return {name: self._column(name, arrays) for name in self.encoders}

    def _column(self, name: str, arrays: Mapping[str, Array]) -> TokenColumn:
        stored = arrays[f"{name}.ids"], arrays[f"{name}.starts"], arrays[f"{name}.lengths"]
        encoder = self.encoders[name]
        if name == "target":
            return TokenColumn(*stored, ids_key="labels", mask_key=None, pad_id=IGNORED_LABEL)
        is_input = name in ("text", "source")
        return TokenColumn(
            *stored,
            ids_key="input_ids" if is_input else f"{name}_ids",
            mask_key="attention_mask" if is_input else f"{name}_mask",
            pad_id=encoder.tokenizer.pad_id,
            pad_left=encoder.tokenizer.padding_side == "left" and not self.fields[name].target,
            has_type_ids=is_input and encoder.has_type_ids,
            type_ids=arrays.get(f"{name}.type_ids"),
        )
