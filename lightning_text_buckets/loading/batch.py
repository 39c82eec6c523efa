"""What a training step receives."""

import copy
from collections.abc import Callable, ItemsView, KeysView, ValuesView
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

IGNORED_LABEL = -100


class RowFacts:
    """What a batch knows of its rows. It is no dataclass, so that Lightning neither casts nor moves its arrays.

    ``width`` is the padded width of a row, all fields added.
    """

    def __init__(self, numbers: NDArray[np.int64], lengths: dict[str, NDArray[np.int32]], width: int) -> None:
        self.numbers, self.lengths, self.width = numbers, lengths, width


@dataclass(eq=False, kw_only=True)
class Batch:
    """A model's inputs, and what is known about them.

    ``batch[key]`` and ``model(**batch)`` give exactly the inputs; the rest are attributes. Real rows
    come first, and filler, if any, follows them. A ``transform`` may set further attributes.

    It is a dataclass because DDP and Lightning's precision plugins rebuild a mapping without its attributes.

    Attributes:
        loss_scale: ``num_targets`` over the epoch's mean per batch. Multiply a mean loss by it, and every
            target weighs the same whichever batch it fell into.
        num_rows: Real rows.
        num_targets: Real rows for classification, their label tokens for seq2seq.
        references: For each real row of a seq2seq validation or test split, its references as raw text.
        corpus: For each real row of a ``Mix`` or ``NamedSets``, the name of its corpus.
        row_mask: True for real rows, false for filler.
    """

    # Plain values come first: `self.log` infers a batch size from the fields in order, and warns
    # of anything after the first tensor that has another size.
    loss_scale: float
    num_rows: int
    num_targets: int
    references: list[list[str]] | None = None
    corpus: list[str] | None = None
    _facts: RowFacts
    inputs: dict[str, Tensor]
    row_mask: Tensor

    # Were it iterable, `self.log` would look for the batch size among the keys.
    __iter__: ClassVar[None] = None

    @property
    def indices(self) -> Tensor:
        """The real rows' numbers in their split, from 0. Stays on the CPU."""
        return torch.from_numpy(self._facts.numbers)

    @property
    def lengths(self) -> dict[str, Tensor]:
        """For each field, every row's length before padding. Stays on the CPU."""
        return {name: torch.from_numpy(lengths).long() for name, lengths in self._facts.lengths.items()}

    def __getitem__(self, key: str) -> Tensor:
        return self.inputs[key]

    def __setitem__(self, key: str, value: Tensor) -> None:
        self.inputs[key] = value

    def __contains__(self, key: object) -> bool:
        return key in self.inputs

    def get(self, key: str, default: Tensor | None = None) -> Tensor | None:
        return self.inputs.get(key, default)

    def pop(self, key: str) -> Tensor:
        return self.inputs.pop(key)

    def keys(self) -> KeysView[str]:
        return self.inputs.keys()

    def values(self) -> ValuesView[Tensor]:
        return self.inputs.values()

    def items(self) -> ItemsView[str, Tensor]:
        return self.inputs.items()

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> "Batch":
        """Return a copy with the inputs, ``row_mask`` and added tensors on ``device``. Copies to CUDA do not block."""
        if non_blocking is None:
            non_blocking = torch.device(device).type == "cuda"
        return self._map(
            "to",
            lambda value: (
                value.to(device, non_blocking=non_blocking) if isinstance(value, Tensor) else value.to(device)
            ),
        )

    def pin_memory(self) -> "Batch":
        """Return a copy with the tensors that :meth:`to` moves in page-locked memory."""
        return self._map("pin_memory", lambda value: value.pin_memory())

    def _map(self, method: str, move: Callable[[Any], Any]) -> "Batch":
        """A copy in which ``move`` is applied to all that has ``method``, also inside lists, tuples and dicts."""

        def can_move(value: Any) -> bool:
            return callable(getattr(value, method, None))

        moved = copy.copy(self)
        moved.inputs, moved.row_mask = {key: move(tensor) for key, tensor in self.items()}, move(self.row_mask)
        for name in vars(self).keys() - Batch.__dataclass_fields__.keys():
            added = getattr(self, name)
            setattr(moved, name, tree_map(lambda leaf: move(leaf) if can_move(leaf) else leaf, added, is_leaf=can_move))
        return moved


def count_tokens(batch: Batch) -> tuple[int, int]:
    """The real tokens of a batch and all its tokens, found without waiting for its device."""
    real = sum(int(lengths[: batch.num_rows].sum()) for lengths in batch._facts.lengths.values())
    return real, len(batch.row_mask) * batch._facts.width
