"""Reads the examples of a user's dataset, so that its random augmentation is the same wherever it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_text_buckets.loading.generators import seed_generators


@dataclass(frozen=True)
class Examples:
    """A map-style dataset as one split. Its methods seed the global generators, so call them in `kept_generators`."""

    dataset: Any
    split: str
    seed: int

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, row: int) -> str:
        """How an error names an example."""
        return f"{self.split}[{row}]"

    def read(self, row: int, epoch: int) -> Any:
        self.seed_generators(epoch, row)
        with noting(f"reading {self.name(row)}"):
            return self.dataset[row]

    def seed_generators(self, epoch: int, key: int | list[int]) -> None:
        """Seed Python's, NumPy's and torch's for a row, or for a batch's rows. A GPU's generator is left alone."""
        seed_generators(f"{self.seed} {self.split} {epoch} {key}")


@contextmanager
def noting(activity: str) -> Iterator[None]:
    """Let an error of the user's code keep its type, and say in a note what it was raised for."""
    try:
        yield
    except StopIteration as error:  # which would pass for the end of the epoch
        raise RuntimeError(f"StopIteration was raised while {activity}").with_traceback(error.__traceback__) from None
    except Exception as error:
        vars(error).setdefault("__notes__", []).append(f"This was raised while {activity}.")
        raise
