"""Batches for a sweep, from any loaders, taken so that training's own are not disturbed."""

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_text_buckets.callbacks.curve import NoSuggestion
from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.loader import TextLoader


class TrialBatch(NamedTuple):
    """A batch as the model gets it and, from one of our loaders, as it was before the transform."""

    batch: Any
    original: Batch | None = None


def transformed(loader: TextLoader, batch: Batch) -> TrialBatch:
    """The model gets a copy, which it may change, as the batch is used again."""
    given = loader.apply_transform(batch if loader.transform else replace(batch, inputs=dict(batch.inputs)))
    return TrialBatch(given, batch)


def training_batches(trainer: pl.Trainer) -> Generator[TrialBatch, None, None]:
    """Yield batches without end, from the start of training."""
    if isinstance(loader := trainer.train_dataloader, TextLoader):
        yield from (transformed(loader, batch) for batch in loader.sampler.trial_batches())
    copies = [_copy_of(loader) for loader in lightning_state.train_loaders(trainer)]
    while True:
        epoch = map(TrialBatch, lightning_state.combine_like_train_loaders(trainer, copies))
        if (first := next(epoch, None)) is None:
            raise NoSuggestion("the training loader gave no batch")
        yield first
        yield from epoch


def validation_batches(trainer: pl.Trainer, count: int) -> list[TrialBatch]:
    """Up to ``count`` batches of the first validation loader."""
    loader = lightning_state.first_val_loader(trainer)
    if loader is None:
        raise ValueError(f"LRFinder's val_batches needs validation data, and there is none; got {count}")
    if not isinstance(loader, TextLoader):
        return [TrialBatch(batch) for batch in itertools.islice(_copy_of(loader), count)]
    # Ours come in order of length, so the first few would not stand for the rest.
    stride = max(len(loader) // count, 1)
    spread = itertools.islice(loader.sampler.trial_batches(), 0, min(len(loader), stride * count), stride)
    return [transformed(loader, batch) for batch in spread]


def _copy_of(loader: Iterable[Any]) -> Iterable[Any]:
    if isinstance(loader, TextLoader):
        return _TrialLoader(loader)
    if isinstance(loader, Iterator):
        raise NoSuggestion("the loader is an iterator, and a sweep would use up its batches")
    if not isinstance(loader, DataLoader):
        return loader
    # The copy has samplers, generators and workers of its own, over the same data.
    kept = {id(part): part for part in (loader.dataset, loader.collate_fn, loader.worker_init_fn)}
    return copy.deepcopy(loader, kept | {id(loader._iterator): None})


@dataclass
class _TrialLoader:
    """One of our loaders among several that Lightning combines."""

    loader: TextLoader

    def __iter__(self) -> Iterator[Any]:
        return map(self.loader.apply_transform, self.loader.sampler.trial_batches())
