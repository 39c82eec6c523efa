"""Base classes that the Trainers of both ``pytorch_lightning`` and ``lightning.pytorch`` accept."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import pytorch_lightning as pl


def _has_lightning_package() -> bool:
    """Whether ``import lightning`` would give Lightning. A user's module of that name must not even be run."""
    folders = getattr(find_spec("lightning"), "submodule_search_locations", None) or ()
    return any(Path(folder, "pytorch", "core", "datamodule.py").is_file() for folder in folders)


PACKAGES = ("pytorch_lightning", "lightning.pytorch") if _has_lightning_package() else ("pytorch_lightning",)

if TYPE_CHECKING or "lightning.pytorch" not in PACKAGES:
    from pytorch_lightning import Callback, LightningDataModule
else:
    # Lightning ships under two names, and the Trainer of each rejects the other's classes.
    import lightning.pytorch

    class LightningDataModule(pl.LightningDataModule, lightning.pytorch.LightningDataModule):
        pass

    class Callback(pl.Callback, lightning.pytorch.Callback):
        pass


__all__ = ["PACKAGES", "Callback", "LightningDataModule"]
