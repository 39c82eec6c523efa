"""Chooses the kernels that a model runs on. Callbacks do it, since they also reach the ranks of ``ddp_spawn``."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

from lightning_text_buckets.cli.namespaces import Callback, LightningModule
from lightning_text_buckets.common.arguments import one_of


class CudnnAttention(Callback):
    """Keeps attention from cuDNN unless it is allowed: cuDNN builds a plan for each new shape, and we make many."""

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        torch.backends.cuda.enable_cudnn_sdp(self._allowed)


class Compile(Callback):
    """Trains the model's networks under ``torch.compile``. Their weights keep their names, so checkpoints do not tell.

    The LightningModule itself is left alone, because its ``log`` cannot be compiled.
    """

    def __init__(self, backend: str) -> None:
        self._backend = one_of("compile_backend", backend, torch.compiler.list_backends(exclude_tags=()))

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not (networks := list(_networks(pl_module))):
            raise ValueError(f"compile=true needs a model with submodules, and {type(pl_module).__name__} has none")
        for network in networks:
            network.forward = _compiled_for_training(network.forward, self._backend)


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules that have weights and can be called. A list of layers cannot."""
    for child in module.children():
        if isinstance(child, LightningModule) or type(child).forward is nn.Module.forward:
            yield from _networks(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _compiled_for_training(forward: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """Decoding has other arguments and shapes at each token, and would spend its time in the compiler."""
    compiled = torch.compile(forward, backend=backend)

    @wraps(forward)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (compiled if torch.is_grad_enabled() else forward)(*args, **kwargs)

    return choose
