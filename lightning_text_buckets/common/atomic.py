"""Writes a file or a folder whole or not at all. This imports no torch."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _SUFFIX = ".ltb-", ".partial"


@contextmanager
def atomic_write(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a new path with the name of ``target``. The file or folder that the block makes there replaces ``target``.

    After an error, ``target`` is as it was. After SIGKILL it is the old one or the new one, or, for a folder, absent.
    An old folder is replaced with all that it holds. A link is followed, and missing parents are made.
    """
    given = Path(target)
    if given.exists() and not (given.is_file() or given.is_dir()):  # a pipe or a device, such as /dev/stdout
        yield given
        return
    final = given.resolve()
    try:
        if final.exists() and not os.access(final, os.W_OK):  # a rename would not ask
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, final.parent, ignore_cleanup_errors=True) as scratch:
            new = Path(scratch, given.name if given.name not in ("", "..") else final.name)
            yield new
            _flush(new)
            _replace(final, new)
    except OSError as error:
        if error.errno and (error.filename is None or _SUFFIX in str(error.filename)):
            error.filename = os.fspath(target)  # a full disk names no file, and the scratch folder is gone
        raise


def append_whole(path: Path, data: bytes) -> None:
    """Add to a file with one write, and take back the part that fitted if the rest does not."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        os.truncate(path, size)
        error.filename = os.fspath(path)  # a full disk names no file
        raise


def remove_unfinished(folder: Path) -> None:
    """Remove what killed writers left in ``folder``. No other process may be writing there."""
    for scratch in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(path: Path) -> None:
    """A network file system reports a full disk only now."""
    for file in filter(Path.is_file, (path, *path.rglob("*"))):
        with suppress(PermissionError), file.open("r+b") as opened:
            os.fsync(opened)


def _replace(final: Path, new: Path) -> None:
    """A file replaces a file in one rename. A folder takes two, and the old one goes with the scratch folder."""
    if final.exists() and final.is_dir() == new.is_dir():
        shutil.copymode(final, new)
    if not (final.is_dir() and new.is_dir()):
        new.replace(final)
        return
    old = final.rename(new.with_name(f"{new.name}.old"))
    try:
        new.rename(final)
    except BaseException:
        old.rename(final)
        raise
