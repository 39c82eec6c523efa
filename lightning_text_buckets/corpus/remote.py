"""Opening and listing the files that URLs name."""

import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

import fsspec

from .block import BLOCK_BYTES
from .compression import GZIP_MAGIC
from .spec import CorpusError
from .urls import is_http, without_secrets

HEAD_BYTES = 1 << 13

_STALL_SECONDS = 60
_HTML_START = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|<\?xml[^>]*>|<!--(?:(?!-->).)*-->)*<(?:!doctype\s+html|html|head|body)[\s>]",
    re.IGNORECASE | re.DOTALL,
)


@contextmanager
def open_url(url: str, *, allow_html: bool) -> Iterator[BinaryIO]:
    """Read a file from its start, as the server stores it."""
    if not is_http(url):
        with _open(url) as remote:
            yield remote
        return
    # Many servers call a .gz "Content-Encoding: gzip", and to decode that would give another file than was named.
    as_sent = {"auto_decompress": False, "headers": {"Accept-Encoding": "gzip"}} if is_gzip(url) else {}
    with _open_http(url, block_size=0, **as_sent) as remote:
        # The inner reader waits for as many bytes as the outer one peeks at.
        body = io.BufferedReader(cast(io.RawIOBase, io.BufferedReader(remote)), HEAD_BYTES)
        head = body.peek()
        if as_sent and head.startswith(GZIP_MAGIC):
            content = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
            if content.startswith(GZIP_MAGIC) or (not allow_html and is_web_page(url, content)):
                body, head = cast(Any, gzip.open(body)), content  # the server did compress what it sent  # noqa: SIM115
        if not allow_html and is_web_page(url, head):
            raise CorpusError(
                f"{without_secrets(url)}: the server sent an HTML page, such as a login or a preview, and it was not "
                "kept. Use the URL of the raw file. If the page is the corpus, give CorpusFile(..., sha256=)."
            )
        yield body


def open_by_ranges(url: str) -> BinaryIO | None:
    """Open a file so that any part of it can be read, if the server allows that."""
    remote = _open_http(url, block_size=BLOCK_BYTES) if is_http(url) else _open(url)
    try:
        remote.seek(-1, os.SEEK_END)
        remote.read(1)
    except ValueError:  # the server sends whole files only
        remote.close()
        return None
    remote.seek(0)
    return remote


def expand_url(pattern: str) -> list[str]:
    """The URLs that a glob matches. Any other URL stands for itself."""
    if is_http(pattern) or not glob.has_magic(without_secrets(pattern)):
        return [pattern]
    system, path = fsspec.url_to_fs(pattern)
    matches = [match for match, info in system.glob(path, detail=True).items() if info["type"] == "file"]
    before, found, after = pattern.partition(path)  # a match lacks the host and the login
    return [before + match + after if found else system.unstrip_protocol(match) for match in matches]


def is_gzip(url: str) -> bool:
    """Whether a URL is named as a gzip file is."""
    return without_secrets(url).lower().endswith((".gz", ".tgz"))


def is_web_page(url: str, head: bytes) -> bool:
    """Whether a file that begins so is HTML, though its URL does not ask for that."""
    return bool(_HTML_START.match(head)) and not without_secrets(url).lower().endswith((".html", ".htm"))


def _open(url: str) -> Any:
    system, path = fsspec.url_to_fs(url)
    return system.open(path, "rb")


def _open_http(url: str, block_size: int, **client: Any) -> Any:
    import aiohttp  # slow to import, and most runs need no download

    # aiohttp's default gives up five minutes after the start, however well the transfer goes.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
    system = fsspec.filesystem("http", client_kwargs={"timeout": timeout, "trust_env": True, **client})
    return system.open(url, "rb", block_size=block_size)
