"""Turns lengths into a plan: every rank's batches for one epoch. Needs NumPy alone."""

from .buckets import Buckets as Buckets
from .description import describe_policy as describe_policy, restore_policy as restore_policy
from .fields import RowTooLong as RowTooLong
from .fixed_size import FixedSize as FixedSize
from .max_tokens import MaxTokens as MaxTokens
from .measures import mate_repeat as mate_repeat, step_efficiency as step_efficiency, worst_batches as worst_batches
from .packed import Packed as Packed, PackedLayout as PackedLayout
from .plan import Plan as Plan, PlannedBatch as PlannedBatch
from .planner import Planner as Planner
from .policy import BatchingPolicy as BatchingPolicy
from .sorted_pool import SortedPool as SortedPool
