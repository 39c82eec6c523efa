"""Turns files, URLs and rows in memory into blocks of text and labels."""

from .block import Block
from .spec import Column, CorpusError, CorpusFile, Wanted, WantedColumns, changed_in_use
from .splits import READER_VERSION, Corpus, open_corpus

__all__ = [
    "READER_VERSION",
    "Block",
    "Column",
    "Corpus",
    "CorpusError",
    "CorpusFile",
    "Wanted",
    "WantedColumns",
    "changed_in_use",
    "open_corpus",
]
