"""Find a pretrained tokenizer's files, and remember what was made of them.

A run that has seen these files before uses no network, parses no vocabulary and imports no `transformers`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache as once, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_text_buckets.store.cache import Cache, Writer
from lightning_text_buckets.tokens import pretrained
from lightning_text_buckets.tokens.base import Tokenizer
from lightning_text_buckets.tokens.huggingface import HuggingFace

_READER_VERSION = 4  # raise it when `pretrained` makes something else of the same files
_TOKENIZER_FILES = ("*token*.json", "*vocab*", "*merges*", "*.model", "*.spm", "config.json", "tekken.json")


def from_folder(folder: Path, cache: Cache | None) -> Tokenizer:
    def find(file: str) -> Path | None:
        return folder / file if (folder / file).is_file() else None

    return _remembered(partial(pretrained.from_files, str(folder), find), folder, cache, str(folder))


def from_hub(repo: str, cache: Cache | None) -> Tokenizer:
    read = once(partial(pretrained.from_files, repo, partial(_download, repo)))
    snapshot = _snapshot(repo)
    if snapshot is None or cache is None or not cache.holds(_key(snapshot, repo)):
        read()  # first, since it may fetch files that the key is made of
        snapshot = _snapshot(repo)
    return read() if snapshot is None else _remembered(read, snapshot, cache, repo)


def _remembered(read: Callable[[], Tokenizer], folder: Path, cache: Cache | None, name: str) -> Tokenizer:
    def build(writer: Writer) -> Any:
        tokenizer = read()
        if not isinstance(tokenizer, HuggingFace):
            return None
        writer.append("definition", np.frombuffer(tokenizer._definition.encode(), np.uint8))
        facts = {"lacks_languages": tokenizer._lacks_languages, "max_length": tokenizer.max_length}
        return {"settings": tokenizer._settings, **facts}

    if cache is not None:
        entry = cache.entry(_key(folder, name), build, description="pretrained tokenizer", corpus=name)
        if entry.meta is not None:
            return HuggingFace(entry.arrays["definition"].tobytes().decode(), **entry.meta)
    return read()


def _key(folder: Path, name: str) -> dict[str, Any]:
    paths = {path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()}
    return {
        "pretrained": _READER_VERSION,
        "name": name,  # `AutoTokenizer` treats some models by their names
        "files": {path.name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in paths},
        "transformers": metadata.version("transformers") if pretrained.transformers_runs() else None,
    }


def _snapshot(repo: str) -> Path | None:
    """The local copy of a repository's main branch. The Hub's own lookup imports an HTTP client, slowly."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    with suppress(OSError):
        return folder / "snapshots" / (folder / "refs" / "main").read_text()
    return None


def _download(repo: str, file: str) -> Path | None:
    """A file of a repository, or None if it has no such file. What was fetched once is not checked again."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, file)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repo, file))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        # A file is absent if the Hub says so (a mirror says it with a bare 404), or the user is offline by
        # choice. Taking a failed connection for that would set the tokenizer up without its configuration.
        response = getattr(error, "response", None)
        if response is None:
            response = getattr(error.__cause__, "response", None)
        absent = response.status_code == 404 if response is not None else constants.HF_HUB_OFFLINE and _snapshot(repo)
        if absent and isinstance(error, errors.EntryNotFoundError):
            return None
        raise ValueError(
            f"tokenizer={repo!r} is not a file or folder, and the Hugging Face Hub did not give it: {error}"
        ) from error
