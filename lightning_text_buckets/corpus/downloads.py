"""Keeping the copy of a URL, and telling whether it is still what was downloaded."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash

from lightning_text_buckets import locks

from .block import BLOCK_BYTES
from .compression import GZIP_MAGIC
from .remote import HEAD_BYTES, is_gzip, is_web_page
from .spec import CorpusError
from .urls import is_http, without_secrets

EMPTY = Path(os.devnull)


@dataclass(frozen=True)
class Download:
    """The place of one URL in the cache. A copy is named by its checksum, so that one rename stores both."""

    url: str
    sha256: str | None
    root: Path

    def copies(self) -> list[Path]:
        """What is stored for the URL, be it intact or not."""
        return [copy for copy in (*self._folder.glob("*"), self._version_1) if copy.is_file()]

    def intact_copy(self) -> Path | None:
        """The copy, if there is one that can be used."""
        if copy := next(filter(self._is_intact, self.copies()), None):
            locks.note_use(self._folder)
        return copy

    def fetch(self, open_remote: Callable[[], AbstractContextManager[BinaryIO]], *, again: bool = False) -> Path:
        """The copy, which is downloaded unless an intact one is there. An empty file is not kept."""
        if not again and (copy := self.intact_copy()):
            return copy
        partial = locks.partial_of(self._folder)
        with ExitStack() as stack:
            try:
                partial.parent.mkdir(parents=True, exist_ok=True)
                locks.remove_abandoned(partial.parent)
                stack.enter_context(locks.writer_lock(self._folder))
                stored = stack.enter_context(partial.open("w+b"))
            except OSError as error:
                raise CorpusError(
                    f"{without_secrets(self.url)} cannot be downloaded into {self.root}: {error.strerror}. "
                    "Name a folder that can be written with cache_dir= or LTB_CACHE_DIR."
                ) from error
            stack.callback(partial.unlink, missing_ok=True)
            stack.callback(stored.close)  # Windows removes no open file
            if not again and (copy := self.intact_copy()):  # another process has fetched it meanwhile
                return copy
            with open_remote() as remote:
                shutil.copyfileobj(remote, stored, BLOCK_BYTES)
            if not stored.tell():
                return EMPTY
            stored.flush()
            os.fsync(stored.fileno())
            copy = self._folder / checksum(stored)
            stored.close()
            return self._publish(partial, copy, again)

    def _publish(self, partial: Path, copy: Path, again: bool) -> Path:
        # A machine that the lock does not reach may have been first, and may be reading its copy by now.
        if (first := self.intact_copy()) and (first == copy or not again):
            return first
        for outdated in set(self.copies()) - {copy}:
            outdated.unlink(missing_ok=True)
        self._folder.mkdir(exist_ok=True)
        self._folder.with_suffix(".json").write_text(json.dumps({"version": 2, "url": without_secrets(self.url)}))
        return partial.replace(copy)

    @property
    def _folder(self) -> Path:
        return self.root / "v2" / self._version_1.name

    @property
    def _version_1(self) -> Path:
        """Where version 1 of the layout kept the copy, without a checksum."""
        return self.root / "v1" / xxhash.xxh3_128_hexdigest(f"{self.url} {(self.sha256 or '').lower()}".encode())

    def _is_intact(self, copy: Path) -> bool:
        try:
            with copy.open("rb") as stored:
                return self._is_plausible(stored) if copy == self._version_1 else checksum(stored) == copy.name
        except FileNotFoundError:  # another process has just replaced it
            return False

    def _is_plausible(self, stored: BinaryIO) -> bool:
        """Whether a copy without a checksum is other than an empty body, a web page or a .gz that was decoded."""
        if self.sha256:
            return checksum(stored, hashlib.sha256) == self.sha256.lower()
        head = stored.read(HEAD_BYTES)
        if is_http(self.url) and is_gzip(self.url):
            return head.startswith(GZIP_MAGIC)
        return bool(head) and not (is_http(self.url) and is_web_page(self.url, head))


def checksum(stored: BinaryIO, algorithm: Callable[[], "hashlib._Hash | xxhash.xxh3_128"] = xxhash.xxh3_128) -> str:
    """A digest of all of an open file."""
    stored.seek(0)
    digest = algorithm()
    while chunk := stored.read(BLOCK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()
