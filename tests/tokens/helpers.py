import json
import os
import subprocess
import sys
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from hypothesis import strategies as st

from lightning_text_buckets.tokens import FieldEncoder, Trainable, resolve_tokenizer

needs_transformers = pytest.mark.skipif(
    hasattr(tokenizers.Tokenizer, "compile"), reason="transformers does not run on tokenizers 1.0"
)

BERT, T5, BART = "google-bert/bert-base-uncased", "google-t5/t5-small", "facebook/bart-large-cnn"
SENTENCES = [
    "It's a family-friendly pub, £20-25 (really) - and it's near the river.",
    "The river is near.",
    'She said: "no"... then left!',
    "Zürich, Αθήνα и Москва",
    "我爱 Python，和中文。",
    "नमस्ते दुनिया।",
    "สวัสดี ครับ",
]

any_character = (st.integers(0, 0x2FFF) | st.integers(0, 0xD7FF) | st.integers(0xE000, 0x1FAFF)).map(chr)

hub_tokenizer = cache(resolve_tokenizer)


def trained(spec, texts=SENTENCES):
    found = resolve_tokenizer(spec)
    return found.fit([pa.array(texts, pa.string())]) if isinstance(found, Trainable) else found


def encode(tokenizer, *columns, max_length=None, **options):
    encoder = FieldEncoder(tokenizer, max_length=max_length, **options)
    return encoder.encode([column if isinstance(column, pa.Array) else pa.array(column) for column in columns])


def rows(encoded, values="ids"):
    ends = np.cumsum(encoded.lengths)
    flat = {"ids": encoded.ids, **encoded.values}[values].tolist()
    return [flat[end - length : end] for end, length in zip(ends, encoded.lengths, strict=True)]


def tiny_definition(**changes):
    """A BERT-like tokenizer.json of a few words."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "##s", "A"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": id_, "content": words[id_], "special": True, **flags} for id_ in range(4)],
        "normalizer": None,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: id_ for id_, word in enumerate(words)},
        },
    } | changes


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def python(code, **environment):
    """What `code` prints in a process of its own."""
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
