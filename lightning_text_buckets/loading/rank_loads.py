"""How many rows each rank of a stream should read, so that all need about as many steps for theirs.

Ranks that read different files meet rows of different lengths, and the files end at different times. A rank's load
is the part of ``buffer_size`` that it reads.
"""

from collections.abc import Sequence

import numpy as np

_ENOUGH, _WANTED = 0.9, 0.98  # of the ranks' steps, the share for which they have full batches
_LEAST_LOAD = 1e-3


def is_even(steps: Sequence[int]) -> bool:
    return sum(steps) / len(steps) + 1 >= _ENOUGH * max(steps)


def even_loads(loads: Sequence[float], steps: Sequence[int], dry: Sequence[bool], *, again: bool) -> tuple[float, ...]:
    """The loads for the next buffer or, with ``again``, for another try at this one.

    Args:
        loads, steps: What each rank has just read, and how many steps it needs for that.
        dry: Which ranks ran out of rows. For the next buffer they get other units, of which nothing is known.
    """
    at_full_load, is_dry = np.divide(steps, loads), np.array(dry)
    if not again and not is_dry.all():
        at_full_load[is_dry] = at_full_load[~is_dry].mean()
    most = np.sort(np.where(is_dry & again, steps, at_full_load))
    filled = np.cumsum(most) + most * np.arange(len(most))[::-1]  # if each in turn were the number of steps
    target = max(most[filled >= _WANTED * most * len(most)].max(), 1)
    return tuple((target / np.maximum(at_full_load, target)).round(3).clip(_LEAST_LOAD).tolist())
