"""Which rows are fit to train on."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from lightning_text_buckets.batching.arguments import whole_number
from lightning_text_buckets.corpus import CorpusError
from lightning_text_buckets.datamodules.store import FieldLengths
from lightning_text_buckets.loading.examples import Array

Overlong = Literal["truncate", "drop", "error"]

DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class Limits:
    """Limits on each field's length, special tokens included. Evaluation only ever truncates."""

    min_length: dict[str, int]
    max_length: dict[str, int | None]
    overlong: Overlong
    max_length_ratio: float | None = None
    drop_empty: bool = False

    def __post_init__(self) -> None:
        for field, shortest in self.min_length.items():
            self.min_length[field] = whole_number("min_length", shortest, 0)
            if (longest := self.max_length[field]) is not None:
                self.max_length[field] = whole_number("max_length", longest, max(shortest, 1))
        if self.overlong not in get_args(Overlong):
            raise ValueError(f"overlong must be one of {get_args(Overlong)}, got {self.overlong!r}")
        ratio = self.max_length_ratio
        if ratio is not None and not (isinstance(ratio, int | float) and ratio >= 1):
            raise ValueError(f"max_length_ratio must be a number of at least 1, got {ratio!r}")

    def filter(
        self, fields: Mapping[str, FieldLengths], keep: Array, locate: Callable[[int], str]
    ) -> tuple[Array, Counter[str]]:
        """Narrow the mask ``keep``. Each row dropped is counted once, under the first reason that it meets."""
        dropped = Counter[str]()
        for reason, unfit in self._reasons(fields):
            dropped[f"dropped for {reason}"] = int(np.count_nonzero(keep & unfit))
            keep = keep & ~unfit
        if self.overlong == "error":
            for name, field in fields.items():
                if (overlong := np.flatnonzero(keep & field.truncated)).size:
                    raise CorpusError(
                        f"{locate(int(overlong[0]))}: the {name} has {field.full[overlong[0]]} tokens, over "
                        f"max_length={self.max_length[name]}. Raise that, or pass overlong='truncate' or 'drop'"
                    )
        return keep, +dropped

    def count_truncated(self, fields: Mapping[str, FieldLengths], keep: Array) -> Counter[str]:
        return +Counter(
            {
                f"with the {name} truncated to {self.max_length[name]} tokens": int(np.sum(keep & field.truncated))
                for name, field in fields.items()
            }
        )

    def _reasons(self, fields: Mapping[str, FieldLengths]) -> list[tuple[str, Array]]:
        reasons = []
        if self.drop_empty:
            reasons += [(f"an empty {name}", fields[name].empty) for name in ("source", "target")]
        for name, field in fields.items():
            if shortest := self.min_length[name]:
                reasons.append((f"a {name} under min_length={shortest}", field.full < shortest))
            if self.overlong == "drop":
                reasons.append((f"a {name} over max_length={self.max_length[name]}", field.truncated))
        if (ratio := self.max_length_ratio) is not None:
            source, target = fields["source"].full, fields["target"].full
            lopsided = np.maximum(source, target) > float(ratio) * np.minimum(source, target)
            reasons.append((f"lengths beyond max_length_ratio={ratio}", lopsided))
        return reasons
