"""What a task says of each key of its batches: where the values come from, and what pads them.

An input that is padded with ``IGNORED_LABEL`` holds labels, so filler rows get that value too. With
``to_model=False`` a key is in ``batch.side``, and ``model(**batch)`` does not get it.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from lightning_text_buckets.store.ragged import Array


@dataclass(frozen=True)
class Tokens:
    """The ids of a field. A padded batch has their mask beside them, and a packed batch their positions.

    Args:
        field: The name of the field.
        pad: The id that pads it.
        mask, positions: The keys of the mask, or None for no mask, and of the positions.
        left: Whether rows are padded on the left.
    """

    field: str
    pad: int
    _: KW_ONLY
    mask: str | None = "attention_mask"
    positions: str = "position_ids"
    left: bool = False


@dataclass(frozen=True)
class PerToken:
    """A value for each token of a field, such as its label, laid out as the field's ids are.

    Args:
        field: The name of the field.
        name: The name of the values in the field's column. Values that the column lacks are all ``pad``.
        pad: The value of padding.
        to_model: Whether the model gets the key, which is otherwise in ``batch.side``.
        causal: Whether these are labels that are each predicted from the place before, so that a row's first is none.
        optional: Whether to leave the key out where the column has no value but 0.
    """

    field: str
    name: str
    _: KW_ONLY
    pad: int = 0
    to_model: bool = True
    causal: bool = False
    optional: bool = False


@dataclass(frozen=True)
class PerRow:
    """A column of the table. Numbers become a tensor, filler included, and strings a list for each real row.

    Args:
        column: The name of the column.
        pad: The value of filler rows, which otherwise copy a real row's.
        to_model: Whether the model gets the key, which is otherwise in ``batch.side``.
        convert: Turns the batch's part of the column into an array, or a dict of arrays.
    """

    column: str
    _: KW_ONLY
    pad: int | None = None
    to_model: bool = True
    convert: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Derived:
    """An array that follows from a batch's other keys.

    Args:
        compute: Takes the arrays of the keys before this one.
        field: The field, if the result has a value for each of its tokens.
        to_model: Whether the model gets the key, which is otherwise in ``batch.side``.
    """

    compute: Callable[[Mapping[str, Array]], Array]
    _: KW_ONLY
    field: str | None = None
    to_model: bool = True


Inputs = Mapping[str, Tokens | PerToken | PerRow | Derived]
