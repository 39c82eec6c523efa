"""A batch whose inputs a user's collate function has made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch

_UNKNOWN_PLACES = "Only the collate function knows where it has put each row, so let it return that as an input"


@dataclass(eq=False, kw_only=True, repr=False)
class DatasetBatch(Batch):
    """Its inputs may have any names and any padding, so it weighs each row by the targets that it was said to have."""

    def _with_weights(self, losses: Tensor, key: str) -> tuple[Tensor, Tensor]:
        rows, targets = len(self.row_mask), self._side.tensors.get("targets")
        labels: Any = self.inputs.get(key)
        if self.packed and losses.ndim > 0 and losses.numel() != rows:
            return losses, self._counted_labels(losses, labels)
        fits_labels = isinstance(labels, Tensor) and labels.shape[:1] == (rows,) and labels.numel() == losses.numel()
        by_row = losses.ndim > 0 and losses.numel() == rows
        is_flat = losses.ndim == 1 and len(losses) % rows == 0
        by_label = losses.ndim > 0 and (fits_labels or (targets is not None and (is_flat or len(losses) == rows)))
        if not (by_row or by_label):
            raise ValueError(
                f"reduce takes losses from reduction='none': [{rows}] or, where the batch has labels of that shape or "
                f"the DataModule has targets=, [{rows}, ...]; got {list(losses.shape)}"
            )
        losses = losses.reshape(rows, -1)
        counted = self.row_mask[:, None].expand(losses.shape)
        if fits_labels and not by_row and not labels.is_floating_point():
            counted = counted & (labels.reshape(losses.shape).long() != IGNORED_LABEL)
        if targets is None:
            return losses, counted.to(losses.dtype) / counted.sum(1, keepdim=True).clamp(min=1)
        return losses, counted * targets[:, None] if by_row else counted

    def _counted_labels(self, losses: Tensor, labels: Any) -> Tensor:
        """A packed batch has either real rows alone or filler alone, so it need not know each label's row."""
        if "targets" not in self._side.tensors:
            raise ValueError("reduce takes a packed batch's loss for each label only if the DataModule has targets=")
        counted = self.row_mask[0]
        if isinstance(labels, Tensor) and labels.numel() == losses.numel() and not labels.is_floating_point():
            counted = counted & (labels.reshape(losses.shape) != IGNORED_LABEL)
        return counted

    def _map(self, method: str, move: Callable[[Any], Any]) -> Batch:
        """Inputs may also hold their tensors in lists, tuples and dicts."""

        def can_move(value: Any) -> bool:
            return callable(getattr(value, method, None))

        moved = super()._map(method, move)
        for key, value in self.items():
            if not can_move(value):
                moved[key] = tree_map(lambda leaf: move(leaf) if can_move(leaf) else leaf, value, is_leaf=can_move)
        return moved


class PackedDatasetBatch(DatasetBatch):
    """A batch whose rows the collate function has laid end to end."""

    @property
    def packed(self) -> bool:
        return True

    @property
    def segment_ids(self) -> Tensor:
        raise AttributeError(_UNKNOWN_PLACES)

    def unpack(self, values: Tensor) -> Tensor:
        raise ValueError(_UNKNOWN_PLACES)
