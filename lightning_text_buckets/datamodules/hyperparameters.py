"""Lets a DataModule's arguments be hyperparameters, which are logged, and loaded with ``weights_only=True``."""

from dataclasses import is_dataclass
from typing import Any

from torch.serialization import add_safe_globals

from lightning_text_buckets.batching.description import BUILT_IN
from lightning_text_buckets.common.frozen import loggable
from lightning_text_buckets.common.moved import MOVED_CLASSES
from lightning_text_buckets.core.field import Field
from lightning_text_buckets.core.template import Template
from lightning_text_buckets.corpus import CorpusFile
from lightning_text_buckets.corpus.sets import Mix, NamedSets
from lightning_text_buckets.corpus.sources.urls import redact_urls
from lightning_text_buckets.tokens import CharVocab, SentencePiece, TokenIds, WordVocab

# Making one of these only checks its options, so a checkpoint can run nothing through them.
_ARGUMENTS: list[Any] = [CorpusFile, Mix, NamedSets, Field, Template, WordVocab, CharVocab, SentencePiece, TokenIds]
add_safe_globals([*BUILT_IN.values(), *map(loggable, _ARGUMENTS)])
_BY_NAME = {each.__name__: each for each in _ARGUMENTS}
add_safe_globals([(_BY_NAME[name], f"{module}.{name}") for module, name in MOVED_CLASSES.items()])


def redact(data: Any) -> None:
    """Keep a URL's password and query out of checkpoints and logs. The checkpoint's state finds the cached copy."""
    for saved in data.hparams, getattr(data, "_hparams_initial", {}):
        for name in list(saved):
            if (value := redact_urls(saved[name])) is not saved[name] and value != saved[name]:
                saved[name] = value


def allow_logging(*arguments: object) -> None:
    """A user's own policy or task may be a frozen dataclass too."""
    for argument in filter(is_dataclass, arguments):
        loggable(type(argument))
