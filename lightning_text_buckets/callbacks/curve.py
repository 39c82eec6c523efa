"""The curve of a range test, and the rules that read a learning rate from it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_STEPS = 10

# A fall counts if it is this many standard errors, and this share of the first loss.
_STANDARD_ERRORS = 4
_LEAST_FALL = 0.01

# A suggestion stays this many times below the rate at which the loss is halfway up again.
MARGIN = 6


class NoSuggestion(Exception):
    """Says why no rate can be suggested."""


@dataclass
class Curve:
    """The loss per target at each rate of a sweep.

    Attributes:
        window: The standard deviation of the smoothing window, in steps.
        targets: How many targets each loss is the mean of. A step counts in proportion to them.
    """

    window: float
    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)

    def add(self, rate: float, loss: float, targets: float) -> None:
        self.rates.append(rate)
        self.losses.append(loss)
        self.targets.append(targets)

    def smoothed(self) -> Floats:
        """The window is centred: a running average lags, and so shifts every suggestion to higher rates."""
        if not self.losses:
            return np.empty(0)
        return self._spread(np.multiply(self.losses, self.targets)) / self._spread(np.array(self.targets))

    def has_diverged(self, factor: float) -> bool:
        """Whether the loss has come to ``factor`` times its lowest."""
        smoothed = self.smoothed()
        lowest = smoothed.min()
        return len(smoothed) >= MIN_STEPS and bool(smoothed[-1] - lowest > (factor - 1) * abs(lowest))

    def suggest(self, rule: str) -> float:
        """Apply one of ``RULES``, unless the curve is too short or has no fall that stands out from its noise."""
        smoothed = self._readable()
        end = int(smoothed.argmin()) + 1
        if smoothed[0] - smoothed[end - 1] <= self._noise(end):
            raise NoSuggestion(f"the loss did not fall between the rates {self.rates[0]:.2g} and {self.rates[-1]:.2g}")
        return float(10 ** RULES[rule](np.log10(self.rates), smoothed))

    def highest_safe_rate(self) -> float:
        """``MARGIN`` times below the last rate at which the loss has not risen again. It need not have fallen."""
        smoothed = self._readable()
        ceiling = smoothed.min() + max((smoothed[0] - smoothed.min()) / 2, self._noise(len(smoothed)))
        return float(np.array(self.rates)[smoothed <= ceiling][-1] / MARGIN)

    def _readable(self) -> Floats:
        if len(self.losses) < MIN_STEPS:
            raise NoSuggestion(f"only {len(self.losses)} steps gave a finite loss, and {MIN_STEPS} are needed")
        return self.smoothed()

    def _noise(self, end: int) -> float:
        """The largest change of the smoothed loss, up to ``end``, that means nothing."""
        return max(_STANDARD_ERRORS * self._standard_error(end), _LEAST_FALL * abs(self.smoothed()[0]))

    def _kernel(self) -> Floats:
        reach = int(3 * self.window)
        return np.exp(-0.5 * (np.arange(-reach, reach + 1) / self.window) ** 2) if reach else np.ones(1)

    def _spread(self, values: Floats) -> Floats:
        kernel = self._kernel()
        return np.convolve(values, kernel)[len(kernel) // 2 :][: len(values)]

    def _standard_error(self, end: int) -> float:
        """The standard error of the difference of two smoothed losses, if the curve up to ``end`` were only noise."""
        # Second differences take out the trend. For Gaussian noise, their median size is 1.65 deviations.
        deviation = np.median(np.abs(np.diff(self.losses[: max(end, MIN_STEPS)], 2))) / 1.65
        kernel = self._kernel()
        at_an_end = kernel[len(kernel) // 2 :]
        return float(deviation * np.sqrt(2 * (at_an_end**2).sum()) / at_an_end.sum())


def _valley(log_rates: Floats, losses: Floats) -> float:
    """The first rate at which 90% of the fall is done, but at most a sixth of the last at which half of it is.

    The steepest point comes too early where a model first learns something easy, such as how common each label is.
    The cap is for a loss that rises again soon, where the first rate would be too near to divergence.
    """
    depths = (losses[0] - losses) / (losses[0] - losses.min())
    first, last = log_rates[depths >= 0.9][0], log_rates[depths >= 0.5][-1]
    return min(first, last - np.log10(MARGIN))


def _steepest(log_rates: Floats, losses: Floats) -> float:
    """Where the loss falls fastest against the logarithm of the rate, on its way to the lowest."""
    return log_rates[np.gradient(losses, log_rates)[: losses.argmin() + 1].argmin()]


def _minimum(log_rates: Floats, losses: Floats) -> float:
    """A tenth of the rate with the lowest loss."""
    return log_rates[losses.argmin()] - 1


RULES: dict[str, Callable[[Floats, Floats], float]] = {"valley": _valley, "steepest": _steepest, "minimum": _minimum}
