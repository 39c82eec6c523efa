"""Puts live objects back as they were, in place."""

import operator
import random
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

_HOLDERS = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)


class Snapshot:
    """The state of some modules, optimizers and schedulers, with its tensors copied to the CPU.

    A ``state_dict`` is not enough: it leaves out what a training step changes in torchmetrics, in buffers that
    are not persistent, and in plain attributes. This follows attributes through containers, as far as tensors
    and random generators. It does not look inside objects of other classes, unless they are among the ``roots``.
    """

    def __init__(self, *roots: object) -> None:
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self._save(roots)
        for root in roots:
            self._save(getattr(root, "__dict__", None))
            for name in getattr(root, "__slots__", ()):
                if hasattr(root, name):
                    self._undo.append(partial(setattr, root, name, getattr(root, name)))
                    self._save(getattr(root, name))

    def restore(self) -> None:
        """Go back to the saved state. This may be done any number of times."""
        for undo in self._undo:
            undo()

    def _save(self, value: object) -> None:
        if isinstance(value, str | int | float) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not value.is_meta:
                self._undo.append(partial(_restore_tensor, value, value.detach().to("cpu", copy=True)))
        elif isinstance(value, _HOLDERS):
            self._save(vars(value))
        elif isinstance(value, dict | list | set | deque | tuple):
            items = _contents(value)
            if not isinstance(value, tuple):
                self._undo.append(partial(_refill, value, items))
            for item in items:
                self._save(item)
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, random.Random):
            self._undo.append(partial(value.setstate, value.getstate()))


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    saved = saved.to(tensor.device)
    if tensor.shape != saved.shape:
        tensor.data = saved.clone()
    elif not torch.equal(tensor, saved):  # some, such as expanded tensors, cannot be written to
        tensor.detach().copy_(saved)


def _contents(container: Any) -> list[Any]:
    """For a dict, its keys and values in turn."""
    return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return  # some, such as a model's frozen config, cannot be written to
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
