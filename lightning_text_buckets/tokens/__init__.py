"""Text into token ids, with every tokenizer behind one interface."""

from lightning_text_buckets.store.cache import Cache as Cache

from .base import BadRow as BadRow, Tokenizer as Tokenizer, Trainable as Trainable
from .encoder import FieldEncoder as FieldEncoder
from .functions import TokenIds as TokenIds
from .joined import Joined as Joined, Text as Text, whole as whole
from .resolve import resolve_tokenizer as resolve_tokenizer, restore_tokenizer as restore_tokenizer
from .subwords import SentencePiece as SentencePiece
from .vocabulary import CharVocab as CharVocab, WordVocab as WordVocab
