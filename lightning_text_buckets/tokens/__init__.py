"""Text into token ids, with every tokenizer behind one interface."""

from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.tokens.base import BadRow, Tokenizer, Trainable
from lightning_text_buckets.tokens.encoder import FieldEncoder
from lightning_text_buckets.tokens.functions import TokenIds
from lightning_text_buckets.tokens.resolve import resolve_tokenizer, restore_tokenizer
from lightning_text_buckets.tokens.subwords import SentencePiece
from lightning_text_buckets.tokens.vocabulary import CharVocab, WordVocab

__all__ = [
    "BadRow",
    "Cache",
    "CharVocab",
    "FieldEncoder",
    "SentencePiece",
    "TokenIds",
    "Tokenizer",
    "Trainable",
    "WordVocab",
    "resolve_tokenizer",
    "restore_tokenizer",
]
