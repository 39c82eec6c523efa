"""Keeps a batch that is all filler out of the gradients and the torchmetrics. Its rank must still run the step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric


@contextmanager
def zero_gradients(module: nn.Module) -> Iterator[None]:
    """A factor of 0 is not enough: a sum over no targets, divided by their count, has a gradient of NaN."""
    with ExitStack() as hooks:
        for parameter in module.parameters():
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                hooks.enter_context(parameter.register_hook(torch.zeros_like))
        yield


@contextmanager
def kept_metrics(module: nn.Module) -> Iterator[None]:
    """Undo the updates of a module's metrics."""
    metrics = [each for each in module.modules() if isinstance(each, Metric)]
    saved = [(metric, name, _copy(state)) for metric in metrics for name, state in metric.metric_state.items()]
    yield
    for metric, name, state in saved:
        if isinstance(state, list):  # empty slices tell the other ranks the type and the shape to gather
            added = getattr(metric, name)[len(state) :]
            state += [each[:0] for each in added if isinstance(each, Tensor) and each.ndim]
        setattr(metric, name, state)


def _copy(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else list(state)
