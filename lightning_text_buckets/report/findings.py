"""The figures of a report."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from lightning_text_buckets.batching import BatchingPolicy
from lightning_text_buckets.batching.no_repeats import NoRepeats

_WORTH_SHARING = 0.1


@dataclass(frozen=True)
class FieldSummary:
    """One field.

    Attributes:
        histogram: How many training rows have each length, from 0, before any cut.
        unknown: For each split, the share of its tokens that are unknown. Empty if the tokenizer has no such token.
    """

    histogram: list[int]
    unknown: dict[str, float]

    def length_at(self, share: float) -> int:
        """The least length that ``share`` of the rows do not exceed: 0.5 gives the median."""
        reached = np.cumsum(self.histogram)
        return int(np.searchsorted(reached, max(share * reached[-1], 1)))


@dataclass(frozen=True)
class PolicySummary:
    """One policy's first epoch.

    Attributes:
        step_efficiency: The share of real tokens among all that the ranks compute on or wait for.
        mate_repeat: The share of pairs of rows in one batch that meet again in the next epoch.
        largest_batch: The padded tokens of the largest batch, all fields added.
        distinct_shapes: The number of different shapes of batch, on the rank that meets most.
        shared: The share of the rows' tokens that is not computed, since rows share prefixes. None if they may not.
    """

    policy: BatchingPolicy
    steps: int
    step_efficiency: float
    mate_repeat: float
    largest_batch: int
    distinct_shapes: int
    shared: float | None = None

    @property
    def name(self) -> str:
        """The policy as one would write it, without the options that have their defaults."""
        policy: Any = self.policy
        options = [each for each in fields(policy) if each.repr] if is_dataclass(policy) else []
        values = ((each.name, getattr(policy, each.name), each.default) for each in options)
        shown = ", ".join(f"{name}={value!r:.40}" for name, value, default in values if repr(value) != repr(default))
        return f"{type(policy).__name__}({shown})"


@dataclass(frozen=True, repr=False)
class Findings:
    """A training split under several policies.

    Attributes:
        rows: The rows of an epoch.
        dropped, truncated: Counts of training rows, by reason.
        policies: The DataModule's policy first, and last random batches that take as many steps.
        tokens_lost: The tokens that are cut off, or dropped with a row over the limit.
        shareable: If the DataModule's policy shares no prefixes, about what share of the tokens that would save.
    """

    rows: int
    world_size: int
    dropped: dict[str, int]
    truncated: dict[str, int]
    fields: dict[str, FieldSummary]
    policies: list[PolicySummary]
    tokens_lost: int = 0
    shareable: float = 0.0

    @property
    def saving(self) -> str:
        """In words, how the DataModule's policy compares with random batches, and what shared prefixes save."""
        return describe_saving(self.policies[0], self.policies[-1], self.shareable)


def describe_saving(chosen: PolicySummary, random: PolicySummary, shareable: float) -> str:
    if isinstance(chosen.policy, NoRepeats):
        return "Rows are drawn at random. Their texts are then grouped or packed, so a step's padding is not computed."
    ratio = chosen.step_efficiency / random.step_efficiency if random.step_efficiency else 1.0
    ratio /= 1 - (chosen.shared or 0)
    waste = f"Padding and waiting take {1 - chosen.step_efficiency:.1%} of each step"
    against = f"against {1 - random.step_efficiency:.1%} with random batches"
    ending = f", which compute on {ratio:.1f} times as many tokens." if ratio >= 1.05 else "."
    return f"{waste}, {against}{ending}{_describe_sharing(chosen.shared, shareable)}"


def _describe_sharing(shared: float | None, shareable: float) -> str:
    if shared is not None:
        reason = " Rows share only a common beginning that is not learned, such as a prompt's." if shared < 0.01 else ""
        return f" Shared prefixes save {shared:.0%} of the tokens.{reason}"
    if shareable < _WORTH_SHARING:
        return ""
    option = "batching=shared_prefixes, or Packed(share_prefixes=True),"
    return f" Rows begin alike, so {option} would save about {shareable:.0%} of the tokens."
