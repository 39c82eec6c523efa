"""Splits as a config file writes them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.corpus.sets import Mix, NamedSets
from lightning_text_buckets.corpus.spec import CorpusFile


def split_from_mapping(split: Any, name: str) -> Any:
    """A mapping with a ``path`` is a CorpusFile, and one with ``corpora`` a Mix or NamedSets, at any depth."""
    if isinstance(split, Sequence) and not isinstance(split, str | bytes):
        is_files = len(split) and all(map(_names_file, split))
        return [split_from_mapping(file, name) for file in split] if is_files else split
    if not isinstance(split, Mapping):
        return split
    try:
        if isinstance(split.get("corpora"), Mapping):
            corpora = {key: split_from_mapping(corpus, name) for key, corpus in split["corpora"].items()}
            options = {key: plain(value) for key, value in split.items() if key != "corpora"}
            return (Mix if name == "train" else NamedSets)(corpora, **options)
        if _is_path(split.get("path")):
            return CorpusFile(**plain(split))
    except TypeError as error:  # an unknown option
        raise ValueError(f"in the {name} split: {error}") from error
    fields = {field: split_from_mapping(files, name) for field, files in split.items()}
    return split if all(fields[field] is files for field, files in split.items()) else fields


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _names_file(item: Any) -> bool:
    """A row in memory has some key that is no option of CorpusFile."""
    if isinstance(item, Mapping):
        return _is_path(item.get("path")) and item.keys() <= CorpusFile.__dataclass_fields__.keys()
    return _is_path(item) or isinstance(item, CorpusFile)
