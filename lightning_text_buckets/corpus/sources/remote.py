"""Opening and listing the files that URLs name."""

import glob
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

import fsspec

from lightning_text_buckets.corpus.sources.pieces import as_file
from lightning_text_buckets.corpus.sources.urls import is_http, is_redacted, is_url, links, without_secrets
from lightning_text_buckets.corpus.spec import CorpusError

if TYPE_CHECKING:
    from lightning_text_buckets.corpus.sources.http_file import HttpFile

_HEAD_BYTES = 1 << 13
_GZIP_MAGIC = b"\x1f\x8b"
_RATE_LIMIT_WAITS = 5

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
    if not _is_over_http(url):
        with suppress(Exception):  # a server may send a file that it does not list
            validators |= _listed_validators(url)
        with _open(url) as remote:
            yield remote
        return
    with closing(_http_file(url)) as file, as_file(file.pieces()) as sent:
        body: Any = io.BufferedReader(sent, _HEAD_BYTES)  # the inner reader waits for all that this one peeks at
        head = body.peek()
        validators |= file.validators
        if file.is_gzipped and not _is_stored_gzip(url, head):
            body = io.BufferedReader(gzip.GzipFile(fileobj=body), _HEAD_BYTES)
        # The Hub refuses with a status, and never with a page.
        if not (allow_html or _is_hub(url) or _is_named(url, ".html", ".htm")) and _HTML_START.match(body.peek()):
            raise CorpusError(
                f"{without_secrets(url)}: the server sent an HTML page, such as a login or a preview, and it was not "
                "kept. Use the URL of the raw file. If the page is the corpus, give CorpusFile(..., sha256=)."
            )
        yield body


def is_unchanged(url: str, validators: Validators) -> bool:
    """Whether the server vouches that the file is still that version. It is asked once, and briefly."""
    if not _is_over_http(url):
        return _listed_validators(url) == validators and bool(validators)
    with closing(_http_file(url)) as file:
        return file.has_version(validators)


def names_commit(url: str) -> bool:
    """Whether a URL is pinned to a commit on the Hub."""
    return re.match(r"hf://[^@]+@[0-9a-f]{40}/", url) is not None


@contextmanager
def open_by_ranges(url: str) -> Iterator[BinaryIO | None]:
    """Open a file so that any part of it can be read. None if the server does not allow that."""
    if _is_over_http(url):
        with closing(_http_file(url)) as file:
            yield file.seekable()
        return
    with _open(url) as remote:
        yield remote if remote.seekable() else None


def expand_url(pattern: str) -> list[str]:
    """The URLs that a glob matches. Any other URL stands for itself."""
    if is_http(pattern) or not glob.has_magic(without_secrets(pattern)):
        return [pattern]
    with _file_system(pattern) as (system, path):
        system.invalidate_cache()
        listing = _within_rate_limit(lambda: system.glob(path, detail=True))
        matches = [match for match, info in listing.items() if info["type"] == "file"]
    before, found, after = pattern.partition(path)  # a match lacks the host and the login
    return [before + match + after if found else system.unstrip_protocol(match) for match in matches]


def explain_failure(error: Exception, url: str) -> str:
    """Why a file could not be read or listed, in a few words. They may hold the URL's secrets."""
    cause = (error.__cause__ if isinstance(error, FileNotFoundError) else None) or error
    if isinstance(cause, FileNotFoundError) and cause.errno is None:  # fsspec's message is only the path
        return "no such file"
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    reason = f"HTTP status {status}" if status else str(cause) or repr(cause)
    if _is_hub(url) and re.fullmatch("HTTP status 40[134]", reason):
        return f"{reason}. Check its name and revision. If it is private or gated, set HF_TOKEN to a token for it."
    return reason


def _is_hub(url: str) -> bool:
    return url.startswith("hf://")


def _is_over_http(url: str) -> bool:
    return is_http(url) or _is_hub(url)


def _is_named(url: str, *suffixes: str) -> bool:
    return without_secrets(url).lower().endswith(suffixes)


def _is_stored_gzip(url: str, head: bytes) -> bool:
    """Many servers call a .gz "Content-Encoding: gzip", and others do compress it, or their login page, again."""
    inside = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
    return _is_named(url, ".gz", ".tgz") and not (inside.startswith(_GZIP_MAGIC) or _HTML_START.match(inside))


def _listed_validators(url: str) -> Validators:
    with _file_system(url) as (system, path):
        system.invalidate_cache()
        info = system.info(path)
    found = {key: str(info[key]) for key in _VERSION_KEYS if info.get(key) is not None}
    is_local = not is_url(links(url)[-1])  # such as dir://a.csv::file://folder, which is cheap to read again
    return {} if is_local or found.keys() <= {"size"} else found


def _within_rate_limit(ask: Callable[[], Any]) -> Any:
    """The Hub's library waits by itself to list a folder, but not to find a repository or a file."""
    for _ in range(_RATE_LIMIT_WAITS):
        try:
            return ask()
        except OSError as error:
            from lightning_text_buckets.corpus.sources.http_file import wait_out_rate_limit

            response = getattr(error, "response", None)
            if not wait_out_rate_limit(getattr(response, "status_code", 0), getattr(response, "headers", {})):
                raise
    return ask()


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


def _http_file(url: str) -> "HttpFile":
    from lightning_text_buckets.corpus.sources.http_file import HttpFile  # requests is slow to import

    _refuse_redacted(url)
    headers = {"Accept-Encoding": "gzip" if _is_named(url, ".gz", ".tgz") else "identity"}  # or a .gz may be unpacked
    if is_http(url):
        return HttpFile(url, headers | fsspec.config.conf.get("http", {}).get("headers", {}), without_secrets(url))
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    # The Hub's own file objects do not notice a commit between two of their requests.
    with _file_system(url) as (hub, path):
        if _within_rate_limit(lambda: hub.info(path))["type"] != "file":
            raise CorpusError(f"{url} is a folder. Name its files with a glob, such as '{url.rstrip('/')}/*.parquet'.")
        return HttpFile(hub.url(path), headers | build_hf_headers(token=hub.token), url)
