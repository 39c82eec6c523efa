"""Reading one version of a file over HTTP, through dropped connections and a busy server."""

import io
import re
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

import requests
import xxhash
from fsspec.spec import AbstractBufferedFile
from urllib3 import Retry
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError

from lightning_text_buckets.corpus.block import BLOCK_BYTES
from lightning_text_buckets.corpus.spec import changed_in_use

# The waits double, and add up to two minutes unless the server sends Retry-After.
RETRY = Retry(total=8, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504))
_FIRST_CONTACT_RETRIES = 3  # a server that has never answered is more likely mistyped than down
_STALL_SECONDS = 60
_ASKING_SECONDS = 10  # a copy is at hand, so a run without a network should not wait long
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")

T = TypeVar("T")


def has_version(url: str, headers: Mapping[str, str], validators: Mapping[str, str]) -> bool:
    """Whether the file still has these validators. No body is read, and a server that does not say is an error."""
    conditions = {"If-None-Match": validators["ETag"]} if "ETag" in validators else {}
    with _session(headers) as session:
        for method in "HEAD", "GET":  # a signed URL may be good for GET alone
            try:
                with session.request(method, url, headers=conditions, stream=True, timeout=_ASKING_SECONDS) as got:
                    if got.ok:
                        return bool(validators) and (got.status_code == 304 or _validators(got) == validators)
            except (requests.ConnectionError, requests.Timeout) as error:
                raise OSError(_reason(error)) from None
    raise OSError(f"HTTP status {got.status_code}")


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


def _session(headers: Mapping[str, str]) -> requests.Session:
    session = requests.Session()
    session.headers.update(headers)
    session.verify = ssl.get_default_verify_paths().cafile or True  # which may hold a company's own roots
    return session


def _reason(error: Exception) -> str:
    """Why a connection failed, without the URL."""
    return str(getattr(error.args[0], "reason", error))


class _HttpFile(io.RawIOBase):
    """Checks that every response is about the same file as the first.

    Attributes:
        is_gzipped: Whether the server declared ``Content-Encoding: gzip``. The bytes are given as they were sent.
    """

    def __init__(self, url: str, headers: Mapping[str, str], name: str) -> None:
        self._session, self._response = _session(headers), requests.Response()
        self._url, self._name, self._position = url, name, 0
        self._has_answered = False
        self._version: str | None = None
        self._size: int | None = None
        self.is_gzipped = False

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._disconnect()
        self._session.close()
        super().close()

    def _disconnect(self) -> None:
        if self._response.raw is not None:
            self._response.close()
        self._response = requests.Response()

    def _request(self, span: str | None) -> int:
        """Ask for a range of bytes, such as ``100-``, and return the position at which the body begins."""
        self._disconnect()
        headers = {"Range": f"bytes={span}"} if span else {}
        self._response = response = self._session.get(self._url, headers=headers, stream=True, timeout=_STALL_SECONDS)
        if response.status_code == 416 and self._has_answered:  # the file has shrunk
            raise changed_in_use(self._name)
        response.raise_for_status()
        start, size = 0, response.raw.length_remaining
        if response.status_code == 206:
            if not (part := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))):
                raise OSError("the server sent a part of the file, and did not say which.")
            start, size = int(part[1]), None if part[2] == "*" else int(part[2])
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        is_gzipped = response.headers.get("Content-Encoding", "").lower() == "gzip"
        if not self._has_answered:
            self._has_answered, self._version, self.is_gzipped = True, version, is_gzipped
        self._size = size if self._size is None else self._size
        if (version, is_gzipped) != (self._version, self.is_gzipped) or size not in (None, self._size):
            raise changed_in_use(self._name)
        return start

    def _retrying(self, attempt: Callable[[], T]) -> T:
        # An adapter that is given RETRY would not cover the body, and would log the URL with its secrets.
        retry = RETRY
        while True:
            try:
                return attempt()
            except requests.HTTPError:
                refusal, reason = self._response.raw, f"HTTP status {self._response.status_code}"
                is_passing = retry.is_retry("GET", refusal.status)
            except (requests.ConnectionError, requests.Timeout, HTTPError) as error:
                refusal, reason = None, _reason(error)
                is_passing = self._has_answered or len(retry.history) < _FIRST_CONTACT_RETRIES
            self._disconnect()
            if not is_passing:
                raise OSError(reason)
            try:
                retry = retry.increment("GET", response=refusal)
            except MaxRetryError:
                raise OSError(f"{reason}, after {len(retry.history)} retries") from None
            retry.sleep(refusal)


class HttpStream(_HttpFile):
    """Reads from the start over one connection, and takes up where it stopped if that is lost."""

    def __init__(self, url: str, headers: Mapping[str, str], name: str) -> None:
        super().__init__(url, headers, name)
        self._digest = xxhash.xxh3_128()
        self._retrying(self._connect)
        self.validators = _validators(self._response)

    def readinto(self, buffer: Any) -> int:
        data = self._retrying(partial(self._read, len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        self._digest.update(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        if self._position == self._size:
            return b""
        if self._response.raw is None:
            self._connect()
        data = self._response.raw.read1(count)
        if not data and self._size is not None:
            raise ProtocolError("the connection was closed before the end of the file")
        return data

    def _connect(self) -> None:
        # Without a version to compare, or where the server may compress anew, only the bytes can show a change.
        can_resume = self._position and self._version and not (self.is_gzipped and self._version.startswith("W/"))
        start = self._request(f"{self._position}-" if can_resume else None)
        if start == self._position:
            return
        if start:
            raise OSError("the server sent another part of the file than was asked for.")
        digest, left = xxhash.xxh3_128(), self._position
        while left and (data := self._response.raw.read(min(left, BLOCK_BYTES))):
            digest.update(data)
            left -= len(data)
        if digest.digest() != self._digest.digest():
            raise changed_in_use(self._name)


class HttpRanges(_HttpFile):
    """Fetches any part with a request of its own, where the server `sends_ranges`."""

    def __init__(self, url: str, headers: Mapping[str, str], name: str) -> None:
        super().__init__(url, headers, name)
        self.sends_ranges = self._retrying(self._probe)

    def fetch(self, start: int, end: int) -> bytes:
        data, end = b"", min(end, self._size or 0)
        while start + len(data) < end:  # a server may send less than was asked for
            data += self._retrying(partial(self._read, start + len(data), end))
        return data

    def _read(self, start: int, end: int) -> bytes:
        if self._request(f"{start}-{end - 1}") != start:
            raise OSError("the server sent another part of the file than was asked for.")
        if not (data := self._response.raw.read(end - start)):
            raise ProtocolError("the connection was closed before the end of the file")
        return data

    def _probe(self) -> bool:
        try:
            self._request("0-0")
        except requests.HTTPError:
            if self._response.status_code != 416:  # an empty file has no range
                raise
        return self._response.status_code == 206 and self._size is not None and not self.is_gzipped


class SeekableFile(AbstractBufferedFile):
    """fsspec seeks and buffers. Its own file for HTTP would neither retry nor notice a change between two ranges."""

    def __init__(self, ranges: HttpRanges) -> None:
        super().__init__(None, ranges._name, block_size=BLOCK_BYTES, size=ranges._size)
        self._ranges = ranges

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._ranges.fetch(start, end)

    def close(self) -> None:
        self._ranges.close()
        super().close()
