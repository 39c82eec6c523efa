"""Lets a task change the tokens of each row anew in every epoch, alike wherever and whenever the row is loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import ExampleTable

Row = Mapping[str, Array]


@dataclass(frozen=True)
class Augmentation:
    """A task's ``augment``, with the seed of the run."""

    change: Callable[[Row, np.random.Generator], Row]
    seed: int

    def apply(
        self, views: list[Row], labels: Mapping[str, int], table: ExampleTable, rows: Array, epochs: Array
    ) -> Array:
        """Change the rows of a batch in place, and return how many targets each then has.

        Args:
            views: For each row, the parts of the batch's arrays that hold its tokens.
            labels: For each key that holds labels, the first position that counts.
            table, rows: Where the rows come from.
            epochs: The epoch of each row.
        """
        targets = table.targets.take(rows).astype(np.int64)
        places = zip(epochs.tolist(), table.row_numbers(rows).tolist(), table.pieces(rows).tolist(), strict=True)
        for at, (row, (epoch, number, piece)) in enumerate(zip(views, places, strict=True)):
            entropy = np.random.SeedSequence(self.seed, spawn_key=(epoch, *divmod(number, 2**32), piece))
            changed = self.change({key: view.copy() for key, view in row.items()}, np.random.default_rng(entropy))
            for key, values in changed.items():
                if key not in row or np.shape(values) != row[key].shape:
                    shapes = {key: len(view) for key, view in row.items()}
                    raise ValueError(
                        f"augment may change values, but neither keys nor lengths, by which the batch was planned. "
                        f"It was given {shapes}, and returned {key!r} of shape {list(np.shape(values))}"
                    )
                row[key][:] = values
            if relabelled := labels.keys() & changed.keys():
                targets[at] = sum(np.count_nonzero(row[key][labels[key] :] != IGNORED_LABEL) for key in relabelled)
        return targets
