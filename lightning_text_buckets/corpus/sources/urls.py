"""Taking a URL apart, and keeping its secrets out of messages and of what is saved."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from lightning_text_buckets.corpus.sets import Mix, NamedSets
from lightning_text_buckets.corpus.spec import CorpusFile

# fsspec's caches are left out of a chain, since downloads are kept here, with a checksum.
_LINK = re.compile(r"(zip|tar|libarchive)://(.*?)::|(?:simplecache|filecache|blockcache|cached)(?:://)?::")
# The optional part is a password with a slash that was not escaped, which is told from a port.
_LOGIN = re.compile(r"(?<=://)(?:[^/:\[]*:(?!\d*/|:)[^@]*(?=@))?[^/]*@")
_HTTP_QUERY = re.compile(r"[?#].*", re.DOTALL)
_OTHER_QUERY = re.compile(r"\?[^/?=]*=.*", re.DOTALL)  # a question mark alone is part of a glob
_REDACTED_LOGIN = "REDACTED@"
_REDACTED_QUERY = re.compile(r"\?REDACTED=[0-9a-f]{16}")
_TEXT_OPTIONS = ("template", "chat_template", "where", "classes", "unlabelled")  # a URL in these is never requested
_SHORTEST_TOKEN = 8  # to hide a value such as the 1 of `?download=1` would garble a message

# Further secrets, each with what to show in its place. The commands put the values of environment variables here.
WITHHELD: ContextVar[Mapping[str, str]] = ContextVar("WITHHELD")


@dataclass(frozen=True)
class Member:
    """A file in an archive, with the fsspec protocol that opens the archive."""

    protocol: str
    path: str


def split_chain(url: str) -> tuple[list[Member], str]:
    """The members that a chained URL names, innermost first, and the path or URL of the file that holds them."""
    members = []
    while link := _LINK.match(url):
        if link[1]:
            members.append(Member(link[1], link[2]))
        url = url[link.end() :]
    return members, url.removeprefix("file://")


def join_chain(members: list[Member], source: str) -> str:
    """The reverse of `split_chain`."""
    return "".join(f"{member.protocol}://{member.path}::" for member in members) + source


def links(url: str) -> list[str]:
    """The parts of a chained URL of any protocols. The colons of an IPv6 address or an HTTP URL part nothing."""
    if is_http(url) or not is_url(url):
        return [url]
    return [link.removeprefix("file://") for link in re.split(r"::(?![^\[]*\])", url)]


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", path) is not None


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def without_secrets(url: str) -> str:
    """A URL without its user, password and query. A path stays as it is."""
    members, source = split_chain(url)
    if "://" in source:
        source = _LOGIN.sub("", source)
        source = source.removesuffix(_query(source))
    return join_chain(members, source)


def withhold(text: str) -> str:
    """A message, or a name for the cache to keep, without the values in `WITHHELD`."""
    for secret, shown in sorted(WITHHELD.get({}).items(), key=lambda item: -len(item[0])):
        for form in secret, without_secrets(secret):
            text = text.replace(form, shown) if len(form) >= _SHORTEST_TOKEN else text
    return text


def redacted(url: str) -> str:
    """A URL as it may be saved: with marks in place of its login and query, so that it is never requested.

    The mark of a query holds its hash, since a query may be all that tells two files apart.
    """
    members, source = split_chain(url)
    if not re.match(r"\s*(\w+::)*[A-Za-z][\w+.-]+://", source):
        return url
    # Outside HTTP, a name without a password is no token, and may be a container or a repository.
    takes_token = "http" in source.lower()
    hidden = _LOGIN.sub(lambda login: _REDACTED_LOGIN if takes_token or ":" in login[0] else login[0], source)
    if (query := _query(hidden)) and not _REDACTED_QUERY.fullmatch(query):
        hidden = f"{hidden.removesuffix(query)}?REDACTED={hashlib.sha256(query.encode()).hexdigest()[:16]}"
    return url if hidden == source else join_chain(members, hidden)


def is_redacted(url: str) -> bool:
    return f"://{_REDACTED_LOGIN}" in url or _REDACTED_QUERY.search(url) is not None


def redact_urls(value: Any, redact: Callable[[str], str] = redacted) -> Any:
    """Arguments, such as hyperparameters or a split, with each URL redacted. What holds no secret is not copied."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, CorpusFile):
        path = redact(os.fspath(value.path))
        return value if path == os.fspath(value.path) else replace(value, path=path)
    if isinstance(value, Mix | NamedSets):
        corpora = redact_urls(value.corpora, redact)
        return value if corpora is value.corpora else replace(value, corpora=corpora)
    if isinstance(value, Mapping):
        changed = {key: item if key in _TEXT_OPTIONS else redact_urls(item, redact) for key, item in value.items()}
        return value if all(_is_same(changed[key], item) for key, item in value.items()) else changed
    if type(value) in (list, tuple):
        items = [redact_urls(item, redact) for item in value]
        return value if all(map(_is_same, items, value)) else type(value)(items)
    return value


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (isinstance(old, str) and new == old)


def hide_secrets(text: str, url: str) -> str:
    """What a library said about a URL, without the secrets of that URL or of any that it led to."""
    source = split_chain(url)[1]
    if "://" not in source:
        return text
    query = _query(_LOGIN.sub("", source))
    secrets = {query[1:], *(value for value in re.split("[?#&=]", query) if len(value) >= _SHORTEST_TOKEN)}
    for login in _LOGIN.findall(source):
        password = login[:-1].split(":", 1)[-1]  # a user without a password may be a token
        secrets |= {password, *re.split("[/?#@:]", password)}  # a parser quotes the piece at which it gave up
    text = re.sub(r"\w+://\S+", lambda found: without_secrets(found[0]), text)
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return text


def _query(url: str) -> str:
    found = (_HTTP_QUERY if re.search("https?://", url, re.IGNORECASE) else _OTHER_QUERY).search(url)
    return found[0] if found else ""
