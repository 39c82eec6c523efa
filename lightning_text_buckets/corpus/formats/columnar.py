"""Reading data that is already in columns: Parquet, Arrow files, and Arrow tables in memory."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus.block import BLOCK_BYTES, Block, Places
from lightning_text_buckets.corpus.columns import KeyPath, dotted, select_named, select_unnamed, with_inner_paths
from lightning_text_buckets.corpus.formats.objects import values_at
from lightning_text_buckets.corpus.sources.files import StoredFile
from lightning_text_buckets.corpus.spec import LARGEST_LIMIT, WantedColumns
from lightning_text_buckets.corpus.values import Values, typed_blocks

BATCH_ROWS = 16_384

_ARROW_FILE_MAGIC = b"ARROW1"


def read_parquet(file: StoredFile, wanted: WantedColumns, span: range | None = None) -> Iterator[Block]:
    """The wanted columns of a Parquet file, or of a span of its row groups. The others are not read."""
    import pyarrow.parquet as pq  # it loads every cloud file system, which other formats need not wait for

    with file.seekable() as stored:
        parquet = pq.ParquetFile(stored, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True)
        paths = select_paths(parquet.schema_arrow, wanted, file.name)
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        batches = parquet.iter_batches(
            batch_size=min(BATCH_ROWS, 1 + 2 * BLOCK_BYTES // (1 + row_bytes)),
            columns=sorted({path[0] for group in paths.values() for path in group}),
            row_groups=span and list(span),
            use_threads=False,
        )
        first_row = sum(group.num_rows for group in groups[: span.start if span else 0])
        yield from _file_blocks(batches, parquet.schema_arrow, file, wanted, first_row)


def row_group_sizes(file: StoredFile) -> list[int]:
    """The number of rows in each row group of a Parquet file."""
    import pyarrow.parquet as pq

    with file.seekable() as stored:
        metadata = pq.read_metadata(stored)
    return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]


def row_group_spans(file: StoredFile, step: int) -> list[range]:
    """Ranges of the row groups of a Parquet file, of about `step` bytes each."""
    groups, count = len(row_group_sizes(file)), math.ceil(file.size() / step)
    return [range(*bounds) for bounds in pairwise(sorted({groups * number // count for number in range(count + 1)}))]


def read_arrow(file: StoredFile, wanted: WantedColumns) -> Iterator[Block]:
    """An Arrow file (Feather) or an Arrow stream, which is what Hugging Face's `datasets` saves."""
    with file.seekable() as stored:
        is_file = stored.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        stored.seek(0)
        reader = pa.ipc.open_file(stored) if is_file else pa.ipc.open_stream(stored)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _file_blocks(batches, reader.schema, file, wanted)


def _file_blocks(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: StoredFile, wanted: WantedColumns, first_row: int = 0
) -> Iterator[Block]:
    names, options = class_names(schema, wanted, file.name), file.options
    for block in read_batches(batches, schema, wanted, file.name, options.max_record_bytes, options.errors, first_row):
        yield replace(block, class_names=names)


def class_names(schema: pa.Schema, wanted: WantedColumns, where: str) -> tuple[str, ...] | None:
    """The name of each number in the label column, if `datasets` wrote the table and the column is a `ClassLabel`."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    # A dataset's transform may add the label, so it need not be in the schema.
    labels = {field: replace(want, required=False) for field, want in wanted.items() if want.kind == "label"}
    paths = [path for group in select_paths(schema, labels, where).values() for path in group] if features else []
    if len(paths) != 1:
        return None
    for key in paths[0]:
        features = features.get(key) if isinstance(features, dict) else None
    match features:
        case [feature, *_] | {"feature": feature}:  # the two ways to write a list of labels
            features = feature
    match features:
        case {"_type": "ClassLabel", "names": [*names]} if names:
            return tuple(str(name).strip() for name in names)
    return None


def select_paths(columns: pa.Schema | list[KeyPath], wanted: WantedColumns, where: str) -> dict[str, list[KeyPath]]:
    """The way to each wanted column, through structs and lists. Columns that pandas numbered have no names."""
    paths = with_inner_paths(columns if isinstance(columns, list) else list(_leaves(columns, ())), wanted)
    names = [dotted(path) for path in paths]
    if names and names == [str(index) for index in range(len(names))]:
        positions = select_unnamed(wanted, len(names), where)
    else:
        positions = select_named(wanted, names, where)
    return {field: [paths[index] for index in indices] for field, indices in positions.items()}


def read_batches(
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    wanted: WantedColumns,
    name: str,
    limit: int = LARGEST_LIMIT,
    errors: str = "strict",
    first_row: int = 0,
) -> Iterator[Block]:
    """Blocks from record batches of any size."""
    paths, done = select_paths(schema, wanted, name), first_row
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            rows = batch.slice(start, BATCH_ROWS)
            places = Places(name, "row", range(done, done + len(rows)))
            columns = {field: [_column(rows, path, places) for path in group] for field, group in paths.items()}
            yield from (replace(each, has_schema=True) for each in typed_blocks(columns, wanted, places, limit, errors))
            done += len(rows)


def _column(rows: pa.RecordBatch, path: KeyPath, places: Places) -> Values:
    top, *deeper = path
    if any(isinstance(key, int) for key in deeper):
        return values_at(rows.select([top]).to_pylist(), path, places)
    return pc.struct_field(rows[top], deeper) if deeper else rows[top]


def _leaves(fields: Iterable[pa.Field], prefix: KeyPath) -> Iterator[KeyPath]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*prefix, field.name))
        else:
            yield (*prefix, field.name)
