"""Turns files, URLs and rows in memory into blocks of text and labels."""

from lightning_text_buckets.corpus.block import Block as Block
from lightning_text_buckets.corpus.spec import (
    Column as Column,
    CorpusError as CorpusError,
    CorpusFile as CorpusFile,
    Wanted as Wanted,
    WantedColumns as WantedColumns,
    changed_in_use as changed_in_use,
)
from lightning_text_buckets.corpus.splits import (
    READER_VERSION as READER_VERSION,
    Corpus as Corpus,
    open_corpus as open_corpus,
)
