"""Objectives whose loss compares a model with the one that its training began from."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_text_buckets.core.objective import Network, Objective
from lightning_text_buckets.loading.batch import Batch


@dataclass(frozen=True)
class ReferenceObjective(Objective):
    """Needs one number of a reference model for each row, which ``net.reference_for(batch)`` gives its loss.

    The model measures every row before it trains, and so holds no second network.

    Args:
        reference: The name of the reference model. By default it is the model itself, as a new fit finds it.

    Attributes:
        loss_options: The fields that ``measure`` does not read, and whose change leaves its cached results good.
    """

    loss_options: ClassVar[tuple[str, ...]] = ()

    reference: str | None = None

    def measure(self, net: Network, batch: Batch) -> Tensor:
        """The number for each row, filler included."""
        raise NotImplementedError

    def digests(self, batch: Batch) -> NDArray[np.int64]:
        """For each real row, a digest of all that ``measure`` reads, which is the same in any batch."""
        raise NotImplementedError
