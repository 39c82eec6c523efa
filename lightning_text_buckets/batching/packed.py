"""Batches whose rows lie end to end."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lightning_text_buckets.common.arguments import flag, whole_number
from lightning_text_buckets.common.frozen import loggable

from .arrays import Ints, round_up
from .budget import Budget
from .default_budget import with_budget
from .fields import length_columns
from .max_tokens import MaxTokens
from .packers import FixedWidthPacker, FlatPacker
from .policy import BuiltInPolicy, Fitting, Grouper, RowKeys
from .prefix_packer import PrefixPacker, cheapest_width
from .prefixes import PREFIXES, Prefixes
from .tight import TightPacker

_AUTO_MULTIPLE = 64


@dataclass(frozen=True)
class PackedLayout:
    """The room in a packed batch. It is small, so a collate function can take it to a worker process.

    Attributes:
        widths: The most tokens in a sequence, for each field.
        max_sequences: The most sequences in a batch.
    """

    widths: tuple[int, ...]
    max_sequences: int

    def split(self, lengths: ArrayLike) -> list[slice]:
        """The rows of each sequence, given the lengths of a batch's rows in the order that they were planned in."""
        ends = length_columns(lengths).cumsum(axis=1)
        if len(ends) != len(self.widths):
            raise ValueError(f"lengths must have {len(self.widths)} fields, as the planned ones had, got {len(ends)}")
        bounds = [0]
        while (start := bounds[-1]) < ends.shape[1]:
            limits = np.add(self.widths, ends[:, start - 1] if start else 0)
            bounds.append(int((ends <= limits[:, None]).all(axis=0).sum()))
            if len(bounds) - 1 > self.max_sequences:
                raise ValueError(f"these rows do not fit {self}: give the lengths that were planned, in their order")
        return [slice(start, stop) for start, stop in pairwise(bounds)]


@loggable
@dataclass(frozen=True)
class Packed(BuiltInPolicy):
    """Lay whole rows end to end in sequences, with other rows beside them in each epoch.

    A row of several fields lies in the same sequence, and at the same place in its order, in each of them.

    Args:
        max_tokens: Most sequences × width, for each field. The default is that of `MaxTokens`.
        width: Most tokens in a sequence: one number, or one for each field. `"auto"` is the longest row, rounded
            up to a multiple of 64. `"tight"` gives each batch rows of all lengths, and the width at which they cost
            least. `None` makes each batch one flat sequence with no padding.
        share_prefixes: For a decoder, bring rows that begin alike into one sequence, which holds their common
            beginning once. The budget counts what is computed, and `"auto"` is the width at which that costs least.
        static_shapes: Pad every batch to one shape.
        shuffle: If false, every epoch has the same batches in the same order.
        sort_by: The field by which the rows of each sequence are sorted, longest first.
        drop_last: Drop the sequences that do not fill a last step.
    """

    max_tokens: int | None = None
    _: KW_ONLY
    width: int | Sequence[int] | Literal["auto", "tight"] | None = "auto"
    static_shapes: bool = False
    share_prefixes: bool = field(default=False, metadata={"described_if_set": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        self._allow(whole_number, "max_tokens")
        self._require(flag, "static_shapes", "share_prefixes")
        self._allow(self._checked_width, "width")
        if type(self).group is not BuiltInPolicy.group:
            raise TypeError(f"{type(self).__name__} may not override Packed.group, as its batches would be padded")
        if self.share_prefixes and self.sort_by is not None:
            raise ValueError("Packed's sort_by does not go with share_prefixes, which orders rows by how they begin")
        if self.width == "tight" and (self.static_shapes or self.share_prefixes):
            raise ValueError('Packed\'s width="tight" goes with neither static_shapes nor share_prefixes: use "auto"')

    @property
    def key_column(self) -> str | None:
        return PREFIXES if self.share_prefixes else None

    def padded(self) -> MaxTokens:
        """The policy that pads within the same budget, for evaluation that generates."""
        return MaxTokens(self.max_tokens, shuffle=self.shuffle, sort_by=self.sort_by, drop_last=self.drop_last)

    def layout(self, lengths: ArrayLike) -> PackedLayout:
        """The room in each batch of a corpus with these lengths, `[rows]` or `[rows, fields]`."""
        return self._layout(length_columns(lengths))

    def _with_width_for(self, lengths: ArrayLike, keys: RowKeys | None) -> "Packed":
        """This policy with `"auto"` worked out, so that every part of a corpus gets the width of the whole."""
        return replace(self, width=self._layout(length_columns(lengths), keys).widths) if self.width == "auto" else self

    def _layout(self, columns: Ints, keys: RowKeys | None = None) -> PackedLayout:
        budget = with_budget(self, columns.T).max_tokens
        assert budget is not None
        if isinstance(self.width, tuple):
            widths = self.width
        elif self.width == "auto":
            widths = tuple(min(width, budget) for width in _auto_widths(columns))
            if isinstance(keys, Prefixes) and len(widths) == 1 and widths[0] < budget:
                widths = (cheapest_width(columns[0], keys, widths[0], budget),)
        else:
            widths = (self.width if isinstance(self.width, int) else budget,) * len(columns)
        if len(widths) != len(columns):
            raise ValueError(f"Packed's width must have a number for each of {len(columns)} fields, got {self.width}")
        return PackedLayout(widths, budget // max(widths))

    def _fit(self, fitting: Fitting) -> Grouper:
        if self.share_prefixes and not (isinstance(fitting.keys, Prefixes) and len(fitting.columns) == 1):
            raise ValueError(
                "share_prefixes needs the token ids of a decoder's rows, as CausalLMDataModule has them. For several "
                "fields, a DatasetDataModule or a LengthBatchSampler, use Packed without it."
            )
        layout = self._layout(fitting.columns, fitting.keys)
        Budget([self.max_tokens] * len(layout.widths)).require_fit(fitting.columns, fitting.fields)
        Budget(layout.widths).require_fit(fitting.columns, fitting.fields, option="width")
        if self.width == "tight":
            return TightPacker(fitting, np.array(layout.widths))
        packer = PrefixPacker if self.share_prefixes else FlatPacker if self.width is None else FixedWidthPacker
        return packer(fitting, np.array(layout.widths), layout.max_sequences, self.static_shapes)

    def _cost_alone(self, length: int) -> int:
        widths = self.width if isinstance(self.width, tuple) else [self.width] if isinstance(self.width, int) else []
        return max([length, *widths])

    def _checked_width(self, name: str, value: Any) -> Any:
        if isinstance(value, str):
            if value not in ("auto", "tight"):
                raise ValueError(f'{name} must be a number, one for each field, "auto", "tight" or None, got {value!r}')
            return value
        is_list = isinstance(value, Sequence) and len(value) > 0
        widths = tuple(whole_number(name, width) for width in (value if is_list else [value]))
        if self.max_tokens is not None and max(widths) > self.max_tokens:
            raise ValueError(f"{name} must be at most max_tokens, which is {self.max_tokens}, got {value!r}")
        return widths if is_list else widths[0]


def _auto_widths(columns: Ints) -> list[int]:
    """Each field's longest row, or more where the field would otherwise fill up before the widest one does."""
    longest = columns.max(axis=1, initial=1).astype(np.int64)
    tokens = np.maximum(columns.sum(axis=1), 1)
    in_proportion = np.minimum(longest.max() * tokens // tokens[longest.argmax()], longest.max())
    return round_up(np.maximum(longest, in_proportion), _AUTO_MULTIPLE).tolist()
