"""Finding files and getting at their bytes: globs, downloads, checksums and compression."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import lzma
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import fsspec
import pyarrow as pa
import xxhash
from filelock import FileLock

from .block import BLOCK_BYTES
from .spec import CorpusError, CorpusFile, changed_in_use

# Not fsspec's table, which reads .zst only with a further package.
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stored: pa.CompressedInputStream(stored, "zstd"),
}
_STALL_SECONDS = 60


@dataclass(frozen=True)
class StoredFile:
    """One file: `location` is its URL or its absolute path, and `options.path` is how the user wrote it.

    Unless the file is streamed, the first reading fixes its content. A later one that finds other bytes is an error.
    """

    options: CorpusFile
    location: str
    download_dir: Path
    stream: bool

    @property
    def name(self) -> str:
        """The path, or the URL without its password and query, which may hold secrets."""
        path = os.fspath(self.options.path)
        return re.sub(r"(?<=://)[^/]*@|[?#].*", "", path) if _is_http(path) else path

    @property
    def compression(self) -> str:
        """The extension that stands for a compression, or nothing."""
        suffix = PurePosixPath(self.name).suffix.lower()
        return suffix if suffix in _DECOMPRESSORS else ""

    @property
    def extension(self) -> str:
        """The extension under any compression, in lower case."""
        return PurePosixPath(self.name.lower().removesuffix(self.compression)).suffix

    def identity(self) -> object:
        """A digest of the stored bytes, with the options that decide how they are read."""
        options = self.options
        encoding = codecs.lookup(options.encoding).name
        return self._digest, self.compression, encoding, options.delimiter, options.quoting, options.header

    def chunks(self) -> Iterator[bytes]:
        """The decompressed content, in pieces of a fixed size."""
        with self._reporting(), ExitStack() as stack:
            content = stack.enter_context(self._open_checked(self.location) if self.stream else self._open_unchanged())
            if self.compression:
                content = stack.enter_context(_DECOMPRESSORS[self.compression](content))
            while chunk := content.read(BLOCK_BYTES):
                yield chunk

    @contextmanager
    def seekable(self) -> Iterator[BinaryIO]:
        """Open the file for a format that keeps its index at the end."""
        if self.compression:
            raise CorpusError(f"{self.name}: this format compresses itself, so decompress the file first.")
        with self._reporting(), self._open_by_ranges() or self._open_unchanged() as stored:
            yield stored

    @cached_property
    def _digest(self) -> str:
        with self._reporting(), self._local.open("rb") as stored:
            return _hash(stored)

    @contextmanager
    def _open_unchanged(self) -> Iterator[BinaryIO]:
        """Open the file on this machine, and raise afterwards if it is not the one that was first read."""
        expected = None if self.stream else self._digest
        # A reader may close what it is given, so it gets a handle of its own to the same file.
        with (
            self._local.open("rb") as stored,
            io.BufferedReader(_WatchedFile(os.dup(stored.fileno()), self.name)) as own,
        ):
            yield own
            if expected is not None and _hash(stored) != expected:
                raise changed_in_use(self.name)

    @cached_property
    def _local(self) -> Path:
        """The file on this machine, checked against its digest."""
        if _is_url(self.location):
            return self._download()
        self._verify(self.location)
        return Path(self.location)

    def _download(self) -> Path:
        key = xxhash.xxh3_128_hexdigest(f"{self.location} {(self.options.sha256 or '').lower()}".encode())
        folder = self.download_dir / "v1"
        target, partial = folder / key, folder / f"{key}.partial"
        if self._is_intact(target):
            return target
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{key}.lock"):
            if not self._is_intact(target):  # another process may have fetched it meanwhile
                try:
                    with self._open_checked(self.location) as remote, partial.open("wb") as copy:
                        shutil.copyfileobj(remote, copy, BLOCK_BYTES)
                        copy.flush()
                        os.fsync(copy.fileno())
                    partial.replace(target)
                finally:
                    partial.unlink(missing_ok=True)
        return target

    def _is_intact(self, copy: Path) -> bool:
        try:
            self._verify(str(copy))
        except (CorpusError, FileNotFoundError):
            return False
        return copy.exists()

    def _verify(self, path: str) -> None:
        if self.options.sha256:
            with self._open_checked(path) as stored:
                while stored.read(BLOCK_BYTES):
                    pass

    def _open_checked(self, location: str) -> BinaryIO:
        remote = _is_url(location)
        stored = (
            _open_url(location, sequential=True) if remote else io.BufferedReader(_WatchedFile(location, self.name))
        )
        return io.BufferedReader(_Checked(stored, self.name, self.options.sha256))

    def _open_by_ranges(self) -> BinaryIO | None:
        if not (self.stream and _is_url(self.location)) or self.options.sha256:
            return None
        remote = _open_url(self.location, sequential=False)
        try:
            remote.seek(-1, os.SEEK_END)
            remote.read(1)
        except ValueError:  # the server sends whole files only
            remote.close()
            return None
        remote.seek(0)
        return remote

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except CorpusError:
            raise
        except Exception as error:
            damaged = isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError | pa.ArrowException)
            # Every remote file system has exceptions of its own.
            if not (damaged or _is_url(self.location)):
                raise
            cause = (error.__cause__ if isinstance(error, FileNotFoundError) else None) or error
            reason = f"HTTP status {cause.status}" if hasattr(cause, "status") else str(cause) or repr(cause)
            raise CorpusError(f"{self.name} cannot be read: {reason}") from error


class _WatchedFile(io.FileIO):
    """A local file that raises if it is written to while it is being read."""

    def __init__(self, file: str | int, name: str) -> None:
        super().__init__(file)
        self._name, self._opened = name, os.fstat(self.fileno())

    def readinto(self, buffer: Any) -> int:
        count, now = super().readinto(buffer), os.fstat(self.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise changed_in_use(self._name)
        return count


class _Checked(io.RawIOBase):
    """Passes a file through, and raises at its end if the digest is not the expected one."""

    def __init__(self, stored: BinaryIO, name: str, sha256: str | None) -> None:
        self._stored, self._name, self._expected = stored, name, sha256
        self._digest = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stored.read(len(buffer))
        buffer[: len(data)] = data
        if self._expected:
            self._digest.update(data)
            if not data and (found := self._digest.hexdigest()) != self._expected.lower():
                raise CorpusError(
                    f"{self._name}: the SHA-256 is {found}, but sha256={self._expected!r} was expected. "
                    "The file has changed or is damaged."
                )
        return len(data)

    def close(self) -> None:
        self._stored.close()
        super().close()


def find_files(file: CorpusFile, download_dir: Path, stream: bool) -> list[StoredFile]:
    """The files that a path, URL or glob stands for, with numbers in their natural order."""
    pattern = os.fspath(file.path).removeprefix("file://")
    paths = _expand_url(pattern) if _is_url(pattern) else _expand_path(pattern)
    if not paths:
        raise CorpusError(f"{pattern}: no file matches this pattern.")
    if file.sha256 and len(paths) > 1:
        raise CorpusError(f"{pattern}: sha256= is the digest of one file, but {len(paths)} files match.")
    return [
        StoredFile(
            replace(file, path=path),
            path if _is_url(path) else str(Path(path).absolute()),
            Path(download_dir).absolute(),
            stream,
        )
        for path in sorted(paths, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), path), path))
    ]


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
            f"{pattern}: no such file (the working folder is {Path.cwd()}). A string is always a path; "
            "texts in memory go in a list of dicts or tuples."
        )
    return [match for match in glob.glob(path, recursive=True) if Path(match).is_file()]  # noqa: PTH207


def _expand_url(pattern: str) -> list[str]:
    if _is_http(pattern) or not glob.has_magic(pattern):
        return [pattern]
    try:
        system, path = fsspec.url_to_fs(pattern)
        matches = system.glob(path, detail=True)
    except (ImportError, OSError, ValueError) as error:
        raise CorpusError(f"{pattern} cannot be listed: {error}") from error
    return [system.unstrip_protocol(match) for match, info in matches.items() if info["type"] == "file"]


def _open_url(url: str, *, sequential: bool) -> BinaryIO:
    if not _is_http(url):
        system, path = fsspec.url_to_fs(url)
        return system.open(path, "rb")
    import aiohttp  # slow to import, and most runs need no download

    # aiohttp's default gives up five minutes after the start, however well the transfer goes.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
    system = fsspec.filesystem("http", client_kwargs={"timeout": timeout, "trust_env": True})
    return system.open(url, "rb", block_size=0 if sequential else BLOCK_BYTES)


def _is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", path) is not None


def _is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _hash(stored: BinaryIO) -> str:
    stored.seek(0)
    digest = xxhash.xxh3_128()
    while chunk := stored.read(BLOCK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()
