"""A file that grows beside its final name, and that a later run of the same job can go on with."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import xxhash

from lightning_text_buckets.common import locks
from lightning_text_buckets.common.atomic import atomic_write

log = logging.getLogger(__name__)

VERSION = 1
_READ_BYTES = 1 << 20


def take_over(target: Path, job: str, others: Iterable[Path]) -> None:
    """Move beside ``target`` what an ended run of this job has left beside another final name, if any has."""
    for rows, record in map(_paths_of, others):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads(record.read_bytes())["job"] == job and _is_free(rows):
                for old, new in zip((rows, record), _paths_of(target), strict=True):
                    old.replace(new)
                return


def _paths_of(target: Path) -> tuple[Path, Path]:
    return Path(f"{target.resolve()}.partial"), Path(f"{target.resolve()}.partial.json")


def _is_free(path: Path) -> bool:
    with path.open("r+b") as file:
        return locks.try_lock(file.fileno())


class PartialOutput:
    """``NAME.partial``, and ``NAME.partial.json``, which says how much of it holds whole rows, and of which job.

    Args:
        target: The final name.
        job: A digest of all that decides the content. Without one, nothing is taken up and nothing is left behind.

    Attributes:
        rows: The rows that it holds.
    """

    def __init__(self, target: Path, job: str | None) -> None:
        self._is_pipe = target.exists() and not target.is_file()  # such as /dev/stdout, beside which nothing may lie
        self._target, self._job = target, None if self._is_pipe else job
        self._path, self._record = _paths_of(target)
        self.rows, self._checksum = 0, xxhash.xxh3_128()
        self._file: BinaryIO = TemporaryFile(buffering=0) if self._is_pipe else self._open_alone()  # noqa: SIM115
        if not self._is_pipe and not self._take_up():
            self._record.unlink(missing_ok=True)
            self._file.seek(0)
        self._file.truncate()

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._naming_target():
            while rest:
                rest = rest[self._file.write(rest) :]
        self._checksum.update(data)

    def commit(self, rows: int) -> None:
        """Note that what was appended so far makes ``rows`` whole rows."""
        if self._job is not None:
            with self._naming_target():
                os.fsync(self._file)
            record = {"version": VERSION, "job": self._job, "rows": rows, "bytes": self._file.tell()}
            with atomic_write(self._record) as new:
                new.write_text(json.dumps(record | {"xxh3": self._checksum.hexdigest()}))
        self.rows = rows

    def rewound(self) -> BinaryIO:
        self._file.seek(0)
        return self._file

    def move_to(self, path: Path) -> None:
        if self._is_pipe:
            with path.open("wb") as pipe:
                shutil.copyfileobj(self.rewound(), pipe)
        else:
            self._file.close()  # Windows renames no open file
            self._path.replace(path)

    def close(self, *, finished: bool) -> None:
        self._file.close()
        if not self._is_pipe and (finished or not (self._job and self.rows)):
            self._record.unlink(missing_ok=True)
            self._path.unlink(missing_ok=True)

    def _open_alone(self) -> BinaryIO:
        file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+b", 0)
        if not locks.try_lock(file.fileno()):
            file.close()
            raise BlockingIOError(f"Another run is writing {self._target} now. Wait for it, or choose another output.")
        return file

    def _take_up(self) -> bool:
        """Move to the end of the whole rows that an interrupted run of this job has left, if they are intact."""
        if not self._record.exists():
            return False
        with suppress(ValueError, KeyError, TypeError):
            record, checksum = json.loads(self._record.read_bytes()), xxhash.xxh3_128()
            if (record["version"], record["job"]) == (VERSION, self._job):
                while data := self._file.read(min(record["bytes"] - self._file.tell(), _READ_BYTES)):
                    checksum.update(data)
                if checksum.hexdigest() == record["xxh3"]:
                    self.rows, self._checksum = record["rows"], checksum
                    log.warning("Going on after the %s rows in %s.", f"{self.rows:,}", self._path)
                    return True
        log.warning("%s is of another model, input or options, or is damaged, so it is written anew.", self._path)
        return False

    @contextmanager
    def _naming_target(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = os.fspath(self._target)  # a full disk names no file
            raise
