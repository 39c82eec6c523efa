"""The indices of many ranges at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def spans(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """`arange(start, start + length)` for each pair, end to end."""
    positions = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    positions += np.arange(len(positions))
    return positions
