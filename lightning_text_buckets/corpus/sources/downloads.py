"""Keeping the copy of a URL, and telling whether it is still what the server has."""

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from lightning_text_buckets.common import locks
from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.common.verification import verify
from lightning_text_buckets.corpus.block import BLOCK_BYTES
from lightning_text_buckets.corpus.sources.remote import (
    Validators,
    expand_url,
    explain_failure,
    is_unchanged,
    names_commit,
)
from lightning_text_buckets.corpus.sources.urls import hide_secrets, is_redacted, redacted, withhold, without_secrets
from lightning_text_buckets.corpus.spec import CorpusError

log = logging.getLogger(__name__)

EMPTY = Path(os.devnull)
_COPY = "[!.]" * 32  # and no receipt beside it
_LAUNCH_SECONDS = 600  # the ranks of one launch ask within this time; later, its process id may be another's

# Opens the URL, and fills in the validators of what it opened.
OpenRemote = Callable[[Validators], AbstractContextManager[BinaryIO]]


class Downloads:
    """The version of each URL that one DataModule reads. The first reading fixes it, and checkpoints keep it."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).absolute()
        self._used: dict[str, str] = {}  # from a URL's key to the checksum of its copy
        self._saved: dict[str, str] = {}
        self._reads_earliest = False
        self._silent: dict[str, str] = {}  # the servers that did not answer, each with the reason

    def fetch(self, url: str, sha256: str | None, open_remote: OpenRemote) -> Path:
        """The copy to read. The server is asked unless a version is fixed, and in the cache."""
        download, key = Download(url, sha256, self.root), _key(url, sha256)
        fixed = self._used.get(key) or (self._saved.get(key) if is_redacted(url) else None)
        copy = (
            _first_intact(self._named(fixed)) if fixed else download.earliest_copy() if self._reads_earliest else None
        )
        copy = copy or download.fetch(open_remote, self._silent)
        self._used[key] = copy.name
        return copy

    def expand(self, pattern: str) -> list[str]:
        """The URLs that a glob matches or, if its server cannot be reached, those that it matched last."""
        listing = self.root / "v2" / f"{_key(pattern, None)}.json"
        folder = re.sub(r"[^/]*[*?\[].*", "", pattern, count=1)  # which is not kept, since it may hold a login
        try:
            matches = expand_url(pattern)
        except Exception as error:  # every remote file system has exceptions of its own
            if not listing.is_file() or is_redacted(pattern):
                raise
            _go_on_without_server(pattern, _reason(error, pattern), "its last list of files is used.")
            return [folder + name for name in json.loads(listing.read_bytes())["matches"]]
        names = [match.removeprefix(folder) for match in matches]
        if matches != [pattern] and not any(re.search("[?@]|://", name) for name in names):
            with suppress(OSError):  # the cache may be read-only
                locks.make_private_folder(self.root.parent)
                with atomic_write(listing) as file:
                    file.write_text(json.dumps({"version": 2, "matches": names}))
        return matches

    def copy_of(self, url: str, sha256: str | None) -> Path | None:
        """Where the copy that was read lies, be it intact or not."""
        name = self._used.get(_key(url, sha256))
        return next(iter(self._named(name) if name else Download(url, sha256, self.root).copies()), None)

    def state(self) -> dict[str, str]:
        """Holds no part of any URL."""
        return self._saved | self._used

    def load_state(self, state: Mapping[str, str] | None) -> None:
        """Let a checkpoint's redacted URLs stand for the copies that its run read."""
        self._saved = dict(state or {})

    def resume(self, state: Mapping[str, str] | None) -> bool:
        """Read the copies that a checkpoint's run read. Returns whether other versions may have been read so far.

        None, from a checkpoint that recorded no versions, chooses the earliest copy of each URL.
        """
        self.load_state(state)
        if state is None:
            is_stale = bool(self._used) and not self._reads_earliest
            self._reads_earliest, self._used = True, {} if is_stale else self._used
            return is_stale
        is_stale = any(self._used.get(key, name) != name for key, name in state.items())
        self._used |= state
        return is_stale

    def _named(self, name: str) -> list[Path]:
        return list(self.root.glob(f"v2/*/{name}")) if re.fullmatch("[0-9a-f]{32}", name) else []


