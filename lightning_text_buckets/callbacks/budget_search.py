"""The search for the largest budget that fits."""

from collections.abc import Callable
from enum import Enum, auto

# The search ends when the budgets that fit and that do not are within this share of each other.
PRECISION = 1 / 32


class Verdict(Enum):
    ROW_TOO_LONG = auto()
    FITS = auto()
    OUT_OF_MEMORY = auto()


def largest_budget(attempt: Callable[[int], Verdict], start: int, limit: int, headroom: float) -> int | None:
    """Double ``start`` until memory runs out, bisect, and keep ``headroom`` free. None if no budget fits.

    Whatever is returned has been tried, since memory need not rise steadily with the budget.
    """
    low, high, best = 0, limit + 1, None
    budget = min(start, limit)
    while True:
        verdict = attempt(budget)
        if verdict is Verdict.OUT_OF_MEMORY:
            high = budget
        else:
            low, best = budget, budget if verdict is Verdict.FITS else best
        if high > limit:
            if low == limit:
                return best
            budget = min(2 * low, limit)
        elif high - low > max(1, PRECISION * (best or 0)):
            budget = (low + high) // 2
        else:
            break
    if best is None:
        return None
    roomy = max(int(best * (1 - headroom)), 1)
    return roomy if roomy < best and attempt(roomy) is Verdict.FITS else best
