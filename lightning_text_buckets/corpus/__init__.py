"""Turns files, URLs and rows in memory into blocks of text and labels."""

from .block import Block as Block
from .spec import (
    Column as Column,
    CorpusError as CorpusError,
    CorpusFile as CorpusFile,
    Wanted as Wanted,
    WantedColumns as WantedColumns,
    changed_in_use as changed_in_use,
    warn as warn,
)
from .splits import READER_VERSION as READER_VERSION, Corpus as Corpus, open_corpus as open_corpus
