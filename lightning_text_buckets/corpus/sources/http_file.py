"""Reading one version of a file over HTTP, through dropped connections and a busy server."""

import logging
import math
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import requests
import xxhash
from fsspec.spec import AbstractBufferedFile
from urllib3 import Retry
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError

from lightning_text_buckets.corpus.block import BLOCK_BYTES
from lightning_text_buckets.corpus.sources.pieces import PIECE_BYTES, Pieces
from lightning_text_buckets.corpus.spec import changed_in_use

log = logging.getLogger(__name__)

# The waits double, and add up to two minutes unless the server sends Retry-After or RateLimit.
RETRY = Retry(total=8, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504))
_FIRST_CONTACT_RETRIES = 3  # a server that has never answered is more likely mistyped than down
_STALL_SECONDS = 60
_LONGEST_WAIT_SECONDS = 300  # the window of the Hub's limits
_ASKING_SECONDS = 10  # a copy is at hand, so a run without a network should not wait long


class HttpFile:
    """A file whose every response must be of the same version as the first.

    Attributes:
        validators: What the first response said of the version.
        is_gzipped: Whether the server declared ``Content-Encoding: gzip``. The bytes are given as they were sent.
    """

    def __init__(self, url: str, headers: Mapping[str, str], name: str) -> None:
        self._url, self._name, self._session = url, name, requests.Session()
        self._session.headers.update(headers)
        self._session.verify = ssl.get_default_verify_paths().cafile or True  # which may hold a company's own roots
        self._status, self._version, self._size = 0, "", math.inf
        self.validators: dict[str, str] = {}
        self.is_gzipped = False

    def close(self) -> None:
        self._session.close()

    def has_version(self, validators: Mapping[str, str]) -> bool:
        """Whether the file still has these validators. No body is read, and a server that does not say is an error."""
        asked = {"If-None-Match": validators["ETag"]} if "ETag" in validators else {}
        for send in self._session.head, self._session.get:  # a signed URL may be good for GET alone
            try:
                with send(self._url, headers=asked, stream=True, allow_redirects=True, timeout=_ASKING_SECONDS) as got:
                    if got.ok:
                        return bool(validators) and (got.status_code == 304 or _validators(got) == validators)
            except (requests.ConnectionError, requests.Timeout) as error:
                raise OSError(_reason(error)) from None
        raise OSError(f"HTTP status {got.status_code}")

    def seekable(self) -> Any:
        """A file that fetches each part by itself. None unless the server sends parts, and says of which version."""
        with closing(self.pieces(0, 1)) as first_byte:
            next(first_byte, None)
        is_possible = self._status == 206 and self._version and self._size < math.inf and not self.is_gzipped
        return _Parts(self) if is_possible else None

    def pieces(self, position: int = 0, end: float = math.inf) -> Pieces:
        """The bytes up to `end`, taken up where they stopped whenever the connection is lost."""
        digest, retry = xxhash.xxh3_128(), RETRY
        while (start := position) < min(end, self._size):
            try:
                with self._get(position, end) as response:
                    if response.status_code == 416 and not self._status:  # an empty file has no first byte
                        return
                    self._move_to(position, response, digest.digest())
                    while data := response.raw.read1(PIECE_BYTES):
                        position, retry = position + len(data), RETRY
                        digest.update(data)
                        yield data
                if self._size == math.inf:
                    return
                if position == start and self._size:
                    raise ProtocolError("the connection was closed before the end of the file")
            except (requests.HTTPError, requests.ConnectionError, requests.Timeout, HTTPError) as error:
                retry = self._wait(retry, error)

    def _get(self, start: int, end: float) -> requests.Response:
        # Without a version to compare, or where the server may compress anew, only the bytes can show a change.
        can_resume = start and self._version and not (self.is_gzipped and self._version.startswith("W/"))
        last = "" if end == math.inf else end - 1
        headers = {"Range": f"bytes={start}-{last}"} if can_resume or last != "" else {}
        return self._session.get(self._url, headers=headers, stream=True, timeout=_STALL_SECONDS)

    def _move_to(self, position: int, response: requests.Response, digest_so_far: bytes) -> None:
        """Check that the response is of the same file, and read past what it sends again."""
        if response.status_code == 416:  # the file has shrunk
            raise changed_in_use(self._name)
        response.raise_for_status()
        headers, start, size = response.headers, 0, response.raw.length_remaining
        if response.status_code == 206:
            part = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", ""))
            if not part or (start := int(part[1])) not in (0, position):
                raise OSError("the server sent another part of the file than was asked for.")
            size = None if part[2] == "*" else int(part[2])
        version = headers.get("ETag") or headers.get("Last-Modified", "")
        is_gzipped = headers.get("Content-Encoding", "").lower() == "gzip"
        if not self._status:
            self._status, self._version, self.is_gzipped = response.status_code, version, is_gzipped
            self.validators = _validators(response)
        self._size = size if self._size == math.inf and size is not None else self._size
        again, left = xxhash.xxh3_128(), position - start
        is_same = (version, is_gzipped) == (self._version, self.is_gzipped) and size in (None, self._size)
        while is_same and left and (data := response.raw.read(min(left, BLOCK_BYTES))):
            again.update(data)
            left -= len(data)
        if not is_same or (start < position and again.digest() != digest_so_far):
            raise changed_in_use(self._name)

    def _wait(self, retry: Retry, error: Exception) -> Retry:
        """An adapter that is given `RETRY` would not cover the body, and would log the URL with its secrets."""
        refusal = error.response.raw if isinstance(error, requests.HTTPError) and error.response is not None else None
        reason = f"HTTP status {refusal.status}" if refusal else _reason(error)
        is_there = self._status or len(retry.history) < _FIRST_CONTACT_RETRIES
        if not (retry.is_retry("GET", refusal.status) if refusal else is_there):
            raise OSError(reason) from None
        try:
            retry = retry.increment("GET", response=refusal)
        except MaxRetryError:
            raise OSError(f"{reason}, after {len(retry.history)} retries") from None
        if not (refusal and wait_out_rate_limit(refusal.status, refusal.headers)):
            retry.sleep(refusal)
        return retry


