"""Keeps a model's objects out of its checkpoints, which the commands load with ``weights_only=True``."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any

import pytorch_lightning as pl
import torch

_PLAIN = (NoneType, bool, int, float, str, torch.Tensor, torch.Size, torch.dtype, torch.device)
_KEY = pl.LightningModule.CHECKPOINT_HYPER_PARAMS_KEY


def save_plain_hyperparameters(trainer: pl.Trainer) -> None:
    """``save_hyperparameters()`` takes a network or a partial too. A later command builds those from the config.

    A callback would not do: Lightning calls none for a checkpoint of the weights alone.
    """
    strategy: Any = trainer.strategy
    strategy.save_checkpoint = partial(_save, strategy.save_checkpoint)


def _save(save: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
    if isinstance(saved := checkpoint.get(_KEY), dict):
        checkpoint[_KEY] = {name: value for name, value in saved.items() if _is_plain(value)}
    save(checkpoint, *args, **options)


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return all(map(_is_plain, value.items()))
    return all(map(_is_plain, value)) if type(value) in (list, tuple, set) else type(value) in _PLAIN
