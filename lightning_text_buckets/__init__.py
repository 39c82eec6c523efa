"""Fast, exact length-aware batching for text models in PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_text_buckets.batching import BatchingPolicy, Buckets, FixedSize, MaxTokens, SortedPool
    from lightning_text_buckets.callbacks.budget_finder import BudgetFinder
    from lightning_text_buckets.callbacks.lr_finder import LRFinder
    from lightning_text_buckets.callbacks.ordered_predictions import OrderedPredictions
    from lightning_text_buckets.callbacks.padding_monitor import PaddingMonitor
    from lightning_text_buckets.corpus import CorpusFile
    from lightning_text_buckets.corpus.sets import Mix, NamedSets
    from lightning_text_buckets.datamodules.classification import ClassificationDataModule
    from lightning_text_buckets.datamodules.fields import Field
    from lightning_text_buckets.datamodules.seq2seq import Seq2SeqDataModule
    from lightning_text_buckets.loading.batch import Batch
    from lightning_text_buckets.loading.padding import PadCollate
    from lightning_text_buckets.loading.sampler import LengthBatchSampler
    from lightning_text_buckets.tokens import CharVocab, SentencePiece, TokenIds, WordVocab

# Names are imported on first use, so that the sampler does not bring in Lightning, nor a policy torch.
_MODULE_OF = {
    "Batch": "loading.batch",
    "BatchingPolicy": "batching",
    "Buckets": "batching",
    "BudgetFinder": "callbacks.budget_finder",
    "CharVocab": "tokens",
    "ClassificationDataModule": "datamodules.classification",
    "CorpusFile": "corpus",
    "Field": "datamodules.fields",
    "FixedSize": "batching",
    "LRFinder": "callbacks.lr_finder",
    "LengthBatchSampler": "loading.sampler",
    "MaxTokens": "batching",
    "Mix": "corpus.sets",
    "NamedSets": "corpus.sets",
    "OrderedPredictions": "callbacks.ordered_predictions",
    "PadCollate": "loading.padding",
    "PaddingMonitor": "callbacks.padding_monitor",
    "SentencePiece": "tokens",
    "Seq2SeqDataModule": "datamodules.seq2seq",
    "SortedPool": "batching",
    "TokenIds": "tokens",
    "WordVocab": "tokens",
}

__all__ = [
    "Batch",
    "BatchingPolicy",
    "Buckets",
    "BudgetFinder",
    "CharVocab",
    "ClassificationDataModule",
    "CorpusFile",
    "Field",
    "FixedSize",
    "LRFinder",
    "LengthBatchSampler",
    "MaxTokens",
    "Mix",
    "NamedSets",
    "OrderedPredictions",
    "PadCollate",
    "PaddingMonitor",
    "SentencePiece",
    "Seq2SeqDataModule",
    "SortedPool",
    "TokenIds",
    "WordVocab",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
