"""Reading rows that are given in memory. Other libraries' tables are known by their methods, not imported."""

import reprlib
from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lightning_text_buckets.corpus.block import BLOCK_BYTES, Block, Places
from lightning_text_buckets.corpus.columns import KeyPath
from lightning_text_buckets.corpus.formats.columnar import BATCH_ROWS, class_names, read_batches, select_paths
from lightning_text_buckets.corpus.formats.objects import ObjectReader, values_at
from lightning_text_buckets.corpus.spec import CorpusError, Request, changed_in_use
from lightning_text_buckets.corpus.values import Values, typed_blocks

_FIRST_OBJECTS, _MOST_OBJECTS = 64, 4096


class MemoryPart:
    """A table, a dataset, or anything else that gives its rows each time that it is iterated."""

    stored_files = text_files = ()
    in_columns = True

    def __init__(self, rows: Any, request: Request) -> None:
        if isinstance(rows, Iterator | pa.RecordBatchReader):
            raise CorpusError(
                f"A split is read more than once, but this {type(rows).__name__} can be read only once. "
                "Pass a list, or an object whose __iter__ starts again."
            )
        if isinstance(rows, Set | bytes) or not (isinstance(rows, Iterable) or _is_indexed(rows)):
            raise CorpusError(
                "A split must be a path, a CorpusFile, a list of those, a mapping from field to file, "
                f"or rows in a fixed order, but is {reprlib.repr(rows)}."
            )
        self.container, self.wanted, self._request = rows, request.wanted, request
        self._identity: object = None
        self._kept: list[Block] = []

    @property
    def name(self) -> str:
        return f"the {type(self.container).__name__} in memory"

    def identity(self) -> object:
        """A digest of each wanted column, whichever way it is cut into blocks."""
        if self._identity is None:
            first, again = ([block.fields for block in islice(self._read(), 1)] for _ in range(2))
            if first != again:  # the rows are shuffled or augmented as they are read, so one reading is kept
                self._kept = list(self._read())
            for _ in self._hashed_blocks():
                pass
        return self._identity

    def blocks(self) -> Iterator[Block]:
        return self._read() if self._identity is None else self._hashed_blocks()

    def _hashed_blocks(self) -> Iterator[Block]:
        digests: dict[tuple[str, int, int], xxhash.xxh3_128] = {}
        for block in self._read():
            for field, arrays in block.fields.items():
                for column, array in enumerate(arrays):
                    for layer, content in enumerate(layers(array)):
                        digests.setdefault((field, column, layer), xxhash.xxh3_128()).update(content)
            yield block
        found = sorted((key, digest.hexdigest()) for key, digest in digests.items())
        if self._identity not in (None, found):
            raise changed_in_use(self.name)
        self._identity = found

    def _read(self) -> Iterator[Block]:
        if self._kept:
            return iter(self._kept)
        features, schema = getattr(self.container, "features", None), getattr(self.container, "schema", None)
        schema = getattr(features, "arrow_schema", schema)
        names = class_names(schema, self.wanted, self.name) if isinstance(schema, pa.Schema) else None
        return (replace(block, class_names=names) for block in self._read_rows())

    def _read_rows(self) -> Iterator[Block]:
        rows = self.container
        if hasattr(rows, "iloc") and hasattr(rows, "columns"):
            return self._from_pandas()
        # A Hugging Face Dataset gives Arrow tables, unless a transform of the user's has to run.
        if hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type", "custom") != "custom":
            tables = rows.with_format("arrow").iter(BATCH_ROWS)
            batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
            return read_batches(batches, rows.data.schema, self.wanted, self.name)
        if hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "schema"):
            table = pa.table(rows)
            return read_batches(table.to_batches(), table.schema, self.wanted, self.name)
        if isinstance(rows, Iterable):
            return self._from_objects(iter(rows))
        return self._from_objects(rows[index] for index in range(len(rows)))

    def _from_pandas(self) -> Iterator[Block]:
        frame = self.container
        tops = [_ColumnName(name, position) for position, name in enumerate(frame.columns)]
        paths = select_paths([(top,) for top in tops], self.wanted, self.name)
        for start in range(0, len(frame), BATCH_ROWS):
            rows = frame.iloc[start : start + BATCH_ROWS]
            places = Places(self.name, "row", range(start, start + len(rows)))
            columns = {field: [_frame_values(rows, path, places) for path in group] for field, group in paths.items()}
            yield from (replace(block, has_schema=True) for block in typed_blocks(columns, self.wanted, places))

    def _from_objects(self, rows: Iterator[Any]) -> Iterator[Block]:
        reader, done, count = None, 0, _FIRST_OBJECTS
        while batch := list(islice(rows, count)):
            reader = reader or ObjectReader(batch[0], self._request, f"{self.name}, row 0")
            size = 1
            for block in reader.blocks(batch, Places(self.name, "row", range(done, done + len(batch)))):
                size += sum(array.nbytes for arrays in block.fields.values() for array in arrays)
                yield block
            # The size of a row is not known beforehand, so each batch is sized by the one before it.
            done, count = done + len(batch), min(_MOST_OBJECTS, 1 + len(batch) * BLOCK_BYTES // size)


def _is_indexed(rows: object) -> bool:
    return hasattr(rows, "__getitem__") and hasattr(rows, "__len__")


class _ColumnName(NamedTuple):
    """Several columns of a DataFrame may have one name."""

    name: Any
    position: int

    def __str__(self) -> str:
        return str(self.name)


def _frame_values(rows: Any, path: KeyPath, places: Places) -> Values:
    top, *deeper = path
    series = rows.iloc[:, top.position]
    if deeper:
        return values_at([{top.name: cell} for cell in series], (top.name, *deeper), places)
    if series.dtype == object:  # may hold anything, and Arrow would take a string for a list of letters
        return series.tolist()
    try:
        array = pa.array(series)
    except pa.ArrowException:
        return series.tolist()
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def layers(array: pa.Array) -> Iterator[Any]:
    """Buffers that together spell out an array: the kinds and lengths at each level, then the values."""
    yield bytes([pa.types.is_list(array.type)]) * len(array)
    if pa.types.is_list(array.type):
        yield pc.list_value_length(array).to_numpy()
        yield from layers(array.flatten())
    elif pa.types.is_string(array.type) or pa.types.is_binary(array.type):
        yield pc.binary_length(array).to_numpy()
        if len(array):
            offsets = np.frombuffer(array.buffers()[1], np.int32)
            yield array.buffers()[2][offsets[array.offset] : offsets[array.offset + len(array)]]
    else:
        yield array.to_numpy()
