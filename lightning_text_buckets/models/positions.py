"""Gives a pretrained model each row at the positions that it would have alone, and no more of them than it has."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_text_buckets.loading.batch import IGNORED_LABEL, Places
from lightning_text_buckets.loading.host import on_host
from lightning_text_buckets.loading.shared import is_shared
from lightning_text_buckets.models.token_ids import count_embeddings

_SOURCE_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "global_attention_mask")
_TARGET_KEYS = ("labels", "decoder_input_ids", "decoder_attention_mask")


class Positions(NamedTuple):
    """How many tokens a model was trained on. Without a table of positions, it can still compute on more."""

    size: int
    has_table: bool
    first: int = 0

    @classmethod
    def of(cls, part: Any, role: str) -> "Positions | None":
        """The positions of a classifier, an ``"encoder"`` or a ``"decoder"``. T5 has no limit, and gives None."""
        config = getattr(part, "config", None)
        count = getattr(config, f"max_{role}_position_embeddings", getattr(config, "max_position_embeddings", None))
        if count is None or count < 1:
            return None
        for name, table in (*part.named_parameters(), *part.named_buffers()):
            if re.search("position|pos_enc|wpe", name) and table.ndim == 2 and count <= len(table) <= count + 2:
                # RoBERTa and its kin count from one past the pad id.
                pad_id = getattr(part.get_submodule(name.rpartition(".")[0]), "padding_idx", None)
                first = 0 if pad_id is None else pad_id + 1
                return cls(min(count, len(table) - first), True, first)
        return cls(count, False)

    def refuse(self, field: str, length: int, place: str) -> None:
        """Raise for a row that is too long or, where the model can compute on it, warn."""
        message = (
            f"{place}: the {field} has {length} tokens, but the model has {self.size} positions. "
            f"Give the DataModule max_length={self.size} or less."
        )
        if self.has_table:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)


def positions_by_field(net: Any, has_two_sides: bool) -> dict[str, Positions]:
    if has_two_sides:
        found = {"source": Positions.of(net.get_encoder(), "encoder")}
        found["target"] = Positions.of(net.get_decoder(), "decoder")
    else:
        found = {"text": Positions.of(net, "encoder")}
    return {field: positions for field, positions in found.items() if positions}


def is_packed(inputs: Any) -> bool:
    return "position_ids" in inputs and ("attention_mask" not in inputs or is_shared(inputs))


def check_batch(inputs: Any, limits: Mapping[str, Positions], numbers: Any = ()) -> None:
    """Refuse a row that is too long. ``numbers`` are those of the rows in their split."""
    for field, positions in limits.items():
        if is_packed(inputs):
            found = inputs["decoder_position_ids" if field == "target" else "position_ids"]
            if positions.has_table and found.shape[1] > positions.size <= (last := on_host(found).max()):
                positions.refuse(field, int(last) + 1, "In this batch")
            continue
        values = inputs.get("labels" if field == "target" else "attention_mask")
        if positions.has_table and values is not None and values.shape[1] > positions.size:
            lengths = (on_host(values) != (IGNORED_LABEL if field == "target" else 0)).sum(1)
            length, row = int(lengths.max()), int(lengths.argmax())
            if length > positions.size:
                place = f"Row {numbers[row] + 1} of the split" if row < len(numbers) else "In this batch"
                positions.refuse(field, length, place)


def as_if_alone(inputs: Mapping[str, Tensor], config: Any, limits: Mapping[str, Positions]) -> dict[str, Tensor]:
    """Move the padding to the right, and fill it with the model's pad id.

    Unlike ``position_ids``, that also serves models that take none, or that read their first token.
    """
    inputs = dict(inputs)
    if "attention_mask" in inputs and "input_ids" in inputs:
        order = _order(inputs["attention_mask"], config)
        inputs |= {key: inputs[key].expand_as(order).gather(1, order) for key in _SOURCE_KEYS if key in inputs}
        if has_pad_id(config):
            inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, config.pad_token_id)
        inputs["attention_mask"][:, -1 if _reads_last(config) else 0] = (
            1  # or an empty row would attend to all its padding
        )
    for field, positions in limits.items():
        if positions.has_table:  # padding alone may reach past it, as with static shapes
            keys = _TARGET_KEYS if field == "target" else _SOURCE_KEYS
            inputs |= {key: inputs[key][:, : positions.size].contiguous() for key in keys if key in inputs}
    return inputs


def in_given_places(logits: Tensor, mask: Tensor | None, config: Any) -> Tensor:
    """Undo ``as_if_alone`` for an output that has a value for each token."""
    if mask is None:
        return logits
    places = _order(mask, config).argsort(dim=1).clamp(max=logits.shape[1] - 1)
    return logits.take_along_dim(places[..., None], 1)


def places_as_if_alone(places: Places, mask: Tensor, config: Any, width: int) -> Places:
    """Where ``as_if_alone`` puts some tokens, in inputs that it leaves this wide."""
    return places[0], _order(mask, config).argsort(dim=1)[places].clamp(max=width - 1)


def _order(mask: Tensor, config: Any) -> Tensor:
    return mask.argsort(dim=1, descending=not _reads_last(config), stable=True)


def _reads_last(config: Any) -> bool:
    return getattr(config, "summary_type", None) == "last"  # XLNet, whose padding belongs on the left


def has_pad_id(config: Any) -> bool:
    """Some configs have none, and some one that is no token, such as -1."""
    pad_id = getattr(config, "pad_token_id", None)
    return pad_id is not None and 0 <= pad_id < count_embeddings(config)