@dataclass(frozen=True)
class Download:
    """The place of one URL in the cache. A copy is named by its checksum, so that one rename stores both."""

    url: str
    sha256: str | None
    root: Path

    def copies(self) -> list[Path]:
        """What is stored for the URL, be it intact or not."""
        return list(self._folder.glob(_COPY))

    def earliest_copy(self) -> Path | None:
        return _first_intact([*self._superseded(0).glob(_COPY), *self.copies()])

    def fetch(self, open_remote: OpenRemote, silent: dict[str, str]) -> Path:
        """The copy, which is downloaded unless an intact and current one is there. An empty file is not kept."""
        seen = self._record()
        if (copy := _first_intact(self.copies())) and self._may_use(copy, seen, silent):
            return copy
        partial = locks.partial_of(self._folder)
        with ExitStack() as stack:
            try:
                locks.make_private_folder(self.root.parent)
                partial.parent.mkdir(parents=True, exist_ok=True)
                locks.remove_abandoned(partial.parent)
                stack.enter_context(locks.writer_lock(self._folder))
                stored = stack.enter_context(partial.open("w+b"))
            except OSError as error:
                if copy and self._has_same_bytes(copy, open_remote):
                    return copy
                raise CorpusError(
                    f"{without_secrets(self.url)} cannot be downloaded into {self.root}: {error.strerror}. "
                    "Name a folder that can be written with cache_dir= or LTB_CACHE_DIR."
                ) from error
            stack.callback(partial.unlink, missing_ok=True)
            stack.callback(stored.close)  # Windows removes no open file
            if self._record() != seen and (copy := _first_intact(self.copies())):  # another process has just fetched it
                return copy
            validators: Validators = {}
            with open_remote(validators) as remote:
                shutil.copyfileobj(remote, stored, BLOCK_BYTES)
            if not stored.tell():
                return EMPTY
            stored.flush()
            os.fsync(stored.fileno())
            copy = self._folder / checksum(stored)
            stored.close()
            return self._publish(partial, copy, validators)

    def _may_use(self, copy: Path, record: Mapping[str, Any], silent: dict[str, str]) -> bool:
        """Whether the copy is pinned, is what the server has, or must do because the server does not say."""
        is_recorded = record.get("xxh3") == copy.name
        if self.sha256 or names_commit(self.url) or (is_recorded and _is_of_this_launch(record)):
            return True
        server = "/".join(without_secrets(self.url).split("/")[:3])
        if (reason := silent.get(server)) is None:  # or else each of its shards would wait for the timeout
            try:
                return self._is_current(copy, record["validators"] if is_recorded else {})
            except Exception as error:  # every remote file system has exceptions of its own
                reason = _reason(error, self.url)
        _go_on_without_server(self.url, reason, f"the cached copy is used: {copy}")
        if not reason.startswith("HTTP status"):
            silent[server] = reason
        return True

    def _is_current(self, copy: Path, validators: Validators) -> bool:
        if is_current := is_unchanged(self.url, validators):
            with suppress(OSError):  # the cache may be read-only
                self._write_record(copy, validators)
        return is_current

    def _has_same_bytes(self, copy: Path, open_remote: OpenRemote) -> bool:
        """How a read-only cache is revalidated against a server that gives no validators."""
        with open_remote({}) as remote:
            return _digest_of(remote) == copy.name

    def _publish(self, partial: Path, copy: Path, validators: Validators) -> Path:
        self._folder.mkdir(exist_ok=True)
        for other in set(self.copies()) - {copy}:
            with suppress(FileNotFoundError):  # a machine that the lock does not reach may do the same
                self._set_aside(other) if _first_intact([other]) else other.unlink()
        if not _first_intact([copy]):  # which another process may be reading
            partial.replace(copy)
        self._write_record(copy, validators)
        return copy

    def _set_aside(self, copy: Path) -> None:
        """An earlier version becomes an entry of its own, from which a run can resume until it is pruned."""
        folder = next(folder for folder in map(self._superseded, itertools.count()) if not folder.exists())
        folder.mkdir(exist_ok=True)
        folder.with_suffix(".json").write_text(json.dumps({"version": 2, "url": self._name}))
        copy.rename(folder / copy.name)

    def _record(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._folder.with_suffix(".json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _write_record(self, copy: Path, validators: Validators) -> None:
        record = {"version": 2, "url": self._name, "xxh3": copy.name, "validators": validators}
        record |= {"checked_by": _launcher() or _process(os.getpid()), "checked_at": time.time()}
        partial = locks.partial_of(self._folder)
        partial.write_text(json.dumps(record))
        with suppress(FileNotFoundError):  # another writer has taken it for abandoned
            partial.replace(self._folder.with_suffix(".json"))

    @property
    def _name(self) -> str:
        return withhold(without_secrets(self.url))

    @property
    def _folder(self) -> Path:
        return self.root / "v2" / xxhash.xxh3_128_hexdigest(f"{self.url} {(self.sha256 or '').lower()}".encode())

    def _superseded(self, number: int) -> Path:
        return self._folder.with_name(xxhash.xxh3_128_hexdigest(f"{self._folder.name} {number}".encode()))


def checksum(stored: BinaryIO) -> str:
    """A digest of all of an open file."""
    stored.seek(0)
    return _digest_of(stored)


def _digest_of(content: BinaryIO) -> str:
    digest = xxhash.xxh3_128()
    while chunk := content.read(BLOCK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()


def _first_intact(copies: list[Path]) -> Path | None:
    for copy in copies:
        with suppress(FileNotFoundError, ValueError), copy.open("rb") as stored:  # another process may have moved it
            verify(copy.parent, {stored: copy.name})
            locks.note_use(copy.parent)
            return copy
    return None


def _reason(error: Exception, url: str) -> str:
    return hide_secrets(explain_failure(error, url), url)


def _go_on_without_server(url: str, reason: str, instead: str) -> None:
    name = withhold(without_secrets(url))
    if re.match("no such file|HTTP status 4(04|10)", reason):
        raise CorpusError(f"{name} is gone from its server: {reason.rstrip('.')}.") from None
    log.warning("%s cannot be reached (%s), so %s", name, reason, instead)


def _key(url: str, sha256: str | None) -> str:
    """Stands for a URL in a checkpoint, and is the same for its redacted form."""
    return hashlib.sha256(f"{redacted(url)} {(sha256 or '').lower()}".encode()).hexdigest()


def _is_of_this_launch(record: Mapping[str, Any]) -> bool:
    """Whether another rank has just asked the server. Taking its answer keeps the ranks on one version."""
    return record["checked_by"] == _launcher() and abs(time.time() - record["checked_at"]) < _LAUNCH_SECONDS


def _launcher() -> str | None:
    """What started this process as one of several ranks: srun, torchrun, or Lightning's first rank."""
    environ = os.environ
    if "TORCHELASTIC_RUN_ID" not in environ and int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return f"slurm {environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    is_child = "TORCHELASTIC_RUN_ID" in environ or environ.get("LOCAL_RANK", "0") != "0"
    return _process(os.getppid()) if is_child else None


def _process(pid: int) -> str:
    return f"{locks.machine()} {pid}"
