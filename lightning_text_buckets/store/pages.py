"""Gives back the pages of a mapped table, which would count as this process's memory until the system needs them."""

import mmap
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from lightning_text_buckets.store.table import ExampleTable


def release_pages(table: ExampleTable) -> None:
    """The cache is mapped read-only, so a page that is needed again is read again."""
    for mapping in _mappings([table.fields, table.columns]) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


def _mappings(value: Any) -> Iterator[mmap.mmap]:
    if isinstance(value, np.ndarray):
        yield from _mappings(value.base)
    elif isinstance(value, memoryview) and value.readonly and isinstance(value.obj, mmap.mmap):
        yield value.obj
    elif is_dataclass(value):
        yield from _mappings(vars(value))
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _mappings(each)
