"""Caching a split's table unit by unit, so that processes share the work and a new file costs only itself."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning_text_buckets.corpus import Block, Corpus
from lightning_text_buckets.corpus.units import Unit
from lightning_text_buckets.prepare.splits import FileCheck, Split
from lightning_text_buckets.store.builder import Job
from lightning_text_buckets.store.cache import Entry, Recipe
from lightning_text_buckets.store.joined import JoinedEntry, join_tables
from lightning_text_buckets.store.table import ExampleTable, build_table, refuse_other_arrays
from lightning_text_buckets.store.writer import Writer

Encode = Callable[[Block], ExampleTable]


class _Planned(NamedTuple):
    corpus: Corpus
    unit: Unit
    job: Job


def table_entry(split: Split, key: Mapping[str, Any], encode: Encode, description: str, check_key: Any) -> Entry:
    """The entry of a split's table. Without the content, `key` decides `encode`, and `check_key` the split's check."""
    builder, joined_key = split.builder, {**key, "joined": split.fingerprint}
    if joined := builder.cache.find(joined_key, JoinedEntry):
        return joined
    recipe = partial(Recipe, description=description, corpus=split.files)
    planned, jobs = list[_Planned](), list[Job]()
    for number, corpus in enumerate(split.corpora):
        for index, part in enumerate(corpus.parts):
            units, content = corpus.units_of(index), corpus.fingerprint_of([part])
            if len(units) > 1 and split.check(blocks := iter(())) is not blocks:  # it judges a file as a whole
                check = recipe({"checked": content, "by": check_key}, partial(_check_file, part, split.check))
                jobs.append(Job(check._replace(description=f"{split.title}: check"), 0))
            for unit in units:
                own_key = {**key, "unit": [number, content, repr(unit.span)]}
                build = partial(_build_unit, unit, number, split.check if unit.is_whole else iter, encode)
                jobs.append(Job(recipe(own_key, build), unit.nbytes, in_memory=not part.stored_files))
                planned.append(_Planned(corpus, unit, jobs[-1]))
    builder.build(jobs, description)
    entries = _entries_with_rows(split, planned)
    if len(planned) == 1:
        (entry,) = entries
        return entry
    return builder.cache.open(recipe(joined_key, partial(join_tables, entries)), JoinedEntry)


def _check_file(part: Any, check: FileCheck, writer: Writer) -> None:
    deque(check(part.blocks()), 0)


def _build_unit(unit: Unit, corpus: int, check: FileCheck, encode: Encode, writer: Writer) -> dict[str, Any]:
    rows, fields = 0, dict[tuple[str, ...], None]()

    def blocks() -> Iterator[Block]:
        nonlocal rows
        for block in check(unit.blocks()):
            yield replace(block, corpus=corpus)
            rows, fields[tuple(block.fields)] = rows + len(block), None
            writer.advance(len(block))

    build_table(blocks(), encode, writer)
    return {"rows": rows, "fields": list(fields)}


def _entries_with_rows(split: Split, planned: list[_Planned]) -> Iterator[Entry]:
    """Open one unit at a time, and raise for what only several of them show."""
    rows, arrays, rows_before = 0, set[str](), 0
    for (corpus, unit, job), following in zip(planned, [*planned[1:], None], strict=True):
        entry = split.builder.cache.open(job.recipe)
        for fields in entry.meta["fields"]:
            corpus.check_fields(fields, unit.part.name)
        if entry.meta["rows"]:
            arrays = arrays or set(entry.arrays)
            refuse_other_arrays(arrays, entry.arrays, partial(split.locate, rows))
            rows += entry.meta["rows"]
            yield entry
        if following is None or following.corpus is not corpus:
            if rows == rows_before:
                raise corpus.no_rows()
            rows_before = rows
