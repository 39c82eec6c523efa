"""Arrays that are built once, kept on disk and mapped into memory.

An entry is a folder with raw files of arrays, and a manifest. It is written under another name,
then renamed. Every byte is verified before it is used, so nothing needs to be synced: an entry that a power
cut left incomplete is found and built again.
"""

import errno
import json
import mmap
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import platformdirs
from numpy.typing import NDArray
from tqdm.auto import tqdm

from lightning_text_buckets.common import locks
from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.common.verification import verify
from lightning_text_buckets.corpus.sources.urls import withhold
from lightning_text_buckets.store.writer import Writer as Writer

# Raise this when the same key comes to mean other arrays.
VERSION = 3
_MANIFEST = "manifest.json"
_QUIET_SECONDS = 2
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room there"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT), "Make it writable"),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "Move the file that is in its way"),
}


class DamagedEntry(OSError):
    """A cache entry is not as it was written."""


class MissingEntry(DamagedEntry):
    """A cache entry is not there, as after pruning."""


class Entry:
    """A published entry. It pickles as its path, and is not pruned while any of its arrays is alive.

    Attributes:
        arrays: Read-only views of the mapped files.
        files: The file that holds each array.
        meta: What the build returned.
        checksum: Differs between any two entries of other content.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = read_manifest(path)
            arrays = _map(path, manifest["arrays"], manifest["files"])
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
            kind = DamagedEntry if path.exists() else MissingEntry
            raise kind(f"The cache entry {path} is damaged: {error}") from error
        self.arrays: Mapping[str, NDArray[Any]] = MappingProxyType(arrays)
        self.meta: Any = manifest["meta"]
        self._manifest = manifest
        locks.note_use(path)

    def __reduce__(self) -> tuple[type["Entry"], tuple[Path]]:
        return type(self), (self.path,)

    @cached_property
    def files(self) -> dict[str, Path]:
        return {name: self.path / array["file"] for name, array in self._manifest["arrays"].items()}

    @property
    def checksum(self) -> str:
        return digest([self._manifest["arrays"], self._manifest["files"]])


def read_manifest(path: Path) -> dict[str, Any]:
    """The manifest of the entry at `path`, if it matches its checksum."""
    stored = json.loads((path / _MANIFEST).read_bytes())
    manifest = stored["manifest"]
    if digest(manifest) != stored["xxh3"] or manifest["name"] != path.name:
        raise ValueError(f"{_MANIFEST} does not match its checksum")
    return manifest


def _map(
    folder: Path, arrays: Mapping[str, Mapping[str, Any]], checksums: Mapping[str, str]
) -> dict[str, NDArray[Any]]:
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("rb")) for name in checksums}
        for file in files.values():
            locks.hold(file)
        verify(folder, {file: checksums[name] for name, file in files.items()})
        contents = {name: _contents(file) for name, file in files.items()}
    return {
        name: np.frombuffer(contents[array["file"]], array["dtype"], array["count"], array["offset"])
        for name, array in arrays.items()
    }


def _contents(file: BinaryIO) -> mmap.mmap | bytes:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


class Recipe(NamedTuple):
    """How an entry is made.

    Attributes:
        key: Plain JSON values that determine the content.
        build: Writes the arrays, and returns plain JSON metadata.
        description: The label of the progress bar, and of the entry in `ltb-cache`.
        corpus: What the entry is made from, for `ltb-cache` to show. It must hold no secret.
    """

    key: Any
    build: Callable[[Writer], Any]
    description: str
    corpus: str = ""


def progress_bar(description: str) -> "tqdm[Any]":
    """A count of rows, which shows only if the work takes a while."""
    return tqdm(desc=description, unit=" rows", unit_scale=True, delay=_QUIET_SECONDS)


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

    def find(self, key: Any, kind: type[Entry] = Entry) -> Entry | None:
        """The entry for `key`, if it is there and whole. That needs no lock, so a read-only cache works."""
        with self._explaining_errors(), suppress(DamagedEntry):
            return kind(self._path(key))
        return None

    def entry(self, key: Any, build: Callable[[Writer], Any], *, description: str, corpus: str = "") -> Entry:
        """`open` for the fields of a `Recipe`."""
        return self.open(Recipe(key, build, description, corpus))

    def open(self, recipe: Recipe, kind: type[Entry] = Entry) -> Entry:
        """Open an entry, which one process builds if need be while the others wait."""
        if entry := self.find(recipe.key, kind):
            return entry
        path = self._path(recipe.key)
        with self._explaining_errors():
            self.clear_up()
            with locks.writer_lock(path):
                if path.exists():
                    try:
                        return kind(path)
                    except DamagedEntry as error:
                        if not isinstance(error, MissingEntry):
                            warnings.warn(f"{error}. It is being built again.", stacklevel=2)
                        locks.remove(path)
                with progress_bar(recipe.description) as bar:
                    _publish(path, recipe, bar.update)
                return kind(path)

    def clear_up(self) -> None:
        """Make the folder ready to be written to, and remove what killed builds left in it."""
        with self._explaining_errors():
            locks.make_private_folder(self.directory)
            self._folder.mkdir(exist_ok=True)
            locks.remove_abandoned(self._folder)

    def publish(self, recipe: Recipe, advance: Callable[[int], Any], *, wait: bool) -> bool:
        """After `clear_up`, build an entry unless it is there. False says that another process is building it."""
        if (path := self._path(recipe.key)).exists():
            return True
        with self._explaining_errors(), ExitStack() as stack:
            try:
                stack.enter_context(locks.writer_lock(path, wait=wait))
            except TimeoutError:
                return False
            if not path.exists():
                _publish(path, recipe, advance)
        return True

    @contextmanager
    def scratch_file(self, content: bytes) -> Iterator[Path]:
        """After `clear_up`, a file for this user's other processes to read during the block. It may hold secrets."""
        path = locks.partial_of(self._folder / uuid.uuid4().hex)
        with ExitStack() as stack:
            with self._explaining_errors():
                stack.enter_context(locks.writer_lock(path))
                stack.callback(path.unlink, missing_ok=True)
                path.touch(0o600)
                path.write_bytes(content)
            yield path

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            file = Path(str(error.filename or self.directory))  # a build may fail on a file of its own
            is_ours = file.is_relative_to(self.directory) or self.directory.is_relative_to(file)
            if error.errno not in _REMEDIES or not is_ours or str(self.directory) in str(error.strerror):
                raise
            raise OSError(
                error.errno,
                f"Cannot write to the cache in {self.directory}: {error.strerror}. "
                f"{_REMEDIES[error.errno]}, or name another folder with cache_dir= or LTB_CACHE_DIR.",
            ) from error

    @property
    def _folder(self) -> Path:
        return self.directory / f"tokens-v{VERSION}"

    def _path(self, key: Any) -> Path:
        return self._folder / digest(key)


def _publish(path: Path, recipe: Recipe, advance: Callable[[int], Any]) -> None:
    partial = locks.partial_of(path)
    partial.mkdir()
    try:
        with ExitStack() as open_files:
            writer = Writer(partial, open_files, advance)
            meta = json.loads(json.dumps(recipe.build(writer)))  # hash what a reader will see
            manifest = {"version": VERSION, "name": path.name, **writer.finish(), "meta": meta}
        manifest |= {"description": withhold(recipe.description), "corpus": withhold(recipe.corpus)}
        (partial / _MANIFEST).write_text(json.dumps({"xxh3": digest(manifest), "manifest": manifest}))
        try:
            partial.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # else another machine was first, with the same
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
