"""What a training step receives."""

import copy
from collections.abc import Callable, ItemsView, KeysView, ValuesView
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_text_buckets.loading import host

IGNORED_LABEL = -100
NO_WORD = -1

# The line and the column of some tokens, as ``mask.nonzero(as_tuple=True)`` gives them.
Places = tuple[Tensor, Tensor]


class LabelPlaces(NamedTuple):
    """For each label of a batch: its place, the place of the logits that predict it, and its value."""

    of_labels: Places
    of_logits: Places
    ids: Tensor


class Usage:
    """What has been taken from a batch, or from any copy of it.

    Attributes:
        scale, weights: Whether ``loss_scale`` and ``weights`` have been read, as ``reduce`` reads both.
        prompts: Whether ``prompts`` have been read.
        reduced: What ``reduce`` last gave.
    """

    def __init__(self) -> None:
        self.scale = self.weights = self.prompts = False
        self.reduced: Tensor | None = None


class RowFacts:
    """What a batch knows of its rows. It is no dataclass, so that Lightning neither casts nor moves its arrays.

    Attributes:
        places: The tokens of all fields, with padding and filler.
        weight: The weights of all real targets, added up.
        divisor: The weight, or 1 if it is 0. As an array, it is an input to ``torch.compile``.
        extras: The real rows' values exactly as they were read, where a tensor would round them.
        causal: Whether each label is predicted from the place before it.
        rows_are_targets: Whether each real row adds one term to the loss, however many labels it has.
        shared: The tokens that rows take from other rows, and that are not computed again.
        computed: The real tokens and all tokens of the step, where it has laid out the rows anew.
    """

    def __init__(
        self,
        numbers: NDArray[np.int64],
        lengths: dict[str, NDArray[np.int32]],
        places: int,
        weight: float,
        extras: dict[Any, list[Any]],
        causal: bool,
        rows_are_targets: bool = False,
    ) -> None:
        self.numbers, self.lengths, self.places, self.extras = numbers, lengths, places, extras
        self.causal, self.weight, self.rows_are_targets = causal, weight, rows_are_targets
        self.divisor = np.array(weight or 1, np.float32)
        self.usage, self.shared = Usage(), 0
        self.computed: tuple[int, int] | None = None


class SideTensors:
    """What a batch has beside its inputs. It is no dataclass, so that Lightning casts none of it to half precision.

    Attributes:
        tensors: What the batch's own methods need.
        declared: The task's keys that the model does not get.
    """

    def __init__(self, tensors: dict[str, Any], declared: dict[str, Any] | None = None) -> None:
        self.tensors, self.declared = tensors, declared or {}


class LossScale:
    """A float, and its value as an array for ``torch.compile``, which would compile again for each value of a float."""

    def __init__(self, value: float) -> None:
        self.value, self.array = value, np.array(float(value), np.float32)


