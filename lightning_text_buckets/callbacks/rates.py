"""Reads and changes the learning rate of an optimizer with its schedulers."""

import math
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property
from typing import Any

import pytorch_lightning as pl
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

# The longest warm-up that is searched for its peak.
_WARM_UP_STEPS = 100_000


class Rates:
    """One number stands for all rates: the highest to which the schedule takes any parameter group.

    Attributes:
        bases: The rate that each group was given, to which its schedule is relative.
    """

    def __init__(self, optimizer: Optimizer, schedulers: Iterable[Any]) -> None:
        self._optimizer = optimizer
        self._schedulers = list(_with_parts(schedulers))
        cyclic = next((each.max_lrs for each in self._schedulers if hasattr(each, "max_lrs")), None)
        given = (group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in optimizer.param_groups)
        self.bases = [float(rate or 0) for rate in cyclic or given]

    @property
    def configured(self) -> float:
        """The one number, as it was when this object was made; 0 if the optimizer has no rate."""
        return max(self._peaks)

    def highest_share(self, parameters: Set[Tensor]) -> float:
        """The highest rate of any of these parameters, as a share of the one number."""
        groups = zip(self._optimizer.param_groups, self._shares, strict=False)
        return max((share for group, share in groups if not parameters.isdisjoint(group["params"])), default=0.0)

    def hold(self, rate: float) -> None:
        """Use ``rate`` in the next step, whatever the schedule says."""
        for group, share in zip(self._optimizer.param_groups, self._shares, strict=False):
            _assign(group, "lr", rate * share)

    def is_held(self, rate: float) -> bool:
        """Whether the fastest group is still at the ``rate`` that ``hold`` gave it."""
        fastest = self._optimizer.param_groups[self._peaks.index(self.configured)]
        return math.isclose(fastest["lr"], rate, rel_tol=1e-2)  # a rate in a tensor is rounded

    def keep_bases(self) -> None:
        """Note each base in the optimizer's state, as most schedulers do. One that waits for a plateau does not."""
        for group in self._optimizer.param_groups:
            if group.get("lr"):
                group.setdefault("initial_lr", float(group["lr"]))

    def rescale(self, rate: float) -> None:
        """Scale the whole schedule of every group, so that ``rate`` takes the place of the configured one."""
        self._scale([(self.configured, rate)] * len(self.bases))

    def rebase(self, bases: Sequence[float]) -> None:
        """Scale the whole schedule of each group, so that the group has the base that is given for it."""
        changes = [(old, new) if old else (1.0, 1.0) for old, new in zip(self.bases, bases, strict=False)]
        self._scale(changes + changes[-1:] * (len(self.bases) - len(changes)))  # for groups that were added since

    def _scale(self, changes: Sequence[tuple[float, float]]) -> None:
        """Multiply each group's rates by ``new / old``, given as ``(old, new)``."""

        def scaled(value: float | Tensor, index: int) -> float:
            old, new = changes[index]
            return new * (float(value) / old)

        def floor(value: float, index: int) -> float:
            """A fixed minimum stays, unless the schedule would have to rise to it."""
            return value if value < scaled(self._peaks[index], index) else scaled(value, index)

        for index, group in enumerate(self._optimizer.param_groups):
            for key in group.keys() & {"lr", "initial_lr", "max_lr", "min_lr"}:
                _assign(group, key, scaled(group[key], index))
        for scheduler in self._schedulers:
            for name, change in ("base_lrs", scaled), ("max_lrs", scaled), ("_last_lr", scaled), ("min_lrs", floor):
                if name in vars(scheduler):
                    setattr(scheduler, name, list(map(change, getattr(scheduler, name), range(len(changes)))))
            if hasattr(scheduler, "eta_min"):
                scheduler.eta_min = floor(scheduler.eta_min, self._peaks.index(self.configured))

    @property
    def _shares(self) -> list[float]:
        return [peak / (self.configured or 1) for peak in self._peaks]

    @cached_property
    def _peaks(self) -> list[float]:
        for scheduler in self._schedulers:
            # The Transformer's original schedule is written as lr=1 with the whole rate in the function.
            if isinstance(scheduler, LambdaLR) and max(self.bases) >= 1:
                factors = (max(map(function, range(1, _WARM_UP_STEPS))) for function in scheduler.lr_lambdas)
                return [base * float(factor) for base, factor in zip(self.bases, factors, strict=True)]
        return self.bases


def rates_of(trainer: pl.Trainer) -> list[Rates]:
    """The rates of each optimizer, as they are now."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [
        Rates(optimizer, [each for each in schedulers if each.optimizer is optimizer])
        for optimizer in trainer.optimizers
    ]


def _with_parts(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _with_parts(getattr(scheduler, "_schedulers", ()))  # SequentialLR and ChainedScheduler


def _assign(group: dict[str, Any], key: str, rate: float) -> None:
    # A compiled or captured optimizer keeps its rate in a tensor.
    if isinstance(group[key], Tensor):
        group[key].fill_(rate)
    else:
        group[key] = rate
