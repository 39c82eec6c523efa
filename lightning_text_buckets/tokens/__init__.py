"""Text into token ids, and the cache that keeps them."""

from lightning_text_buckets.tokens.base import BadRow, Tokenizer, Trainable
from lightning_text_buckets.tokens.cache import Cache, Entry, Writer
from lightning_text_buckets.tokens.encoder import Encoded, FieldEncoder
from lightning_text_buckets.tokens.functions import TokenIds
from lightning_text_buckets.tokens.resolve import resolve_tokenizer, restore_tokenizer
from lightning_text_buckets.tokens.subwords import SentencePiece
from lightning_text_buckets.tokens.vocabulary import CharVocab, WordVocab

__all__ = [
    "BadRow",
    "Cache",
    "CharVocab",
    "Encoded",
    "Entry",
    "FieldEncoder",
    "SentencePiece",
    "TokenIds",
    "Tokenizer",
    "Trainable",
    "WordVocab",
    "Writer",
    "resolve_tokenizer",
    "restore_tokenizer",
]
