"""Finds a learning rate before training, and applies it."""

import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.utilities import rank_zero_info

from lightning_text_buckets.callbacks.curve import MARGIN, MIN_STEPS, RULES, Curve, Floats, NoSuggestion
from lightning_text_buckets.callbacks.curve_files import save_curve
from lightning_text_buckets.callbacks.pretrained import fine_tuning_cap
from lightning_text_buckets.callbacks.rate_recorder import RateRecorder
from lightning_text_buckets.callbacks.rates import Rates, rates_of
from lightning_text_buckets.callbacks.sweep import sweep
from lightning_text_buckets.callbacks.trial import why_unsupported
from lightning_text_buckets.common.arguments import flag, fraction, number_above, one_of, whole_number

_SPACINGS: dict[str, Callable[[float, float, int], Floats]] = {"exponential": np.geomspace, "linear": np.linspace}

# Where num_steps is not given, the sweep takes this share of the run's steps, within these bounds.
_SHARE_OF_RUN = 0.25
_FEWEST_STEPS, _MOST_STEPS = 40, 70
_LOWEST_START, _HIGHEST_START = 1e-6, 1e-4


class LRFinder(RateRecorder):
    """Before training, takes some steps at rising learning rates, undoes them, and trains at the rate it found.

    The rate stands for the peak of the schedule in the fastest parameter group. The other groups, and the rest of
    the schedule, keep their ratios to it. A resumed run keeps the rate in its checkpoint. The model's hyperparameters
    and the loggers get the rate that is used.

    Args:
        start_lr, end_lr: The first and the last rate of the sweep. By default the first is 1e-6, and up to 1e-4 in a
            sweep that is shortened.
        num_steps: Optimizer steps in the sweep. By default a quarter of the run's, from 40 to 70; fewer for a
            pretrained model.
        spacing: How the rate rises.
        smoothing: The width (standard deviation) of the smoothing window, as a share of ``num_steps``.
        divergence: The sweep ends once the loss is this many times its lowest. A NaN always ends it.
        accumulate_grad_batches: Batches in a step; by default the Trainer's.
        val_batches: If not 0, the curve is of the loss on this many validation batches after each step.
        rule: ``"valley"`` is where the loss has nearly stopped falling, but well before it diverges; ``"steepest"`` is
            where it falls fastest against the log rate; ``"minimum"`` is a tenth of the rate with the lowest loss.
        max_suggestion: The cap on the suggestion. By default 1e-4 for pretrained weights and 1e-3 for LoRA, as a
            short sweep does not show forgetting; other models have none.
        apply: If false, only report.
        dirpath: Where ``lr_finder.png`` and ``lr_finder.json`` go; by default ``trainer.log_dir``.

    Attributes:
        suggestion: The rate found. None until a sweep has run, or if its curve was flat or broken.
        enabled: If set to false, the configured rate is only recorded.
    """

    def __init__(
        self,
        *,
        start_lr: float | None = None,
        end_lr: float = 1.0,
        num_steps: int | None = None,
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
        self._start_lr = None if start_lr is None else number_above("start_lr", start_lr, 0)
        self._end_lr = number_above("end_lr", end_lr, start_lr or _LOWEST_START)
        self._num_steps = None if num_steps is None else whole_number("num_steps", num_steps, MIN_STEPS)
        self._spaced = _SPACINGS[one_of("spacing", spacing, _SPACINGS)]
        self._smoothing = fraction("smoothing", smoothing)
        self._divergence = None if divergence is None else number_above("divergence", divergence, 1)
        if accumulate_grad_batches is not None:
            whole_number("accumulate_grad_batches", accumulate_grad_batches)
        self._accumulation = accumulate_grad_batches
        self._val_batches = whole_number("val_batches", val_batches, 0)
        self._rule = one_of("rule", rule, RULES)
        self._max_suggestion = None if max_suggestion is None else number_above("max_suggestion", max_suggestion, 0)
        self._apply = flag("apply", apply)
        self._dirpath = None if dirpath is None else os.fspath(dirpath)
        self._rate: float | None = None  # of the run so far
        self.suggestion: float | None = None
        self.enabled = True

    # BudgetFinder runs in on_fit_start, so it comes first wherever it is in the list.
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.enabled and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._set_rate(trainer)
        super().on_train_start(trainer, pl_module)

    def findings(self) -> dict[str, Any]:
        return super().findings() | {"suggestion": self.suggestion}

    def adopt(self, trainer: pl.Trainer, findings: dict[str, Any]) -> None:
        super().adopt(trainer, findings)
        self.suggestion = findings["suggestion"]

    def _set_rate(self, trainer: pl.Trainer) -> None:
        if trainer.global_step and trainer.ckpt_path is not None:
            self._rate = rates_of(trainer)[0].configured if len(trainer.optimizers) == 1 else None
            return
        if len(trainer.optimizers) != 1:
            raise ValueError(
                f"LRFinder needs a model with one optimizer, got {len(trainer.optimizers)}. Set the rates yourself."
            )
        if self._val_batches and not trainer.lightning_module.automatic_optimization:
            raise ValueError(f"LRFinder's val_batches needs automatic optimization, got {self._val_batches}")
        (rates,) = rates_of(trainer)
        # A second fit() goes on with the same run, but with a new optimizer.
        if not trainer.global_step:
            self._find(trainer, rates)
            self._rate = self.suggestion
        if self._apply and self._rate:
            rates.rescale(self._rate)

    def _find(self, trainer: pl.Trainer, rates: Rates) -> None:
        self.suggestion = curve = None
        model_cap = fine_tuning_cap(trainer.lightning_module, rates)
        cap = self._max_suggestion or model_cap
        # The best rate for fine-tuning is nearly always the cap, so the sweep only has to show that the cap is safe.
        checks_cap = self._rule == "valley" and cap <= model_cap < math.inf

        def read(curve: Curve) -> float:
            # Three digits, so that the rate as printed repeats the run.
            return float(f"{curve.highest_safe_rate() if checks_cap else curve.suggest(self._rule):.3g}")

        def is_done(curve: Curve) -> bool:
            with suppress(NoSuggestion):
                if read(curve) >= cap:  # further steps can only move a reading to higher rates
                    return True
            return self._divergence is not None and curve.has_diverged(self._divergence)

        try:
            if not rates.configured:
                raise NoSuggestion("the optimizer has no learning rate to scale")
            schedule, window = self._plan(trainer, cap if checks_cap else None)
            curve = self._sweep(trainer, rates, schedule, window, is_done) if schedule else Curve(window)
            self.suggestion = min(read(curve), cap) if schedule else cap
            reason = f"by the {self._rule} rule"
            if self.suggestion == cap:
                reason = "as the cap for a pretrained model" if self._max_suggestion is None else "as its cap"
            outcome = f"LRFinder suggests {self.suggestion:g} {reason}, after {len(curve.rates)} steps"
        except NoSuggestion as error:
            outcome = f"LRFinder has no suggestion: {error}"
            if checks_cap and (curve is None or cap < rates.configured):
                self.suggestion, outcome = cap, f"LRFinder suggests the cap, {cap:g}, unchecked: {error}"
        self._report(trainer, outcome, curve, rates.configured)

    def _plan(self, trainer: pl.Trainer, cap: float | None) -> tuple[list[float], float]:
        """The rates to try, and the smoothing window in steps. A run that cannot afford to check ``cap`` gets none."""
        start, end, steps = self._start_lr or _LOWEST_START, self._end_lr, self._num_steps
        if steps is not None:
            return self._spaced(start, end, steps).tolist(), self._smoothing * steps
        run = trainer.estimated_stepping_batches  # -1 or infinite where no end is known
        affordable = int(_SHARE_OF_RUN * run) if 0 <= run < math.inf else _MOST_STEPS
        if cap is not None and start < MARGIN * cap:
            steps = min(affordable, _MOST_STEPS // 2) if affordable >= MIN_STEPS else 0
            return self._spaced(start, min(end, MARGIN * cap), steps).tolist(), self._smoothing * steps
        # A shorter sweep drops the lowest rates, at which little happens. A steeper one would suggest too high a rate.
        steps = min(max(affordable, _FEWEST_STEPS), _MOST_STEPS)
        if self._start_lr is None:
            start = min(np.geomspace(start, end, _MOST_STEPS)[-steps], _HIGHEST_START)
        return self._spaced(start, end, steps).tolist(), self._smoothing * _MOST_STEPS

    def _sweep(
        self, trainer: pl.Trainer, rates: Rates, schedule: list[float], window: float, is_done: Callable[[Curve], bool]
    ) -> Curve:
        if reason := why_unsupported(trainer):
            raise NoSuggestion(reason)
        rank_zero_info(f"LRFinder is trying up to {len(schedule)} learning rates.")
        return sweep(
            trainer,
            rates,
            schedule,
            window=window,
            is_done=is_done,
            accumulation=self._accumulation or trainer.accumulate_grad_batches,
            val_batches=self._val_batches,
        )

    def _report(self, trainer: pl.Trainer, outcome: str, curve: Curve | None, configured: float) -> None:
        stem = f"{self._dirpath or trainer.log_dir or trainer.default_root_dir}/lr_finder"  # log_dir needs all ranks
        if not trainer.is_global_zero:
            return
        applied = self._apply and self.suggestion is not None
        message = f"{outcome}. Training {'uses it, not' if applied else 'keeps'} the configured {configured:g}."
        if curve is not None:
            save_curve(stem, curve, rule=self._rule, suggestion=self.suggestion, configured=configured, title=outcome)
            message += f" See {stem}.png"
        if self.suggestion is None:
            warnings.warn(message, stacklevel=2)
        else:
            rank_zero_info(message)
