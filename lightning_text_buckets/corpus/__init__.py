"""Turns files, URLs and rows in memory into blocks of text and labels."""

from .block import Block, Part
from .spec import Column, CorpusError, CorpusFile, Wanted
from .splits import Corpus, open_corpus

__all__ = ["Block", "Column", "Corpus", "CorpusError", "CorpusFile", "Part", "Wanted", "open_corpus"]
