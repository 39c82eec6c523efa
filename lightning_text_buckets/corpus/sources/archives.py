"""Opening and listing the files in an archive."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import fsspec
from fsspec.utils import infer_compression

from lightning_text_buckets.corpus.block import BLOCK_BYTES
from lightning_text_buckets.corpus.columns import listing
from lightning_text_buckets.corpus.sources.urls import Member


@contextmanager
def open_member(stored: BinaryIO, name: str, members: list[Member]) -> Iterator[BinaryIO]:
    """Open the first of these members, each of which lies in the next. With none, give the file called `name`."""
    if not members:
        yield stored
        return
    member = members[0]
    with _open_archive(stored, name, members) as archive:
        if not archive.isfile(member.path):
            raise OSError(f"the archive has no file {member.path!r}. It holds {listing(archive.find(''))}.")
        with archive.open(member.path, "rb") as content:
            yield content


def expand_members(stored: BinaryIO, name: str, members: list[Member]) -> list[list[Member]]:
    """The members that match, where the first may be a glob."""
    pattern = members[0].path
    with _open_archive(stored, name, members) as archive:
        if archive.isfile(pattern):
            return [members]
        matches = [match for match, info in archive.glob(pattern, detail=True).items() if info["type"] == "file"]
    # As in a folder, a glob skips hidden files. macOS adds one to an archive for each real file.
    shown = [match for match in matches if _is_hidden(pattern) or not _is_hidden(match)]
    return [[Member(members[0].protocol, match), *members[1:]] for match in shown]


def has_glob(members: list[Member]) -> bool:
    """Whether the archive must be listed to know the file."""
    return bool(members) and glob.has_magic(members[0].path)


@contextmanager
def _open_archive(stored: BinaryIO, name: str, members: list[Member]) -> Iterator[Any]:
    """The archive that holds the first member, as a file system."""
    first, *outer = members
    stored.seek(0)
    with open_member(stored, name, outer) as packed:
        if first.protocol != "tar":
            yield fsspec.filesystem(first.protocol, fo=packed, skip_instance_cache=True)
            return
        name = re.sub(r"\.tgz$", ".gz", (outer[0].path if outer else name).lower())
        archive = fsspec.filesystem("tar", fo=packed, compression=infer_compression(name))
        # tarfile takes a damaged header for the end, and stops before the checksum of a compression.
        archive.fo.seek(archive.tar.offset)
        padding = [chunk.count(0) == len(chunk) for chunk in iter(lambda: archive.fo.read(BLOCK_BYTES), b"")]
        if not (padding and all(padding)):
            raise OSError("the archive is damaged or cut short.")
        yield archive


def _is_hidden(path: str) -> bool:
    return PurePosixPath(path).name.startswith(".")
