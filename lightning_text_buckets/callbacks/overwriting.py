"""Keeps an output from replacing an input."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_text_buckets.corpus import CorpusError, CorpusFile
from lightning_text_buckets.corpus.sets import Mix, NamedSets
from lightning_text_buckets.corpus.sources.files import find_files
from lightning_text_buckets.datamodules.base import TextDataModule

_PRETRAINED_FILES = ("*.json", "*vocab*", "*merges*", "*.model", "*.spm", "*.safetensors", "*.bin")


def refuse_overwriting(output: Path, data: object, *others: Any) -> None:
    """Raise if ``output`` is a file of the splits of ``data``, or one that ``others`` name, or a link to one."""
    target = output.resolve()
    if not target.is_file():
        return
    splits = data.given_splits() if isinstance(data, TextDataModule) else None
    for name in {name for given in (splits, *others) for name in _names_in(given)}:
        for file in _local_files(name):
            if file.samefile(target):
                raise ValueError(
                    f"The output {output} is also the input {file}, and would be overwritten. Choose another output."
                )


def _names_in(given: Any) -> Iterator[str]:
    """The paths, globs and URLs in a split. Rows in memory have none."""
    match given:
        case str() | os.PathLike():
            yield os.fspath(given)
        case CorpusFile():
            yield os.fspath(given.path)
        case Mix() | NamedSets():
            yield from _names_in(given.corpora)
        case Mapping():
            yield from (name for each in given.values() for name in _names_in(each))
        case Sequence() if len(given) and isinstance(given[0], str | os.PathLike | CorpusFile):
            yield from (name for each in given for name in _names_in(each))


def _local_files(name: str) -> Iterator[Path]:
    """The files on this machine that are read for a name.

    The last part of a chained URL is its archive, and a folder is a pretrained tokenizer or model.
    """
    for part in {name, name.rpartition("::")[2]}:
        path = re.sub("^(file|local):(//)?", "", part)
        if "://" in path:
            continue
        with suppress(CorpusError):  # what cannot be found cannot be overwritten
            yield from (Path(file.source) for file in find_files(CorpusFile(path), Path(), stream=False))
        folder = Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib raises for an unknown user
        if folder.name == "tokenizer.json" and folder.with_name("tokenizer_config.json").is_file():
            folder = folder.parent
        if path and os.path.isdir(folder):  # noqa: PTH112 - and for a text that is too long to be a path
            yield from (file for pattern in _PRETRAINED_FILES for file in folder.glob(pattern) if file.is_file())
