"""Finding the files of a corpus, and reading one version of each."""

import codecs
import glob
import hashlib
import io
import lzma
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from lightning_text_buckets.common import locks
from lightning_text_buckets.corpus.block import BLOCK_BYTES
from lightning_text_buckets.corpus.sources.archives import expand_members, has_glob, open_member
from lightning_text_buckets.corpus.sources.compression import DECOMPRESSORS
from lightning_text_buckets.corpus.sources.downloads import Downloads, checksum
from lightning_text_buckets.corpus.sources.pieces import PIECE_BYTES, Pieces, as_file
from lightning_text_buckets.corpus.sources.remote import (
    Validators,
    expand_url,
    explain_failure,
    open_by_ranges,
    open_url,
)
from lightning_text_buckets.corpus.sources.urls import (
    Member,
    hide_secrets,
    is_url,
    join_chain,
    links,
    split_chain,
    without_secrets,
)
from lightning_text_buckets.corpus.spec import CorpusError, CorpusFile, changed_in_use

_BLANK_BYTES = b" \t\r\n\v\f\0\xef\xbb\xbf\xfe\xff"  # white space and byte-order marks, in any Unicode encoding


class Stamp(NamedTuple):
    """What the file system says of a file, with the times in nanoseconds. Any write gives it another `changed`."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@dataclass(frozen=True)
class StoredFile:
    """One file: `location` is its URL or its absolute path, and `options.path` is how the user wrote it.

    Unless the file is streamed, its digest or a whole reading fixes its content. Finding other bytes later is an error.
    """

    options: CorpusFile
    location: str
    downloads: Downloads
    stream: bool

    @cached_property
    def name(self) -> str:
        """The path, or the URL without its password and query, which may hold secrets."""
        return without_secrets(os.fspath(self.options.path))

    @cached_property
    def source(self) -> str:
        """The URL or absolute path of the file or, if it lies in an archive, of that archive."""
        return split_chain(self.location)[1]

    @cached_property
    def compression(self) -> str:
        """The extension that stands for a compression, or nothing."""
        suffix = PurePosixPath(self._inner_name).suffix
        return suffix if suffix in DECOMPRESSORS else ""

    @cached_property
    def extension(self) -> str:
        """The extension under any compression, in lower case."""
        return PurePosixPath(self._inner_name.removesuffix(self.compression)).suffix

    @property
    def copy_note(self) -> str:
        """A line for the end of an error, which says where the file was downloaded to. Empty if it was not."""
        if not is_url(self.source) or (self.stream and "_local" not in vars(self)):
            return ""
        copy = self.downloads.copy_of(self.source, self.options.sha256)
        return f"\nThe copy of {without_secrets(self.source)} is {copy}." if copy else ""

    def identity(self) -> object:
        """A digest of the stored bytes, with the options that decide how they are read."""
        options = self.options
        encoding = codecs.lookup(options.encoding).name
        return self._digest, self.compression, encoding, options.delimiter, options.quoting, options.header

    def size(self) -> int:
        """The bytes that are stored. It is 0 for a streamed URL and for a file in an archive, which are not opened."""
        return 0 if self._members or (self.stream and is_url(self.source)) else self.stamp().size

    def stamp(self) -> Stamp:
        """The stamp of the file, its archive or its downloaded copy. A local file is not opened."""
        with self._reporting():
            if not is_url(self.source):
                return Stamp.of(os.stat(self.source))  # noqa: PTH116 - pathlib would take longer than the call
            with self._open_local() as copy:
                return Stamp.of(os.fstat(copy.fileno()))

    def survey(self, stamp: Stamp) -> tuple[str, bool]:
        """Read the file for its digest and `may_be_blank`, and raise if it does not keep this stamp meanwhile."""
        with self._reporting(), self._open_local() as stored:
            digest = self._checksum(stored)
            may_be_blank = not next(self.chunks(), b"").strip(_BLANK_BYTES)
            if Stamp.of(os.fstat(stored.fileno())) != stamp:
                raise changed_in_use(self.name)
        return digest, may_be_blank

    def trust(self, stamp: Stamp, digest: str, may_be_blank: bool) -> None:
        """Take what a `survey` found, here or elsewhere. While the file keeps that stamp, it is not checked again."""
        if vars(self).setdefault("_digest", digest) != digest:
            raise changed_in_use(self.name)
        vars(self).update(_trusted=stamp, may_be_blank=may_be_blank)
        if not is_url(self.source):
            vars(self)["_local"] = Path(self.source)  # the survey has checked `sha256`

    @cached_property
    def may_be_blank(self) -> bool:
        """False if a `survey` has found text in the file."""
        return True

    @property
    def can_seek(self) -> bool:
        """Whether reading can begin in the middle. A stream checks `sha256` as it reads the whole."""
        return not (self.compression or self._members or (self.stream and (is_url(self.source) or self.options.sha256)))

    def chunks(self, span: range | None = None) -> Iterator[bytes]:
        """The decompressed content, or a span of its bytes, in pieces of a fixed size."""
        with self._reporting(), ExitStack() as stack:
            from_start = self.stream and not self._members and span is None
            content = stack.enter_context(self._open_checked({}) if from_start else self._open_seekable())
            if self.compression:
                content = stack.enter_context(DECOMPRESSORS[self.compression](content))
            if span:
                content.seek(span.start)
            left = math.inf if span is None else len(span)
            while chunk := content.read(int(min(BLOCK_BYTES, left))):
                left -= len(chunk)
                yield chunk

    @contextmanager
    def seekable(self) -> Iterator[BinaryIO]:
        """Open the file for a format that keeps its index at the end."""
        if self.compression:
            raise CorpusError(f"{self.name}: this format compresses itself, so decompress the file first.")
        with self._reporting(), self._open_seekable() as stored:
            if not self._members:
                yield stored
                return
            with tempfile.TemporaryFile() as unpacked:  # each seek backwards would unpack the member from its start
                shutil.copyfileobj(stored, unpacked, BLOCK_BYTES)
                unpacked.seek(0)
                yield unpacked

    def refuse_if_changed(self) -> None:
        """Raise if the file is no longer what was first read."""
        if "_digest" in vars(self):
            with self._reporting(), self._open_unchanged():
                pass

    @contextmanager
    def naming_copy(self) -> Iterator[None]:
        """Add `copy_note` to any `CorpusError` that names this file."""
        try:
            yield
        except CorpusError as error:
            if self.name in str(error) and (note := self.copy_note) not in str(error):
                error.args = (f"{error}{note}",)
            raise

    @cached_property
    def _members(self) -> list[Member]:
        return split_chain(self.location)[0]

    @property
    def _inner_name(self) -> str:
        return links(self.name)[0].lower()

    @cached_property
    def _digest(self) -> str:
        with self._reporting(), self._open_local() as stored:
            return self._checksum(stored)

    def _checksum(self, stored: BinaryIO) -> str:
        with self._unpack(stored, self._members) as content:
            return checksum(content)

    @contextmanager
    def _open_unchanged(self) -> Iterator[BinaryIO]:
        """Open the file on this machine, and raise afterwards if it is not the one that was first read."""
        # A reader may close what it is given, so it gets a handle of its own to the same file.
        with self._open_local() as stored, io.BufferedReader(_WatchedFile(os.dup(stored.fileno()), self.name)) as own:
            with self._unpack(own, self._members) as content:
                yield content
            if not self.stream and Stamp.of(os.fstat(stored.fileno())) != vars(self).get("_trusted"):
                found = self._checksum(stored)
                if vars(self).setdefault("_digest", found) != found:
                    raise changed_in_use(self.name)

    @contextmanager
    def _open_checked(self, validators: Validators) -> Iterator[BinaryIO]:
        """Open the source from its start. If it is the file itself, raise at its end unless `sha256` matches."""
        sha256 = None if self._members else self.options.sha256
        with (
            open_url(self.source, validators, allow_html=bool(sha256))
            if is_url(self.source)
            else io.BufferedReader(_WatchedFile(self.source, self.name))
        ) as stored:
            yield as_file(_checked(stored, self.name, sha256))

    @contextmanager
    def _open_seekable(self) -> Iterator[BinaryIO]:
        with (
            self._open_by_ranges() as remote,
            self._unpack(remote, self._members) if remote else self._open_unchanged() as content,
        ):
            yield content

    def _open_by_ranges(self) -> AbstractContextManager[BinaryIO | None]:
        """Open a streamed URL without a download, if its server sends ranges. A tar file has no index for that."""
        only_zip = all(member.protocol == "zip" for member in self._members)
        needs_copy = self.options.sha256 or "_local" in vars(self) or not only_zip
        return open_by_ranges(self.source) if self.stream and is_url(self.source) and not needs_copy else nullcontext()

    def _unpack(self, stored: BinaryIO, members: list[Member]) -> AbstractContextManager[BinaryIO]:
        return open_member(stored, without_secrets(self.source), members)

    def _open_local(self) -> BinaryIO:
        """Open the file or its archive on this machine. A copy that was pruned while closed is downloaded again."""
        if not is_url(self.source):
            return self._local.open("rb")
        if not self._local.exists():
            del vars(self)["_local"]
        copy = self._local.open("rb")
        locks.hold(copy)
        return copy

    @cached_property
    def _local(self) -> Path:
        """The file or its archive on this machine, checked against `sha256`."""
        path, sha256 = Path(self.source), self.options.sha256
        if is_url(self.source):
            path = self.downloads.fetch(self.source, sha256, self._open_checked)
        if sha256 and (self._members or not is_url(self.source)):  # any other was checked as it was downloaded
            with path.open("rb") as stored, self._unpack(stored, self._members) as content:
                for _ in _checked(content, self.name, sha256):
                    pass
        return path

    @contextmanager
    def _reporting(self, action: str = "read") -> Iterator[None]:
        with self.naming_copy():
            try:
                yield
            except CorpusError:
                raise
            except Exception as error:
                damaged = isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError | pa.ArrowException)
                # Every remote file system and archive has exceptions of its own.
                if not (damaged or is_url(self.location)):
                    raise
                reason = explain_failure(error, self.source)
                message = f"{self.name} cannot be {action}: {hide_secrets(reason, self.location)}"
                # A traceback would print the whole URL with the cause.
                raise CorpusError(message) from (None if is_url(self.source) else error)

    def _at(self, members: list[Member], source: str) -> "StoredFile":
        """Another file with the same options."""
        location = join_chain(members, source if is_url(source) else str(Path(source).absolute()))
        return replace(self, options=replace(self.options, path=join_chain(members, source)), location=location)


class _WatchedFile(io.FileIO):
    """A local file that raises if it is written to while it is being read."""

    def __init__(self, file: str | int, name: str) -> None:
        super().__init__(file)
        self.name, self._opened = name, os.fstat(self.fileno())  # tarfile takes no number for a name

    def readinto(self, buffer: Any) -> int:
        count, now = super().readinto(buffer), os.fstat(self.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise changed_in_use(self.name)
        return count


def _checked(stored: BinaryIO, name: str, sha256: str | None) -> Pieces:
    """Pass a file through, and raise at its end unless it has the digest."""
    digest = hashlib.sha256()
    while data := stored.read(PIECE_BYTES):
        if sha256:
            digest.update(data)
        yield data
    if sha256 and digest.hexdigest() != sha256.lower():
        raise CorpusError(
            f"{name}: the SHA-256 is {digest.hexdigest()}, but sha256={sha256!r} was expected. "
            "The file has changed or is damaged."
        )


def find_files(file: CorpusFile, downloads: Downloads | Path, stream: bool) -> list[StoredFile]:
    """The files that a path, URL or glob stands for, with numbers in their natural order."""
    members, source = split_chain(os.fspath(file.path))
    downloads = downloads if isinstance(downloads, Downloads) else Downloads(downloads)
    pattern = StoredFile(file, join_chain(members, source), downloads, stream)
    with pattern._reporting("listed"):
        expand = expand_url if stream else downloads.expand
        sources = expand(source) if is_url(source) else _expand_path(source)
    files = [found for each in sources for found in _expand_archive(pattern, members, each)]
    if not files:
        raise CorpusError(f"{pattern.name}: no file matches this pattern.")
    if file.sha256 and len(files) > 1:
        raise CorpusError(f"{pattern.name}: sha256= is the digest of one file, but {len(files)} files match.")
    return sorted(files, key=lambda found: _natural_order(os.fspath(found.options.path)))


def _natural_order(path: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path), path


def _expand_archive(pattern: StoredFile, members: list[Member], source: str) -> list[StoredFile]:
    file = pattern._at(members, source)
    if not has_glob(members):
        return [file]
    archive = replace(file, options=replace(file.options, sha256=None))._at([], source)
    with file._reporting("listed"), archive._open_by_ranges() as remote, remote or archive._open_local() as stored:
        return [file._at(found, source) for found in expand_members(stored, archive.name, members)]


def _expand_path(pattern: str) -> list[str]:
    # os.path, since pathlib raises on a text that was mistaken for a path and is too long to be one.
    path = os.path.expanduser(pattern)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return [path]
    if os.path.isdir(path):  # noqa: PTH112
        raise CorpusError(f"{pattern} is a folder. Name its files with a glob, such as '{Path(path, '*.csv')}'.")
    if os.path.exists(path):  # noqa: PTH110
        raise CorpusError(f"{pattern} is a pipe or a device, but a corpus is read more than once.")
    if not glob.has_magic(path):
        raise CorpusError(
            f"{without_secrets(pattern)}: no such file (the working folder is {Path.cwd()}). "
            "A string is always a path; texts in memory go in a list of dicts or tuples."
        )
    return [match for match in glob.glob(path, recursive=True) if Path(match).is_file()]  # noqa: PTH207
