"""Arrays that are built once, kept on disk and mapped into memory.

An entry is a folder with one raw file for each array, and a manifest. It is written under another name,
then renamed. Every byte is verified before it is used, so nothing needs to be synced: an entry that a power
cut left incomplete is found and built again.
"""

import errno
import json
import mmap
import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray
from tqdm.auto import tqdm

from lightning_text_buckets.common import locks
from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.corpus.sources.urls import withhold
from lightning_text_buckets.store.verification import verify

# Raise this when the same key comes to mean other arrays. Entries of version 1 may mix two versions of a file.
VERSION = 2
_MANIFEST = "manifest.json"
_QUIET_SECONDS = 2
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room there"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT), "Make it writable"),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "Move the file that is in its way"),
}


class DamagedEntry(OSError):
    """A cache entry is not as it was written."""


class Entry:
    """A published entry. It pickles as its path, and is not pruned while any of its arrays is alive.

    Attributes:
        arrays: Read-only views of the mapped files.
        meta: What the build returned.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = read_manifest(path)
            arrays = _map(path, manifest["arrays"])
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedEntry(f"The cache entry {path} is damaged: {error}") from error
        self.arrays: Mapping[str, NDArray[Any]] = MappingProxyType(arrays)
        self.meta: Any = manifest["meta"]
        locks.note_use(path)

    def __reduce__(self) -> tuple[type["Entry"], tuple[Path]]:
        return Entry, (self.path,)


def read_manifest(path: Path) -> dict[str, Any]:
    """The manifest of the entry at `path`, if it matches its checksum."""
    stored = json.loads((path / _MANIFEST).read_bytes())
    manifest = stored["manifest"]
    if digest(manifest) != stored["xxh3"] or manifest["name"] != path.name:
        raise ValueError(f"{_MANIFEST} does not match its checksum")
    return manifest


def _map(folder: Path, arrays: Mapping[str, Mapping[str, str]]) -> dict[str, NDArray[Any]]:
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / array["file"]).open("rb")) for name, array in arrays.items()}
        for file in files.values():
            locks.hold(file)
        verify(folder, {file: arrays[name]["xxh3"] for name, file in files.items()})
        return {name: np.frombuffer(_contents(file), arrays[name]["dtype"]) for name, file in files.items()}


def _contents(file: BinaryIO) -> mmap.mmap | bytes:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


@dataclass
class _Output:
    file: str
    dtype: np.dtype[Any]
    stream: BinaryIO
    checksum: xxhash.xxh3_128


class Writer:
    """Streams the arrays of one entry to disk."""

    def __init__(self, folder: Path, open_files: ExitStack, progress: "tqdm[Any]") -> None:
        self._folder = folder
        self._open_files = open_files
        self._progress = progress
        self._outputs: dict[str, _Output] = {}

    def append(self, name: str, values: NDArray[Any]) -> None:
        """Add `values` to the end of the array `name`."""
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be numbers in one dimension, but got {values.dtype} {values.shape}")
        if name not in self._outputs:
            file = f"{len(self._outputs)}.bin"  # a name may come from a user, and need not suit a file system
            stream = self._open_files.enter_context((self._folder / file).open("wb"))
            self._outputs[name] = _Output(file, values.dtype, stream, xxhash.xxh3_128())
        output = self._outputs[name]
        if values.dtype != output.dtype:
            raise ValueError(f"{name} was begun as {output.dtype}, but got {values.dtype}")
        data = np.ascontiguousarray(values).data
        output.stream.write(data)
        output.checksum.update(data)

    def advance(self, rows: int) -> None:
        """Move the progress bar."""
        self._progress.update(rows)

    def _arrays(self) -> dict[str, dict[str, str]]:
        return {
            name: {"file": output.file, "dtype": output.dtype.str, "xxh3": output.checksum.hexdigest()}
            for name, output in self._outputs.items()
        }


class Cache:
    """A folder of entries: `directory`, else `$LTB_CACHE_DIR`, else the user's cache folder.

    The last of these, and any that is made here, is private to its owner, since tokens can be turned back into text.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        chosen = directory or os.environ.get("LTB_CACHE_DIR")
        self.directory = Path(chosen or platformdirs.user_cache_dir("lightning-text-buckets")).expanduser().absolute()
        if not chosen:
            with suppress(OSError):  # it may not be there yet
                if (mode := self.directory.stat().st_mode) & 0o077:
                    self.directory.chmod(mode & 0o700)

    def holds(self, key: Any) -> bool:
        """Whether an entry was published for `key`."""
        return os.path.exists(self._path(key))  # noqa: PTH110 - pathlib raises where the folder may not be read

    def entry(self, key: Any, build: Callable[[Writer], Any], *, description: str, corpus: str = "") -> Entry:
        """Open the entry for `key`, which one process builds if need be while the others wait.

        Args:
            key: Plain JSON values that determine the content.
            build: Writes the arrays, and returns plain JSON metadata.
            description: The label of the progress bar, and of the entry in `ltb-cache`.
            corpus: What the entry is made from, for `ltb-cache` to show. It must hold no secret.
        """
        path = self._path(key)
        try:
            with suppress(DamagedEntry):  # the usual case needs no lock, so a read-only cache works
                return Entry(path)
            locks.make_private_folder(self.directory)
            path.parent.mkdir(exist_ok=True)
            locks.remove_abandoned(path.parent)
            with locks.writer_lock(path):
                if path.exists():
                    try:
                        return Entry(path)
                    except DamagedEntry as error:
                        warnings.warn(f"{error}. It is being built again.", stacklevel=2)
                        locks.remove(path)
                _publish(path, build, description, corpus)
                return Entry(path)
        except OSError as error:
            file = Path(str(error.filename or path))  # a build may fail on a file of its own
            is_ours = file.is_relative_to(self.directory) or self.directory.is_relative_to(file)
            if error.errno not in _REMEDIES or not is_ours:
                raise
            raise OSError(
                error.errno,
                f"Cannot write to the cache in {self.directory}: {error.strerror}. "
                f"{_REMEDIES[error.errno]}, or name another folder with cache_dir= or LTB_CACHE_DIR.",
            ) from error

    def _path(self, key: Any) -> Path:
        return self.directory / f"tokens-v{VERSION}" / digest(key)


def _publish(path: Path, build: Callable[[Writer], Any], description: str, corpus: str) -> None:
    partial = locks.partial_of(path)
    partial.mkdir()
    try:
        progress = tqdm(desc=description, unit=" rows", unit_scale=True, delay=_QUIET_SECONDS)
        with progress, ExitStack() as open_files:
            writer = Writer(partial, open_files, progress)
            meta = json.loads(json.dumps(build(writer)))  # hash what a reader will see
        manifest = {"version": VERSION, "name": path.name, "arrays": writer._arrays(), "meta": meta}
        manifest |= {"description": withhold(description), "corpus": withhold(corpus)}
        (partial / _MANIFEST).write_text(json.dumps({"xxh3": digest(manifest), "manifest": manifest}))
        try:
            partial.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # else another machine was first, with the same
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
