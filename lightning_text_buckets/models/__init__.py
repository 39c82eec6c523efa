"""Reference models: small enough to read and copy, and exact on any number of ranks."""

from typing import TYPE_CHECKING, Any

from lightning_text_buckets.models.base import TextModel
from lightning_text_buckets.models.classifier import TransformerClassifier, TransformerTagger
from lightning_text_buckets.models.decoder import TransformerDecoder
from lightning_text_buckets.models.schedules import (
    ConstantSchedule,
    CosineSchedule,
    InverseSqrtSchedule,
    LinearSchedule,
)
from lightning_text_buckets.models.seq2seq import TransformerSeq2Seq

if TYPE_CHECKING:
    from lightning_text_buckets.models.huggingface import HuggingFaceModel as HuggingFaceModel

__all__ = [
    "ConstantSchedule",
    "CosineSchedule",
    "InverseSqrtSchedule",
    "LinearSchedule",
    "TextModel",
    "TransformerClassifier",
    "TransformerDecoder",
    "TransformerSeq2Seq",
    "TransformerTagger",
]


def __getattr__(name: str) -> Any:
    if name != "HuggingFaceModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightning_text_buckets.models.huggingface import HuggingFaceModel  # transformers is an extra

    return HuggingFaceModel
