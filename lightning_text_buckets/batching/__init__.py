"""Turns lengths into a plan: every rank's batches for one epoch. Needs NumPy alone."""

from .buckets import Buckets
from .description import describe_policy, restore_policy
from .fields import RowTooLong
from .fixed_size import FixedSize
from .max_tokens import MaxTokens
from .measures import mate_repeat, step_efficiency, worst_batches
from .plan import Plan, PlannedBatch
from .planner import Planner
from .policy import BatchingPolicy
from .sorted_pool import SortedPool

__all__ = [
    "BatchingPolicy",
    "Buckets",
    "FixedSize",
    "MaxTokens",
    "Plan",
    "PlannedBatch",
    "Planner",
    "RowTooLong",
    "SortedPool",
    "describe_policy",
    "mate_repeat",
    "restore_policy",
    "step_efficiency",
    "worst_batches",
]
