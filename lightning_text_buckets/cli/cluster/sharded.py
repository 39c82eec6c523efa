"""What the commands need to work under a sharded strategy, and what they refuse there."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from lightning_text_buckets.cli.namespaces import Callback, FSDPStrategy, ModelParallelStrategy, is_overridden

_PACKAGE = "lightning_text_buckets."
_CLIPPING_REMEDY = "Set trainer.gradient_clip_val=null, or give the model a configure_gradient_clipping."


def check_resumable(trainer: pl.Trainer, path: str) -> None:
    if Path(path).is_dir() and not isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy):
        raise ValueError(
            f"{path} is a sharded checkpoint, whose optimizer {type(trainer.strategy).__name__} cannot load. "
            "Resume it with the strategy that saved it. ltb-predict reads it with any."
        )


def check_exportable(trainer: pl.Trainer, model: Any) -> None:
    """A ``save_pretrained`` of the user's may know how to gather the weights."""
    if isinstance(trainer.strategy, FSDPStrategy) and model.save_pretrained.__module__.startswith(_PACKAGE):
        raise ValueError(
            "A model cannot be exported while FSDPStrategy holds its weights. Set export=false, or set "
            "trainer.strategy to ddp."
        )


def refuse_deepspeed(strategy: Any) -> None:
    if "deepspeed" in str(strategy).lower():
        raise ValueError(
            "trainer.strategy: the commands cannot read DeepSpeed's checkpoints. Use fsdp or ModelParallelStrategy, "
            "or run DeepSpeed from a script of your own."
        )


class CheckSharding(Callback):
    """Refuses by name what would fail deep inside Lightning or torch."""

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, ModelParallelStrategy) and not is_overridden("configure_model", pl_module):
            raise ValueError(
                f"ModelParallelStrategy needs a configure_model that shards the model, and {type(pl_module).__name__} "
                "has none. Add one, or set trainer.strategy to ddp or fsdp."
            )
        if stage == "fit" and isinstance(trainer.strategy, FSDPStrategy) and _clips_by_norm(trainer):
            raise ValueError(f"FSDPStrategy cannot clip gradients by their norm. {_CLIPPING_REMEDY}")

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        meshes = {getattr(each, "device_mesh", None): name for name, each in _trained(pl_module)}
        if len(meshes) > 1 and _clips_by_norm(trainer):
            raise ValueError(
                f"Gradients cannot be clipped by their norm, since {' and '.join(meshes.values())} are not sharded "
                f"over the same device mesh. {_CLIPPING_REMEDY}"
            )


def _trained(model: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    return [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]


def _clips_by_norm(trainer: Any) -> bool:
    by_default = not is_overridden("configure_gradient_clipping", trainer.lightning_module)
    return by_default and bool(trainer.gradient_clip_val) and trainer.gradient_clip_algorithm in (None, "norm")
