"""Sharing the cache among processes, and among machines that may not see each other's locks.

A lock only saves work, or keeps a file from being pruned. What is written is right without it, since each writer
has a name of its own, and publishes with one rename.
"""

import errno
import os
import platform
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock

if sys.platform != "win32":  # Windows itself refuses to remove a file that is open
    import fcntl

ABANDONED_SECONDS = 24 * 3600


@cache
def machine() -> str:
    """A name for this machine, which on Linux changes when it starts again."""
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return xxhash.xxh3_64_hexdigest(f"{platform.node()} {boot}".encode())


def make_private_folder(path: Path) -> None:
    """Make a folder that only its owner can enter. One that is there already stays as it is."""
    path.mkdir(0o700, parents=True, exist_ok=True)


def writer_lock(path: Path, *, wait: bool = True) -> FileLock:
    """The lock that is held by whoever writes `path`, or a partial of it."""
    return FileLock(path.with_name(f"{path.name.partition('.')[0]}.lock"), timeout=-1 if wait else 0)


def partial_of(path: Path) -> Path:
    """A new name under which to write `path`, or to take it apart."""
    return path.with_name(f"{path.name}.{machine()}.{uuid.uuid4().hex}.partial")


def remove_abandoned(folder: Path) -> None:
    """Remove what killed writers left. Of one on another machine, only a long silence shows that."""
    for partial in folder.glob("*.partial"):
        with suppress(OSError):
            written = max(path.stat().st_mtime for path in (partial, *partial.glob("*")))
            if machine() in partial.name or time.time() - written > ABANDONED_SECONDS:
                with writer_lock(partial, wait=False):
                    delete(partial)


def remove(path: Path) -> None:
    """Remove a file or a folder, so that no reader sees a part of it. It may be gone already."""
    with suppress(FileNotFoundError):
        delete(path.rename(partial_of(path)))


def note_use(folder: Path) -> None:
    """Record the time of last use, unless the cache is read-only."""
    with suppress(OSError):
        os.utime(folder)


def hold(file: BinaryIO) -> None:
    """Keep a file from being pruned until it is closed, and every memory map of it too."""
    if sys.platform != "win32":
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(file, fcntl.LOCK_SH)


@contextmanager
def exclusive(file: BinaryIO, *, wait: bool) -> Iterator[None]:
    """Lock a file that is open for writing. Without `wait`, raise `BlockingIOError` if it is held."""
    if sys.platform == "win32":
        yield
        return
    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # closing would not release it, had another thread forked meanwhile


def try_lock(descriptor: int) -> bool:
    """Lock a file until it is closed or this process ends. False if another process has it."""
    if sys.platform != "win32":
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)  # any other means a file system without locks
    return True


def delete(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file for as long as it is open
    else:
        path.unlink(missing_ok=True)
