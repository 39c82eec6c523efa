"""The token budget of a policy that was given none."""

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .policy import BuiltInPolicy, RowKeys
from .prefixes import Prefixes

USUAL_BUDGET = 4096
_SMALLEST_BUDGET = 256
_WANTED_STEPS = 32  # in an epoch: a few epochs of fewer leave a pretrained model almost as it was

Policy = TypeVar("Policy")


def lacks_budget(policy: object) -> bool:
    """Whether it is a policy of ours with neither `max_tokens` nor `batch_size` to limit a batch."""
    is_unset = getattr(policy, "max_tokens", 0) is None and getattr(policy, "batch_size", None) is None
    return is_unset and isinstance(policy, BuiltInPolicy)


def budget_for_training(lengths: ArrayLike, world_size: int, keys: RowKeys | None = None) -> int:
    """The usual budget, halved until an epoch over rows of these lengths has enough steps.

    Tokens that rows share count once, and the budget keeps as much room again beside what a row shares.
    """
    shared = keys.sorted()[1].common if isinstance(keys, Prefixes) else np.zeros(1, int)
    tokens = int(np.sum(lengths, axis=0, dtype=np.int64).max() - shared.sum())
    wanted = max(tokens / (_WANTED_STEPS * world_size), 4 * shared.mean(), _SMALLEST_BUDGET)
    return min(2 ** int(math.log2(wanted)), USUAL_BUDGET)


def with_budget(policy: Policy, lengths: ArrayLike, budget: int = USUAL_BUDGET) -> Policy:
    """Give a policy that lacks a budget this one or, if the longest row needs more, as much as that needs."""
    if not lacks_budget(policy):
        return policy
    unset: Any = policy
    return replace(unset, max_tokens=max(budget, unset._cost_alone(int(np.max(lengths, initial=1)))))