def wait_out_rate_limit(status: int, headers: Mapping[str, str]) -> bool:
    """Sleep for as long as the Hub's ``RateLimit`` header says. False if the response states no such wait."""
    if status != 429:
        return False
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if (limit := parse_ratelimit_headers(headers)) is None or limit.remaining:
        return False
    seconds = min(limit.reset_in_seconds, _LONGEST_WAIT_SECONDS) + 1  # the header rounds down
    log.warning("The server's rate limit is reached, so reading waits for %s s.", seconds)
    time.sleep(seconds)
    return True


class _Parts(AbstractBufferedFile):
    """fsspec seeks and buffers. Its own file for HTTP would neither retry nor notice a change between two parts."""

    def __init__(self, file: HttpFile) -> None:
        super().__init__(None, file._name, block_size=BLOCK_BYTES, size=file._size)
        self._file = file

    def _fetch_range(self, start: int, end: int) -> bytes:
        return b"".join(self._file.pieces(start, min(end, self.size)))[: end - start]


def _validators(response: requests.Response) -> dict[str, str]:
    headers = response.headers
    if "ETag" in headers:
        return {"ETag": headers["ETag"]}
    with suppress(KeyError, ValueError, TypeError):
        # A file that was sent within the second in which it was written could change again, and keep its date.
        if parsedate_to_datetime(headers["Date"]) <= parsedate_to_datetime(headers["Last-Modified"]):
            return {}
    names = ("Last-Modified", "Content-Length") if "Last-Modified" in headers else ()
    return {name: headers[name] for name in names if name in headers}


def _reason(error: Exception) -> str:
    """Why a connection failed, without the URL."""
    return str(getattr(error.args[0], "reason", error))
