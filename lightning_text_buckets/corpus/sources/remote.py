"""Opening and listing the files that URLs name."""

import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import fsspec

from lightning_text_buckets.corpus.sources.compression import GZIP_MAGIC
from lightning_text_buckets.corpus.sources.urls import is_http, is_redacted, is_url, links, without_secrets
from lightning_text_buckets.corpus.spec import CorpusError

HEAD_BYTES = 1 << 13

# What a server says of a file's version, such as its ETag. Empty if it says nothing that a change would alter.
Validators = dict[str, str]
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "sha", "LastModified", "mtime", "modify", "created")

_HTML_START = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|<\?xml[^>]*>|<!--(?:(?!-->).)*-->)*<(?:!doctype\s+html|html|head|body|meta|title|script)[\s>]",
    re.IGNORECASE | re.DOTALL,
)


@contextmanager
def open_url(url: str, validators: Validators, *, allow_html: bool) -> Iterator[BinaryIO]:
    """Read a file from its start, as the server stores it. Its version is put in `validators`."""
    if not (is_http(url) or is_hub(url)):
        with suppress(Exception):  # a server may send a file that it does not list
            validators |= _listed_validators(url)
        with _open(url) as remote:
            yield remote
        return
    from lightning_text_buckets.corpus.sources.http_file import (
        HttpStream,  # requests is slow to import, and most runs need no download
    )

    allow_html = allow_html or is_hub(url)  # the Hub refuses with a status, and never with a page
    with HttpStream(*_request(url), without_secrets(url)) as remote:
        validators |= remote.validators
        body: Any = io.BufferedReader(remote)
        # Many servers call a .gz "Content-Encoding: gzip", and to decode that would give another file than was named.
        if remote.is_gzipped and not is_gzip(url):
            body = gzip.open(body)  # noqa: SIM115
        body = io.BufferedReader(body, HEAD_BYTES)  # the inner reader waits for as many bytes as this one peeks at
        head = body.peek()
        if is_gzip(url) and head.startswith(GZIP_MAGIC):
            content = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
            if content.startswith(GZIP_MAGIC) or (not allow_html and is_web_page(url, content)):
                body, head = gzip.open(body), content  # the server did compress what it sent  # noqa: SIM115
        if not allow_html and is_web_page(url, head):
            raise CorpusError(
                f"{without_secrets(url)}: the server sent an HTML page, such as a login or a preview, and it was not "
                "kept. Use the URL of the raw file. If the page is the corpus, give CorpusFile(..., sha256=)."
            )
        yield body


def is_unchanged(url: str, validators: Validators) -> bool:
    """Whether the server vouches that the file is still that version. It is asked once, and briefly."""
    if is_http(url) or is_hub(url):
        from lightning_text_buckets.corpus.sources.http_file import has_version

        return has_version(*_request(url), validators)
    return _listed_validators(url) == validators and bool(validators)


def names_commit(url: str) -> bool:
    """Whether a URL is pinned to a commit on the Hub."""
    return re.match(r"hf://[^@]+@[0-9a-f]{40}/", url) is not None


def open_by_ranges(url: str) -> BinaryIO | None:
    """Open a file so that any part of it can be read, if the server allows that."""
    if is_http(url) or is_hub(url):
        from lightning_text_buckets.corpus.sources.http_file import HttpRanges, SeekableFile

        ranges = HttpRanges(*_request(url), without_secrets(url))
        if ranges.sends_ranges:
            return SeekableFile(ranges)
        ranges.close()
        return None
    remote = _open(url)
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
    with _file_system(pattern) as (system, path):
        system.invalidate_cache()
        matches = [match for match, info in system.glob(path, detail=True).items() if info["type"] == "file"]
    before, found, after = pattern.partition(path)  # a match lacks the host and the login
    return [before + match + after if found else system.unstrip_protocol(match) for match in matches]


def explain_failure(error: Exception, url: str) -> str:
    """Why a file could not be read or listed, in a few words. They may hold the URL's secrets."""
    cause = (error.__cause__ if isinstance(error, FileNotFoundError) else None) or error
    if isinstance(cause, FileNotFoundError) and cause.errno is None:  # fsspec's message is only the path
        return "no such file"
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    reason = f"HTTP status {status}" if status else str(cause) or repr(cause)
    if is_hub(url) and re.fullmatch("HTTP status 40[134]", reason):
        return f"{reason}. Check its name and revision. If it is private or gated, set HF_TOKEN to a token for it."
    return reason


def is_hub(url: str) -> bool:
    """Whether a URL names a file on the Hugging Face Hub."""
    return url.startswith("hf://")


def is_gzip(url: str) -> bool:
    """Whether a URL is named as a gzip file is."""
    return without_secrets(url).lower().endswith((".gz", ".tgz"))


def is_web_page(url: str, head: bytes) -> bool:
    """Whether a file that begins so is HTML, though its URL does not ask for that."""
    return bool(_HTML_START.match(head)) and not without_secrets(url).lower().endswith((".html", ".htm"))


def _listed_validators(url: str) -> Validators:
    with _file_system(url) as (system, path):
        system.invalidate_cache()
        info = system.info(path)
    found = {key: str(info[key]) for key in _VERSION_KEYS if info.get(key) is not None}
    is_local = not is_url(links(url)[-1])  # such as dir://a.csv::file://folder, which is cheap to read again
    return {} if is_local or found.keys() <= {"size"} else found


def _refuse_redacted(url: str) -> None:
    if is_redacted(url):
        raise CorpusError(
            f"{without_secrets(url)} was saved without its password or query, and the cache has no copy that the "
            "checkpoint's run read. Give the whole URL again, as in data.train=URL, or give that run's cache_dir."
        )


def _open(url: str) -> Any:
    with _file_system(url) as (system, path):
        return system.open(path, "rb")


@contextmanager
def _file_system(url: str) -> Iterator[tuple[Any, str]]:
    _refuse_redacted(url)
    system, path = fsspec.url_to_fs(url)
    try:
        yield system, path
    except FileNotFoundError:
        system.invalidate_cache()  # or a private repository would still be missing once the user has logged in
        raise


def _request(url: str) -> tuple[str, dict[str, str]]:
    """The HTTP address of a file, and the headers to send there."""
    _refuse_redacted(url)
    headers = {"Accept-Encoding": "gzip" if is_gzip(url) else "identity"}  # some servers would unpack a .gz
    if is_http(url):
        return url, headers | fsspec.config.conf.get("http", {}).get("headers", {})
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    # The Hub's own file objects do not notice a commit between two of their requests.
    with _file_system(url) as (hub, path):
        if hub.info(path)["type"] != "file":
            raise CorpusError(f"{url} is a folder. Name its files with a glob, such as '{url.rstrip('/')}/*.parquet'.")
        return hub.url(path), headers | build_hf_headers(token=hub.token)
