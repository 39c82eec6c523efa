"""Arrays that are built once, kept on disk and mapped into memory.

An entry is a folder with one raw file for each array, and a manifest. It is written under another name
by the holder of its lock, then renamed. Every open checks every byte, so nothing needs to be synced: an
entry that a power cut left incomplete is found and built again.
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
from filelock import FileLock
from numpy.typing import NDArray
from tqdm.auto import tqdm

from lightning_text_buckets.plain import digest

# Raise this when the same key comes to mean other arrays. Entries of version 1 may mix two versions of a file.
VERSION = 2
_MANIFEST = "manifest.json"
_QUIET_SECONDS = 2
_CHUNK_BYTES = 1 << 20
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room there"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT), "Make it writable"),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "Move the file that is in its way"),
}


class DamagedEntry(OSError):
    """A cache entry is not as it was written."""


class Entry:
    """A published entry. It pickles as its path.

    Attributes:
        arrays: Read-only views of the mapped files.
        meta: What the build returned.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            stored = json.loads((path / _MANIFEST).read_bytes())
            manifest = stored["manifest"]
            if digest(manifest) != stored["xxh3"] or manifest["name"] != path.name:
                raise ValueError(f"{_MANIFEST} does not match its checksum")
            arrays = {name: _map(path, **array) for name, array in manifest["arrays"].items()}
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedEntry(f"The cache entry {path} is damaged: {error}") from error
        self.arrays: Mapping[str, NDArray[Any]] = MappingProxyType(arrays)
        self.meta: Any = manifest["meta"]

    def __reduce__(self) -> tuple[type["Entry"], tuple[Path]]:
        return Entry, (self.path,)


def _map(folder: Path, file: str, dtype: str, xxh3: str) -> NDArray[Any]:
    with (folder / file).open("rb") as stream:
        checksum = xxhash.xxh3_128()
        while chunk := stream.read(_CHUNK_BYTES):
            checksum.update(chunk)
        if checksum.hexdigest() != xxh3:
            raise ValueError(f"{file} does not match its checksum")
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if stream.tell() else b""
    return np.frombuffer(data, dtype)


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
    """A folder of entries: `directory`, else `$LTB_CACHE_DIR`, else the user's cache folder."""

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        chosen = directory or os.environ.get("LTB_CACHE_DIR") or platformdirs.user_cache_dir("lightning-text-buckets")
        self.directory = Path(chosen).expanduser().absolute()

    def holds(self, key: Any) -> bool:
        """Whether an entry was published for `key`."""
        return os.path.exists(self._path(key))  # noqa: PTH110 - pathlib raises where the folder may not be read

    def entry(self, key: Any, build: Callable[[Writer], Any], *, description: str) -> Entry:
        """Open the entry for `key`, which one process builds if need be while the others wait.

        Args:
            key: Plain JSON values that determine the content.
            build: Writes the arrays, and returns plain JSON metadata.
            description: The label of the progress bar.
        """
        path = self._path(key)
        try:
            with suppress(DamagedEntry):  # the usual case needs no lock, so a read-only cache works
                return Entry(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if path.exists():
                    try:
                        return Entry(path)
                    except DamagedEntry as error:
                        warnings.warn(f"{error}. It is being built again.", stacklevel=2)
                        shutil.rmtree(path)
                _remove_abandoned(path.parent)
                _publish(path, build, description)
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


def _publish(path: Path, build: Callable[[Writer], Any], description: str) -> None:
    partial = path.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        progress = tqdm(desc=description, unit=" rows", unit_scale=True, delay=_QUIET_SECONDS)
        with progress, ExitStack() as open_files:
            writer = Writer(partial, open_files, progress)
            meta = json.loads(json.dumps(build(writer)))  # hash what a reader will see
        manifest = {"version": VERSION, "name": path.name, "arrays": writer._arrays(), "meta": meta}
        (partial / _MANIFEST).write_text(json.dumps({"xxh3": digest(manifest), "manifest": manifest}))
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed builds left. A build that is still running holds its lock."""
    for partial in folder.glob("*.partial"):
        with suppress(OSError), FileLock(partial.with_suffix(".lock"), timeout=0):
            shutil.rmtree(partial)
