"""Caching a split's table unit by unit, so that processes share the work and a new file costs only itself."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning_text_buckets.corpus import Block, Corpus
from lightning_text_buckets.corpus.block import merge_blocks
from lightning_text_buckets.corpus.units import Unit
from lightning_text_buckets.prepare.splits import FileCheck, Split
from lightning_text_buckets.store.builder import Job
from lightning_text_buckets.store.cache import Entry, Recipe
from lightning_text_buckets.store.joined import JoinedEntry, join_tables
from lightning_text_buckets.store.table import ExampleTable, build_table, refuse_other_arrays
from lightning_text_buckets.store.writer import Writer

Encode = Callable[[Block], ExampleTable]

# An entry costs as much as a tiny file does. So where there are many of those, about 32 share one, and a block.
MANY_FILES, _TINY_BYTES = 256, 1 << 16
_USUAL_GROUP, _LARGEST_GROUP = 32, 128


class _Planned(NamedTuple):
    """The job of one entry, which holds one unit or a group of tiny ones."""

    corpus: Corpus
    units: list[Unit]
    job: Job


def table_entry(split: Split, key: Mapping[str, Any], encode: Encode, description: str, check_key: Any) -> Entry:
    """The entry of a split's table. Without the content, `key` decides `encode`, and `check_key` the split's check."""
    builder, joined_key = split.builder, {**key, "joined": split.fingerprint}
    if joined := builder.cache.find(joined_key, JoinedEntry):
        return joined
    recipe = partial(Recipe, description=description, corpus=split.files)
    planned, jobs = list[_Planned](), list[Job]()
    for number, corpus in enumerate(split.corpora):
        for units, contents in _groups(corpus):
            part, span = units[0].part, units[0].span
            if span and not span.start and split.check(blocks := iter(())) is not blocks:  # it judges a whole file
                check = partial(_check_file, part, split.check)
                jobs.append(Job(Recipe([check_key, contents], check, f"{split.title}: check", split.files), 0))
            build = partial(_build_units, units, number, iter if span else split.check, encode)
            own = recipe({**key, "units": [number, contents, repr(span)]}, build)
            jobs.append(Job(own, sum(unit.nbytes for unit in units), in_memory=not part.stored_files))
            planned.append(_Planned(corpus, units, jobs[-1]))
    builder.build(jobs, description)
    entries = _entries_with_rows(split, planned)
    if len(planned) == 1:
        (entry,) = entries
        return entry
    return builder.cache.open(recipe(joined_key, partial(join_tables, entries)), JoinedEntry)


def _groups(corpus: Corpus) -> Iterator[tuple[list[Unit], list[str]]]:
    """The units of each entry, and their files' fingerprints. Those end the groups, so a new file changes only one."""
    units = [unit for index in range(len(corpus.parts)) for unit in corpus.units_of(index)]
    is_tiny = [unit.is_whole and 0 < unit.nbytes < _TINY_BYTES for unit in units]
    are_many, start, contents = sum(is_tiny) >= MANY_FILES, 0, list[str]()
    for stop, unit in enumerate(units, 1):
        contents.append(corpus.fingerprint_of([unit.part]))
        has_room = len(contents) < _LARGEST_GROUP and int(contents[-1], 16) % _USUAL_GROUP
        if not (are_many and has_room and is_tiny[stop - 1 : stop + 1] == [True, True]):
            yield units[start:stop], contents
            start, contents = stop, []


def _check_file(part: Any, check: FileCheck, writer: Writer) -> None:
    deque(check(part.blocks()), 0)


def _build_units(units: list[Unit], corpus: int, check: FileCheck, encode: Encode, writer: Writer) -> dict[str, Any]:
    """Returns the number of `rows` that were read, and each set of `fields` with the first unit that gave it."""
    rows, fields = 0, dict[tuple[str, ...], int]()

    def blocks() -> Iterator[Block]:
        nonlocal rows
        for number, unit in enumerate(units):
            for block in check(unit.blocks()):
                rows += len(block)
                fields.setdefault(tuple(block.fields), number)
                yield replace(block, corpus=corpus)
                writer.advance(len(block))

    build_table(merge_blocks(blocks()) if len(units) > 1 else blocks(), encode, writer)
    return {"rows": rows, "fields": list(fields.items())}


def _entries_with_rows(split: Split, planned: list[_Planned]) -> Iterator[Entry]:
    """Open one unit at a time, and raise for what only several of them show."""
    rows, arrays, rows_before = 0, set[str](), 0
    for (corpus, units, job), following in zip(planned, [*planned[1:], None], strict=True):
        entry = split.builder.cache.open(job.recipe)
        for fields, number in entry.meta["fields"]:
            corpus.check_fields(fields, units[number].part.name)
        if entry.meta["rows"]:
            arrays = arrays or set(entry.arrays)
            refuse_other_arrays(arrays, entry.arrays, partial(split.locate, rows))
            rows += entry.meta["rows"]
            yield entry
        if following is None or following.corpus is not corpus:
            if rows == rows_before:
                raise corpus.no_rows()
            rows_before = rows
