"""``save_hyperparameters()`` takes a network or a partial too. These keep such objects out of a run's files."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any

import pytorch_lightning as pl
import torch

_PLAIN = (NoneType, bool, int, float, str, torch.Tensor, torch.Size, torch.dtype, torch.device)
# Were the name left out, load_from_checkpoint would take the argument's default in silence.
_NOT_SAVED = "<not saved: pass {}= to load_from_checkpoint>"


def save_plain_hyperparameters(trainer: pl.Trainer) -> None:
    """A later command loads the checkpoint with ``weights_only=True``, and builds the objects from the config.

    A callback would not do: Lightning calls none for a checkpoint of the weights alone.
    """
    strategy: Any = trainer.strategy
    strategy.save_checkpoint = partial(_save, strategy.save_checkpoint)


def leave_networks_unlogged(model: pl.LightningModule) -> None:
    """A logger would write out each weight of a network as YAML."""
    logged = getattr(model, "_hparams_initial", {})
    for name in [name for name, value in logged.items() if isinstance(value, torch.nn.Module | pl.LightningDataModule)]:
        del logged[name]


def _save(save: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
    for owner in pl.LightningModule, pl.LightningDataModule:
        checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)  # OmegaConf's class, for a config that was saved whole
        if saved := checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY):
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = {
                name: value if _is_plain(value) else _NOT_SAVED.format(name) for name, value in saved.items()
            }
    save(checkpoint, *args, **options)


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return all(map(_is_plain, value.items()))
    return all(map(_is_plain, value)) if type(value) in (list, tuple, set) else type(value) in _PLAIN
