"""Reads and changes the learning rate of an optimizer with its schedulers."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

# The longest warm-up that is searched for its peak.
_WARM_UP_STEPS = 100_000


class Rates:
    """One number stands for all rates: the highest to which the schedule takes any parameter group.

    Attributes:
        configured: That number, as ``configure_optimizers`` left it; 0 if the optimizer has no rate.
    """

    def __init__(self, optimizer: Optimizer, schedulers: Iterable[Any]) -> None:
        self._optimizer = optimizer
        self._schedulers = list(_with_parts(schedulers))
        peaks = self._peaks()
        self.configured = max(peaks)
        self._shares = [peak / (self.configured or 1) for peak in peaks]

    def hold(self, rate: float) -> None:
        """Use ``rate`` in the next step, whatever the schedule says."""
        for group, share in zip(self._optimizer.param_groups, self._shares, strict=False):
            _assign(group, "lr", rate * share)

    def rescale(self, rate: float) -> None:
        """Scale the whole schedule of every group, so that ``rate`` takes the place of the configured one."""

        def scaled(value: float | Tensor) -> float:
            return rate * (float(value) / self.configured)

        for group in self._optimizer.param_groups:
            for key in group.keys() & {"lr", "initial_lr", "max_lr", "min_lr"}:
                _assign(group, key, scaled(group[key]))
        for scheduler in self._schedulers:
            for name in vars(scheduler).keys() & {"base_lrs", "max_lrs", "_last_lr"}:
                setattr(scheduler, name, [scaled(value) for value in getattr(scheduler, name)])

    def _peaks(self) -> list[float]:
        groups = self._optimizer.param_groups
        bases = [float(group.get("max_lr", group.get("initial_lr", group.get("lr"))) or 0) for group in groups]
        for scheduler in self._schedulers:
            if hasattr(scheduler, "max_lrs"):
                return [float(rate) for rate in scheduler.max_lrs]
            # The Transformer's original schedule is written as lr=1 with the whole rate in the function.
            if isinstance(scheduler, LambdaLR) and max(bases) >= 1:
                factors = (max(map(function, range(1, _WARM_UP_STEPS))) for function in scheduler.lr_lambdas)
                return [base * float(factor) for base, factor in zip(bases, factors, strict=True)]
        return bases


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
