"""Reference models: small enough to read and copy, and exact on any number of ranks."""

from lightning_text_buckets.models.classifier import TransformerClassifier
from lightning_text_buckets.models.seq2seq import TransformerSeq2Seq

__all__ = ["TransformerClassifier", "TransformerSeq2Seq"]
