"""Reading data that is already in columns: Parquet, Arrow files, and Arrow tables in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from .block import BLOCK_BYTES, Block, Places
from .class_labels import class_names, features_of
from .columns import ColumnPositions, KeyPath, dotted, select_named, select_unnamed
from .files import StoredFile
from .spec import LARGEST_LIMIT, WantedColumns
from .values import Values, typed_blocks

BATCH_ROWS = 16_384

_ARROW_FILE_MAGIC = b"ARROW1"


def read_parquet(file: StoredFile, wanted: WantedColumns) -> Iterator[Block]:
    """The wanted columns of a Parquet file; the others are not read."""
    import pyarrow.parquet as pq  # it loads every cloud file system, which other formats need not wait for

    with file.seekable() as stored:
        parquet = pq.ParquetFile(stored, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True)
        paths = select_paths(parquet.schema_arrow, wanted, file.name)
        names = class_names(features_of(parquet.schema_arrow), paths, wanted)
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        batches = parquet.iter_batches(
            batch_size=min(BATCH_ROWS, 1 + 2 * BLOCK_BYTES // (1 + row_bytes)),
            columns=sorted({path[0] for group in paths.values() for path in group}),
            use_threads=False,
        )
        yield from read_batches(batches, paths, names, wanted, file.name, file.options.max_record_bytes)


def read_arrow(file: StoredFile, wanted: WantedColumns) -> Iterator[Block]:
    """An Arrow file (Feather) or an Arrow stream, which is what Hugging Face's `datasets` saves."""
    with file.seekable() as stored:
        is_file = stored.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        stored.seek(0)
        reader = pa.ipc.open_file(stored) if is_file else pa.ipc.open_stream(stored)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        paths = select_paths(reader.schema, wanted, file.name)
        names = class_names(features_of(reader.schema), paths, wanted)
        yield from read_batches(batches, paths, names, wanted, file.name, file.options.max_record_bytes)


def select_columns(wanted: WantedColumns, names: list[str], where: str) -> ColumnPositions:
    """Find the fields among a table's columns. Those that pandas numbered for want of names have none."""
    if names and names == [str(index) for index in range(len(names))]:
        return select_unnamed(wanted, len(names), where)
    return select_named(wanted, names, where)


def select_paths(schema: pa.Schema, wanted: WantedColumns, where: str) -> dict[str, list[KeyPath]]:
    """The way to each wanted column, through any structs."""
    paths = list(_leaves(schema, ()))
    positions = select_columns(wanted, [dotted(path) for path in paths], where)
    return {field: [paths[index] for index in indices] for field, indices in positions.items()}


def read_batches(
    batches: Iterable[pa.RecordBatch],
    paths: dict[str, list[KeyPath]],
    names: tuple[str, ...] | None,
    wanted: WantedColumns,
    name: str,
    limit: int = LARGEST_LIMIT,
) -> Iterator[Block]:
    """Blocks from record batches of any size. `names` are those of the class numbers, if they have any."""
    done = 0
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            rows = batch.slice(start, BATCH_ROWS)
            columns: dict[str, list[Values]] = {
                field: [pc.struct_field(rows[top], deeper) if deeper else rows[top] for top, *deeper in group]
                for field, group in paths.items()
            }
            for block in typed_blocks(columns, wanted, Places(name, "row", range(done, done + len(rows))), limit):
                yield replace(block, class_names=names)
            done += len(rows)


def _leaves(fields: Iterable[pa.Field], prefix: KeyPath) -> Iterator[KeyPath]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*prefix, field.name))
        else:
            yield (*prefix, field.name)
