"""The options that all DataModules of text share, for those that pass them on to ``TextDataModule``."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, TypeVar

from lightning_text_buckets.batching import BatchingPolicy
from lightning_text_buckets.core.limits import MaxLength, MinLength, Overlong, TruncationSide
from lightning_text_buckets.corpus import Column
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.prepare.extras import ExtraColumns

F = TypeVar("F", bound=Callable[..., None])


class SharedOptions(TypedDict, total=False):
    """What editors and type checkers read of ``**shared``. ``TextDataModule`` has the defaults and the meanings."""

    extras: ExtraColumns
    weight: Column | None
    val_fraction: float | None
    fold: Sequence[int] | None
    train_fraction: float | None
    tokenizer: Any
    batching: BatchingPolicy | None
    eval_batching: BatchingPolicy | None
    max_length: MaxLength
    min_length: MinLength
    overlong: Overlong | None
    overlap: int | None
    truncation_side: TruncationSide
    header: bool | None
    seed: int | None
    cache_dir: str | os.PathLike[str] | None
    transform: Callable[[Batch], Any] | None
    scale_loss: bool | None
    streaming: bool
    buffer_size: int
    steps_per_epoch: int | None


def shows_shared_options(init: F) -> F:
    """Spell out ``**shared`` in the signature that ``help()``, LightningCLI and the commands read."""
    signature, base = inspect.signature(init), inspect.signature(TextDataModule.__init__)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    shared = [each for each in base.parameters.values() if each.kind is each.KEYWORD_ONLY]
    vars(init)["__signature__"] = signature.replace(parameters=own + shared)
    init.__annotations__ = {each.name: each.annotation for each in own + shared if each.annotation is not each.empty}
    return init
