"""Learning rates that rise in a line, and then fall or stay. No step is taken at a rate of 0."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_text_buckets.common.arguments import fraction, whole_number

WARM_UP_SHARE = 0.1
ENDLESS_WARM_UP_STEPS = 100


class Schedule(LRScheduler):
    """A warm-up to the optimizer's rate, and a decay. Step it after each step of the optimizer.

    A checkpoint keeps only how far it has come, so a run that is resumed with more epochs follows the longer schedule.

    Args:
        total_steps: Those of the run, as ``trainer.estimated_stepping_batches`` gives them. Where no end is known, a
            share of them is 100 steps, and a decay towards 0 becomes the inverse square root.
        warmup: Below 1 a share of ``total_steps``, and from 1 a number of steps.

    Attributes:
        epoch_steps: Set it to keep the share of the run that is done, should a resume change the steps of an epoch.
    """

    epoch_steps: float | None = None

    def __init__(self, optimizer: Optimizer, total_steps: float, warmup: float = WARM_UP_SHARE) -> None:
        self.total_steps = total_steps if 0 < total_steps < math.inf else None
        if not isinstance(warmup, float) or warmup >= 1:
            steps = whole_number("warmup", warmup, 0)
        elif fraction("warmup", warmup) and self.total_steps is None:
            steps = ENDLESS_WARM_UP_STEPS
        else:
            steps = math.ceil(warmup * (self.total_steps or 0))
        self.warmup_steps = max(steps, 1)
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        """The rate of a step, from 0, as a share of the peak."""
        return (step + 1) / self.warmup_steps if step < self.warmup_steps else self._decay(step)

    def get_lr(self) -> list[Any]:
        return [group["initial_lr"] * self.factor(self.last_epoch) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "epoch_steps": self.epoch_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It follows the optimizer's state, whose rates are those of the schedule that was saved, and replaces them."""
        step, saved = state_dict["last_epoch"], state_dict.get("epoch_steps")
        self.last_epoch = round(step * self.epoch_steps / saved) if saved and self.epoch_steps else step
        self.base_lrs = [group["initial_lr"] for group in self.optimizer.param_groups]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def _decay(self, step: int) -> float:
        return ((step + 1) / self.warmup_steps) ** -0.5

    def _share_left(self, step: int, total: float) -> float:
        """Of the steps after the warm-up. A step past the end counts as the last."""
        return max(total - step, 1) / max(total - self.warmup_steps + 1, 1)


class InverseSqrtSchedule(Schedule):
    """After the warm-up, the rate falls as the inverse square root of the step."""


class LinearSchedule(Schedule):
    """After the warm-up, the rate falls in a line towards 0."""

    def _decay(self, step: int) -> float:
        return self._share_left(step, self.total_steps) if self.total_steps else super()._decay(step)


class CosineSchedule(Schedule):
    """After the warm-up, the rate falls along half a cosine towards 0."""

    def _decay(self, step: int) -> float:
        if self.total_steps is None:
            return super()._decay(step)
        return (1 - math.cos(math.pi * self._share_left(step, self.total_steps))) / 2


class ConstantSchedule(Schedule):
    """After the warm-up, the rate stays."""

    def _decay(self, step: int) -> float:
        return 1.0
