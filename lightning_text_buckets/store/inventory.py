"""Listing what a cache holds, of any version, and pruning it."""

import json
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_text_buckets.common import locks
from lightning_text_buckets.store.cache import VERSION, Cache, read_manifest

# Nothing but these names is touched, since cache_dir= may be a folder that holds other things too.
_FOLDER = re.compile(r"tokens-v\d+|downloads/v\d+")
_ENTRY = re.compile(r"[0-9a-f]{32}")
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, RecursionError)


@dataclass(frozen=True)
class Listed:
    """A cache entry or a download.

    Attributes:
        content: Such as ``train: tokens`` or ``download``.
        corpus: What it was made from, or nothing if that was not recorded.
        size: In bytes.
        last_use: When it was last opened, in seconds since the epoch.
        in_use: Whether a live process is reading it, or has it mapped.
    """

    path: Path
    content: str
    corpus: str
    size: int
    last_use: float
    in_use: bool


def list_entries(cache: Cache) -> list[Listed]:
    """All entries, the least recently used first."""
    entries = []
    for path in (path for folder in _folders(cache) for path in folder.iterdir() if _ENTRY.fullmatch(path.name)):
        with suppress(FileNotFoundError):  # another process is pruning
            entries.append(_describe(path))
    return sorted(entries, key=lambda entry: entry.last_use)


def prune(
    cache: Cache, *, older_than: float | None = None, max_size: int | None = None, dry_run: bool = False
) -> list[Listed]:
    """Remove entries that are not in use, the least recently used first, and return them.

    Args:
        cache: The cache.
        older_than: Remove those that were last used more than so many seconds ago.
        max_size: Remove further ones until all together have at most so many bytes.
        dry_run: Only tell which they would be.
    """
    entries, removed = list_entries(cache), []
    size = sum(entry.size for entry in entries)
    for entry in entries:
        is_old = older_than is not None and time.time() - entry.last_use > older_than
        is_excess = max_size is not None and size > max_size
        if (is_old or is_excess) and not entry.in_use and (dry_run or _withdraw(entry.path)):
            removed.append(entry)
            size -= entry.size
    if not dry_run:
        for folder in _folders(cache):
            locks.remove_abandoned(folder)
    return removed


def _folders(cache: Cache) -> list[Path]:
    found = (*cache.directory.glob("tokens-v*"), *cache.directory.glob("downloads/v*"))
    return [path for path in found if _FOLDER.fullmatch(path.relative_to(cache.directory).as_posix()) and path.is_dir()]


def _files(path: Path) -> list[Path]:
    return [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path]


def _describe(path: Path) -> Listed:
    stats = {file: file.stat() for file in _files(path)}
    last_use = path.stat().st_mtime
    if path.parent.name.endswith("v1"):  # which recorded no use, so the time of the last reading must do
        last_use = max([last_use, *(stat.st_atime for stat in stats.values())])
    size = sum(stat.st_size for stat in stats.values())
    return Listed(path, *_origin(path), size, last_use, _is_in_use(path))


def _origin(path: Path) -> tuple[str, str]:
    folder = path.parent.name
    if not folder.startswith("tokens"):
        with suppress(*_UNREADABLE):
            return "download", str(json.loads(path.with_suffix(".json").read_bytes())["url"])
        return "download", ""
    if folder != f"tokens-v{VERSION}":
        return f"entry of version {folder.removeprefix('tokens-v')}", ""
    with suppress(*_UNREADABLE):
        manifest = read_manifest(path)
        return manifest.get("description", "entry"), manifest.get("corpus", "")
    return "damaged entry", ""


@contextmanager
def _unused(path: Path) -> Iterator[None]:
    """Keep every other process from taking up the entry. Raise `BlockingIOError` if one has it already."""
    with ExitStack() as stack:
        for file in _files(path) if sys.platform != "win32" else ():  # Windows refuses to rename what is open
            stack.enter_context(locks.exclusive(stack.enter_context(file.open("r+b")), wait=False))
        yield


def _is_in_use(path: Path) -> bool:
    try:
        with _unused(path):
            return False
    except OSError as error:  # a cache that is read-only can still be listed
        return isinstance(error, BlockingIOError)


def _withdraw(path: Path) -> bool:
    """Rename an entry to a partial. It is deleted later, since NFS deletes no file that is still open for its lock."""
    try:
        with locks.writer_lock(path, wait=False), _unused(path):
            path.rename(locks.partial_of(path))
            path.with_suffix(".json").unlink(missing_ok=True)
    except PermissionError as error:
        warnings.warn(f"{path} cannot be removed: {error.strerror}.", stacklevel=3)
        return False
    except (BlockingIOError, TimeoutError, FileNotFoundError):  # another process has just taken it up, or removed it
        return False
    return True
