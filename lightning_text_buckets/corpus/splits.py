"""From whatever a user gives as a split to a corpus."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from lightning_text_buckets.corpus.block import Block
from lightning_text_buckets.corpus.columns import listing
from lightning_text_buckets.corpus.formats.decoding import read_utf8
from lightning_text_buckets.corpus.formats.lines import AlignedPart
from lightning_text_buckets.corpus.memory import MemoryPart
from lightning_text_buckets.corpus.parts import FilePart
from lightning_text_buckets.corpus.sources.downloads import Downloads
from lightning_text_buckets.corpus.sources.files import StoredFile, find_files
from lightning_text_buckets.corpus.spec import CorpusError, CorpusFile, Request, WantedColumns
from lightning_text_buckets.corpus.units import Unit, units_of

# Raise this whenever the same bytes and options come to be read differently. It retires cache entries only.
READER_VERSION = 4
_FINGERPRINT_VERSION = 1

Part = FilePart | AlignedPart | MemoryPart
_Finder = Callable[[Any], list[StoredFile]]


@dataclass(frozen=True)
class Corpus:
    """The rows of one split, which can be read any number of times.

    Unless it is streamed, reading a part ends with an error if the part has changed since `fingerprint`.
    """

    parts: Sequence[Part]
    wanted: WantedColumns
    strict: bool = True

    @property
    def name(self) -> str:
        """What to call the corpus in a message."""
        first, others = self.parts[0].name, len(self.parts) - 1
        return f"{first} (and {others} more)" if others else first

    @cached_property
    def class_names(self) -> tuple[str, ...] | None:
        """What the labels 0, 1, ... stand for, if the first part says so. Only a table in columns can."""
        part = self.parts[0]
        has_labels = any(want.kind == "label" and want.required for want in self.wanted.values())
        return next((block.class_names for block in part.blocks()), None) if has_labels and part.in_columns else None

    def fingerprint(self) -> str:
        """A digest of the content and of each option that affects the rows, but not of paths or times.

        Checkpoints hold it, so it must stay the same in every release: a new option may enter it, or a part's
        `identity`, only where that option is used.
        """
        fingerprint = self.fingerprint_of(self.parts)
        if len(self.parts) > 1:
            self._report_empty_shards()
        return fingerprint

    def fingerprint_of(self, parts: Sequence[Part]) -> str:
        """The fingerprint of a corpus that had only these parts."""
        wanted = sorted((field, (w.columns, w.kind, w.required, w.position)) for field, w in self.wanted.items())
        identity = _FINGERPRINT_VERSION, wanted, [part.identity() for part in parts]
        return xxhash.xxh3_128_hexdigest(ascii(identity).encode())

    def blocks(self) -> Iterator[Block]:
        """All the rows in order. Each block has the same fields, and there is at least one block."""
        block = None
        for part in range(len(self.parts)):
            for block in self.blocks_of(part):
                yield block
        if block is None:
            raise self.no_rows()

    def blocks_of(self, index: int) -> Iterator[Block]:
        """The rows of one part, which must have the same fields as the parts that were read before it."""
        return self.blocks_of_unit(Unit(self.parts[index], 0))

    def units_of(self, index: int, size: int | None = None) -> list[Unit]:
        """The units of one part, of about `size` bytes each. Together, they have its rows in order."""
        return units_of(self.parts[index], size)

    def blocks_of_unit(self, unit: Unit) -> Iterator[Block]:
        """The rows of one unit, which must have the same fields as those that were read before it."""
        with naming_copies([unit.part]):
            for block in unit.blocks():
                self.check_fields(block.fields, unit.part.name)
                yield block

    def check_fields(self, fields: Iterable[str], part_name: str) -> None:
        """Raise unless a part gives the same fields as those that were checked before it."""
        sparse = {field for field, want in self.wanted.items() if want.sparse and not want.required}
        self._fields_seen.setdefault(tuple(sorted(set(fields) - sparse)), part_name)
        if len(self._fields_seen) > 1 and self.strict:
            gives = (f"{name} gives {listing(fields)}" for fields, name in self._fields_seen.items())
            raise CorpusError(
                f"The files of a split must have the same columns, but {' and '.join(gives)}. "
                "Give the column to every file, or to none."
            )

    @cached_property
    def _fields_seen(self) -> dict[tuple[str, ...], str]:
        return {}

    def no_rows(self) -> CorpusError:
        """The error for a corpus that gives no row."""
        reason = getattr(self.parts[0], "describe_lack_of_rows", str)()
        return CorpusError(f"{self.name} holds no rows.{reason}")

    def _report_empty_shards(self) -> None:
        """Opening a text warns if it is empty. With a warm cache nothing else would open it."""
        for part in self.parts:
            for file in part.text_files:
                if file.may_be_blank:
                    next(read_utf8(file, Request(self.wanted)), None)


@contextmanager
def naming_copies(parts: Iterable[Part]) -> Iterator[None]:
    """Make an error about a downloaded file of these parts say where its copy is."""
    with ExitStack() as stack:
        for file in (file for part in parts for file in part.stored_files):
            stack.enter_context(file.naming_copy())
        yield


def open_corpus(
    split: Any,
    wanted: WantedColumns,
    *,
    header: bool | None = None,
    download_dir: Path | Downloads,
    stream: bool = False,
    keep_blank: bool = False,
    strict: bool = True,
) -> Corpus:
    """Find the files of a split. Nothing is read or downloaded until it is needed.

    Args:
        split: A path, URL, glob or `CorpusFile`; a list of those; a mapping from field to line-aligned
            files; or rows in memory.
        wanted: The columns of each field.
        header: Whether tables have a header, where their `CorpusFile` does not say.
        download_dir: Where URLs are kept once they are downloaded.
        stream: Read URLs as they arrive, and make no pass over a file before its first block.
        keep_blank: Read a blank row as a row of empty texts, so that each row of a file gets its prediction.
        strict: Refuse a file that can be read in two ways. If False, it is read in the plainer way. This is no part
            of the fingerprint.
    """
    if not isinstance(header, bool | None):
        raise CorpusError(f"`header` must be True, False or None, but is {header!r}.")

    def find(file: Any) -> list[StoredFile]:
        return find_files(file if isinstance(file, CorpusFile) else CorpusFile(file), download_dir, stream)

    def part_of(file: StoredFile) -> FilePart:
        own = file.options.header
        return FilePart(file, request if own is None else replace(request, header=own))

    wanted = dict(wanted)
    request = Request(wanted, header, keep_blank, strict)
    parts: Sequence[Part]
    if isinstance(split, Mapping):
        parts = _aligned_parts(split, request, find)
    elif files := _as_files(split):
        parts = [part_of(file) for pattern in files for file in find(pattern)]
    else:
        parts = [MemoryPart(split, request)]
    return Corpus(parts, wanted, strict)


def _is_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike | CorpusFile)


def _as_files(value: Any) -> list[Any]:
    """The files that a value names: none if it is something else."""
    if _is_file(value):
        return [value]
    if not (isinstance(value, Sequence) and len(value) and _is_file(value[0])):
        return []
    for item in value:
        if not _is_file(item):
            raise CorpusError(f"A list of files must hold only files, but holds {reprlib.repr(item)}.")
    return list(value)


def _aligned_parts(split: Mapping[Any, Any], request: Request, find: _Finder) -> list[AlignedPart]:
    """A list gives a field several columns. A glob gives shards, or columns beside a single first file."""
    wanted = request.wanted
    given = {field: value for field, value in split.items() if value is not None}
    unknown = [str(field) for field in given if field not in wanted]
    missing = [field for field, want in wanted.items() if want.required and field not in given]
    if unknown or missing or not given:
        fault = f"has the unknown {listing(unknown)}" if unknown else f"lacks {listing(missing)}"
        raise CorpusError(
            f"A mapping gives a line-aligned file for each of the fields {listing(list(wanted))}, but this "
            f"one {fault}. A file's options go in a CorpusFile, and several corpora in a Mix or NamedSets."
        )
    columns: list[tuple[str, list[StoredFile]]] = []
    for field in filter(given.__contains__, wanted):
        if not (files := _as_files(given[field])):
            raise CorpusError(
                f"`{field}` must be mapped to a file or a list of files, but is "
                f"{reprlib.repr(given[field])}. Rows in memory go in a list of dicts or tuples."
            )
        columns += [(field, find(file)) for file in files]

    first_field, shards = columns[0][0], len(columns[0][1])
    if shards == 1:
        return [AlignedPart([(field, file) for field, found in columns for file in found], request)]
    for field, found in columns:
        if len(found) != shards:
            raise CorpusError(
                f"Aligned globs must match the same number of files, but `{first_field}` matches {shards} "
                f"and `{field}` matches {len(found)}."
            )
    return [AlignedPart([(field, found[shard]) for field, found in columns], request) for shard in range(shards)]