@dataclass(eq=False, kw_only=True, repr=False)
class Batch:
    """A model's inputs, and what is known about them.

    ``batch[key]`` and ``model(**batch)`` give exactly the inputs; the rest are attributes. Real rows
    come first, and filler, if any, follows them. A ``transform`` may set further attributes.

    It is a dataclass because DDP and Lightning's precision plugins rebuild a mapping without its attributes.

    Attributes:
        split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        num_rows: Real rows.
        num_targets: The terms of the loss: rows for classification, words for tagging, and otherwise label tokens.
        corpus: For each real row of a ``Mix`` or ``NamedSets``, the name of its corpus.
        row_mask: True for real rows, false for filler.
        extras: For each column of ``extras=``, a tensor of numbers, filler included, or else a list for the real rows.
    """

    # Plain values come first: `self.log` infers a batch size from the fields in order, and warns
    # of anything after the first tensor that has another size.
    _scale: LossScale
    split: str
    num_rows: int
    num_targets: int
    corpus: list[str] | None = None
    _facts: RowFacts
    _side: SideTensors
    extras: dict[Any, Any]
    inputs: dict[str, Tensor]
    row_mask: Tensor

    # Were it iterable, `self.log` would look for the batch size among the keys.
    __iter__: ClassVar[None] = None

    @property
    def loss_scale(self) -> float:
        """``total_weight`` over the epoch's mean per batch. A mean loss times it gives every target its own weight.

        Under a Trainer, a mean loss is multiplied by it unless the step has read it.
        """
        self._facts.usage.scale = True  # it is no field, since whatever copies a dataclass reads those
        return cast(float, torch.from_numpy(self._scale.array)) if torch.compiler.is_compiling() else self._scale.value

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._scale = LossScale(value)

    @property
    def packed(self) -> bool:
        """Whether rows lie end to end, as they do under ``Packed``."""
        return False

    @property
    def indices(self) -> Tensor:
        """The real rows' numbers in their split, from 0. Stays on the CPU."""
        return torch.from_numpy(self._facts.numbers)

    @property
    def lengths(self) -> dict[str, Tensor]:
        """For each field, every row's length before padding. Stays on the CPU."""
        return {name: torch.from_numpy(lengths).long() for name, lengths in self._facts.lengths.items()}

    @property
    def weights(self) -> Tensor:
        """Each row's weight: its column's times its class's, or the mean of its tags'. It is 0 for filler."""
        self._facts.usage.weights = True
        return self._side.tensors["weights"] if "weights" in self._side.tensors else self.row_mask.float()

    @property
    def total_weight(self) -> float:
        """The weights of all real targets, added up. Without weights, it is ``num_targets``."""
        return self._facts.weight

    @property
    def side(self) -> dict[str, Any]:
        """The task's keys that are no inputs of the model, such as ``word_ids``."""
        return self._side.declared

    def side_by_row(self) -> dict[str, Any]:
        """``side``, with a line for each row in the values for each token, which in a padded batch they have."""
        return self.side

    @property
    def references(self) -> list[list[str]] | None:
        """For each real row of a validation or test split in which a model generates, its references as raw text."""
        return self.side.get("references")

    @references.setter
    def references(self, value: list[list[str]] | None) -> None:
        self._side = SideTensors(self._side.tensors, self.side | {"references": value})

    @property
    def prompts(self) -> dict[str, Tensor] | None:
        """In a causal language model's validation and test, the inputs to generate from, padded on the left."""
        self._facts.usage.prompts = True
        return self.side.get("prompts")

    @prompts.setter
    def prompts(self, value: dict[str, Tensor] | None) -> None:
        self._side = SideTensors(self._side.tensors, self.side | {"prompts": value})

    @property
    def word_ids(self) -> Tensor | None:
        """In token classification, the number in its sentence of each token's word, or -1 where it has none."""
        return self.side.get("word_ids")

    def reduce(self, losses: Tensor, labels: str = "labels") -> Tensor:
        """Turn unreduced losses into the scalar to step on: filler is left out, and weights and scale are applied.

        Example::

            return batch.reduce(F.cross_entropy(self(**batch), batch["labels"], reduction="none"))

        Args:
            losses: One for each row, which is the mean over its labels; or one for each label, flat or not.
                A causal language model's may lack the first of each sequence, which nothing predicts.
            labels: The key of the labels, in a task that has several.
        """
        loss = self.weighted_sum(losses, labels) * (self.loss_scale / torch.from_numpy(self._facts.divisor))
        self._facts.usage.reduced = loss.detach()
        return loss

    def weighted_sum(self, losses: Tensor, labels: str = "labels") -> Tensor:
        """The loss of every real target times its weight, added up in at least single precision."""
        losses, weights = self._with_weights(widened(losses), labels)
        return (torch.where(weights > 0, losses, 0) * weights).sum()

    def label_places(self, key: str = "labels") -> LabelPlaces:
        """Where the labels of tokens are, found without waiting for the device as ``labels != -100`` would."""
        labels = (self.side | self.inputs)[key]
        lines, columns, before = _find_labels(labels, int(self._facts.causal))
        return LabelPlaces((lines, columns), (lines, before), labels[lines, columns])

    def label_weights(self, key: str = "labels") -> Tensor:
        """In the shape of the labels of tokens, what ``weighted_sum`` multiplies each one's loss by."""
        labels = (self.side | self.inputs)[key]
        return self._by_label(labels, labels, key)[1]

    def _with_weights(self, losses: Tensor, key: str) -> tuple[Tensor, Tensor]:
        """The losses, and the weight of each."""
        labels, weights = self.inputs.get(key, self.side.get(key)), self.weights
        if losses.shape == weights.shape and self._facts.rows_are_targets:
            return losses, weights
        if labels is not None and labels.ndim == 2 and not labels.is_floating_point():
            return self._by_label(losses, labels, key)
        if losses.ndim and losses.numel() in (len(weights), len(weights) if labels is None else labels.numel()):
            return losses.reshape(len(weights), -1).mean(1), weights
        raise _wrong_shape(losses, len(weights), labels)

    def _by_label(self, losses: Tensor, labels: Tensor, key: str) -> tuple[Tensor, Tensor]:
        """The loss and the weight at each place, where labels are tokens."""
        weights, counted = self._at_each_label(self.weights, key).expand(labels.shape), labels != IGNORED_LABEL
        if losses.ndim == 1 and len(losses) == len(self.row_mask) != labels.numel():
            losses = self._at_each_label(losses, key).expand(labels.shape)[:, int(self._facts.causal) :]
        elif self._facts.causal and losses.numel() == labels.numel():
            # A loss may stand at its label's place or at the one before, so the labels cannot say which ones count.
            return losses.reshape(labels.shape), weights
        elif (by_class := self.side.get("class_weights")) is not None:
            weights = self._at_each_label(self.side["row_weights"] * self.row_mask, key) * by_class[labels.clamp(min=0)]
        if self._facts.causal:
            weights, counted = weights[:, 1:], counted[:, 1:]
        if not losses.ndim or losses.numel() != weights.numel():
            raise _wrong_shape(losses, len(self.row_mask), labels)
        return losses.reshape(weights.shape), weights * counted

    def _at_each_label(self, by_row: Tensor, key: str) -> Tensor:
        return by_row[:, None]

    @property
    def segment_ids(self) -> Tensor:
        """For each place of ``input_ids``, the number of its row in the batch, from 1; or 0 for padding."""
        mask = self["attention_mask"]
        return mask * torch.arange(1, len(mask) + 1, device=mask.device)[:, None]

    def block_mask(self, causal: bool = False, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """What to add to attention scores so that a row sees only itself: ``[sequences, 1, width, width]``."""
        return attention_bias(self.segment_ids, self.segment_ids, causal, dtype)

    def unpack(self, values: Tensor) -> Tensor:
        """Values for each place of ``input_ids`` as ``[rows, positions, ...]``, which in a padded batch they are."""
        return values

    def __repr__(self) -> str:
        filler = f" + {count} filler" if (count := len(self.row_mask) - self.num_rows) else ""
        shapes = [f"{key}={list(value.shape)}" for key, value in self.items() if hasattr(value, "shape")]
        parts = [
            self.split,
            f"{self.num_rows}{' packed' * self.packed} rows{filler}",
            *shapes,
            f"loss_scale={self._scale.value:.3g}",
        ]
        return f"Batch({', '.join(parts + [f'extras={list(self.extras)}'] * bool(self.extras))})"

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
        """Return a copy with all its tensors, but for those of ``indices`` and ``lengths``, on ``device``."""
        if non_blocking is None:  # copies to CUDA need not block
            non_blocking = torch.device(device).type == "cuda"
        return self._map(
            "to",
            lambda value: host.moved(value, device, non_blocking) if isinstance(value, Tensor) else value.to(device),
        )

    def pin_memory(self) -> "Batch":
        """Return a copy with the tensors that :meth:`to` moves in page-locked memory."""
        return self._map("pin_memory", lambda value: value.pin_memory())

    def _map(self, method: str, move: Callable[[Any], Any]) -> "Batch":
        """A copy in which ``move`` is applied to all that has ``method``, also inside lists, tuples and dicts."""

        def can_move(value: Any) -> bool:
            return callable(getattr(value, method, None))

        moved = copy.copy(self)
        moved.inputs, moved.row_mask = (
            {key: move(each) if can_move(each) else each for key, each in self.items()},
            move(self.row_mask),
        )
        moved.extras = {name: move(value) if can_move(value) else value for name, value in self.extras.items()}
        tensors = tree_map(move, self._side.tensors) if self._side.tensors else {}
        declared = {key: tree_map(move, each) for key, each in self.side.items() if isinstance(each, Tensor | dict)}
        moved._side = SideTensors(tensors, self.side | declared)
        for name in vars(self).keys() - {each.name for each in fields(self)}:
            added = getattr(self, name)
            setattr(moved, name, tree_map(lambda leaf: move(leaf) if can_move(leaf) else leaf, added, is_leaf=can_move))
        return moved


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_labels(labels: Tensor, shift: int) -> tuple[Tensor, ...]:
    """It is not done while collating, since a transform may change the labels."""
    lines, columns = np.nonzero(host.on_host(labels)[:, shift:] != IGNORED_LABEL)
    return host.to_device(np.stack([lines, columns + shift, columns]), labels.device).unbind()


def attention_bias(queries: Tensor, keys: Tensor, causal: bool, dtype: torch.dtype) -> Tensor:
    """0 where the segment ids agree, and the lowest number elsewhere."""
    allowed = queries[:, None, :, None] == keys[:, None, None, :]
    return as_bias(allowed.tril() if causal else allowed, dtype)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as what is added to attention scores. Eager attention would misread truth values."""
    return torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)


def widened(losses: Tensor) -> Tensor:
    """In float32 at least. A batch's summed loss passes 65,504, the largest float16, at some thousand tokens."""
    return losses.to(torch.promote_types(losses.dtype, torch.float32))


def _wrong_shape(losses: Tensor, rows: int, labels: Tensor | None) -> ValueError:
    shapes = f"[{rows}]" + ("" if labels is None or labels.ndim < 2 else f" or {list(labels.shape)}")
    return ValueError(f"reduce takes losses of shape {shapes}, from reduction='none', got {list(losses.shape)}")


def usage_of(batch: Batch) -> Usage:
    return batch._facts.usage


def unnoticed_scale(batch: Batch) -> float:
    """``loss_scale``, without counting as a use of it."""
    return batch._scale.value


def has_weights(batch: Batch) -> bool:
    """Whether the rows have weights of their own or of their classes."""
    return "weights" in batch._side.tensors


def count_tokens(batch: Batch) -> tuple[int, int]:
    """The real tokens that a batch computes and all its tokens, found without waiting for its device."""
    real = sum(int(lengths[: batch.num_rows].sum()) for lengths in batch._facts.lengths.values())
    return batch._facts.computed or (real - batch._facts.shared, batch._facts.places)


def note_computed(batch: Batch, real: int, places: int) -> None:
    """Tell ``count_tokens`` what a step computes on, where that is not the batch as it was padded."""
    batch._facts.computed = real, places


def exact_extras(batch: Batch) -> dict[Any, list[Any]]:
    """The real rows' extras as their file has them, to write beside predictions."""
    return batch._facts.extras
