"""Finds a learning rate before training, and applies it."""

import math
import os
import warnings
from collections.abc import Callable
from typing import Literal

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.utilities import rank_zero_info

from lightning_text_buckets.arguments import flag, fraction, number_above, one_of, whole_number
from lightning_text_buckets.callbacks.curve import MIN_STEPS, RULES, Curve, Floats, NoSuggestion
from lightning_text_buckets.callbacks.curve_files import save_curve
from lightning_text_buckets.callbacks.rates import Rates
from lightning_text_buckets.callbacks.sweep import sweep
from lightning_text_buckets.callbacks.trial import why_unsupported
from lightning_text_buckets.datamodules.lightning_state import Callback

_SPACINGS: dict[str, Callable[[float, float, int], Floats]] = {"exponential": np.geomspace, "linear": np.linspace}


class LRFinder(Callback):
    """Before training, takes some steps at rising learning rates, undoes them, and trains at the rate it found.

    The rate stands for the peak of the schedule in the fastest parameter group. The other groups, and the rest of
    the schedule, keep their ratios to it. A resumed run keeps the rate in its checkpoint.

    Args:
        start_lr, end_lr: The first and the last rate of the sweep.
        num_steps: Optimizer steps in the sweep, whatever the length of an epoch or of the run.
        spacing: How the rate rises.
        smoothing: The width (standard deviation) of the smoothing window, as a share of ``num_steps``.
        divergence: The sweep ends once the loss is this many times its lowest. A NaN always ends it.
        accumulate_grad_batches: Batches in a step; by default the Trainer's.
        val_batches: If not 0, the curve is of the loss on this many validation batches after each step.
        rule: ``"valley"`` is where the loss has nearly stopped falling, but well before it diverges; ``"steepest"`` is
            where it falls fastest against the log rate; ``"minimum"`` is a tenth of the rate with the lowest loss.
        max_suggestion: An upper bound. Fine-tuning needs one, as a short sweep does not show forgetting.
        apply: If false, only report.
        dirpath: Where ``lr_finder.png`` and ``lr_finder.json`` go; by default ``trainer.log_dir``.

    Attributes:
        suggestion: The rate found. None until a sweep has run, or if its curve was flat or broken.
    """

    def __init__(
        self,
        *,
        start_lr: float = 1e-6,
        end_lr: float = 1.0,
        num_steps: int = 70,
        spacing: Literal["exponential", "linear"] = "exponential",
        smoothing: float = 0.03,
        divergence: float | None = 4.0,
        accumulate_grad_batches: int | None = None,
        val_batches: int = 0,
        rule: Literal["valley", "steepest", "minimum"] = "valley",
        max_suggestion: float | None = None,
        apply: bool = True,
        dirpath: str | os.PathLike[str] | None = None,
    ) -> None:
        start_lr = number_above("start_lr", start_lr, 0)
        self._schedule: list[float] = _SPACINGS[one_of("spacing", spacing, _SPACINGS)](
            start_lr, number_above("end_lr", end_lr, start_lr), whole_number("num_steps", num_steps, MIN_STEPS)
        ).tolist()
        self._window = fraction("smoothing", smoothing) * num_steps
        self._divergence = None if divergence is None else number_above("divergence", divergence, 1)
        if accumulate_grad_batches is not None:
            whole_number("accumulate_grad_batches", accumulate_grad_batches)
        self._accumulation = accumulate_grad_batches
        self._val_batches = whole_number("val_batches", val_batches, 0)
        self._rule = one_of("rule", rule, RULES)
        self._bound = math.inf if max_suggestion is None else number_above("max_suggestion", max_suggestion, 0)
        self._apply = flag("apply", apply)
        self._dirpath = None if dirpath is None else os.fspath(dirpath)
        self.suggestion: float | None = None

    # BudgetFinder runs in on_fit_start, so it comes first wherever it is in the list.
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.fast_dev_run or trainer.ckpt_path is not None:  # type: ignore[attr-defined]
            return
        if len(trainer.optimizers) != 1:
            raise ValueError(f"LRFinder needs a model with one optimizer, got {len(trainer.optimizers)}")
        if self._val_batches and not pl_module.automatic_optimization:
            raise ValueError(f"LRFinder's val_batches needs automatic optimization, got {self._val_batches}")
        rates = Rates(trainer.optimizers[0], [config.scheduler for config in trainer.lr_scheduler_configs])
        # A second fit() goes on with the same run, but with a new optimizer.
        if not trainer.global_step:
            self._find(trainer, rates)
        if self._apply and self.suggestion is not None:
            rates.rescale(self.suggestion)

    def _find(self, trainer: pl.Trainer, rates: Rates) -> None:
        self.suggestion = curve = None
        try:
            curve = self._sweep(trainer, rates)
            # Three digits, so that the rate as printed repeats the run.
            found = float(f"{curve.suggest(self._rule):.3g}")
            self.suggestion = min(found, self._bound)
            outcome = f"LRFinder suggests {self.suggestion:g} by the {self._rule} rule"
            outcome += f" (capped from {found:g})" if found > self._bound else ""
        except NoSuggestion as reason:
            outcome = f"LRFinder has no suggestion: {reason}"
        stem = f"{self._dirpath or trainer.log_dir or trainer.default_root_dir}/lr_finder"  # log_dir needs all ranks
        if not trainer.is_global_zero:
            return
        applied = self._apply and self.suggestion is not None
        message = f"{outcome}. Training {'uses it, not' if applied else 'keeps'} the configured {rates.configured:g}."
        if curve is not None:
            save_curve(
                stem, curve, rule=self._rule, suggestion=self.suggestion, configured=rates.configured, title=outcome
            )
            message += f" See {stem}.png"
        if self.suggestion is None:
            warnings.warn(message, stacklevel=2)
        else:
            rank_zero_info(message)

    def _sweep(self, trainer: pl.Trainer, rates: Rates) -> Curve:
        if reason := why_unsupported(trainer):
            raise NoSuggestion(reason)
        if not rates.configured:
            raise NoSuggestion("the optimizer has no learning rate to scale")
        rank_zero_info(f"LRFinder is trying up to {len(self._schedule)} learning rates.")
        return sweep(
            trainer,
            rates,
            self._schedule,
            window=self._window,
            divergence=self._divergence,
            accumulation=self._accumulation or trainer.accumulate_grad_batches,
            val_batches=self._val_batches,
        )
