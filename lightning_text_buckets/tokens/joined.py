"""Texts that are joined from columns and fixed text, and a truncation that spares the fixed text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.store.ragged import Array, Ragged, common_start
from lightning_text_buckets.tokens.base import BadRow, Side

Tokenize = Callable[[pa.Array], Ragged]


@dataclass(frozen=True)
class Joined:
    """Each row is ``fixed[0]``, its text in ``columns[0]``, ``fixed[1]``, and so on to ``fixed[-1]``."""

    fixed: Sequence[str]
    columns: Sequence[pa.Array]

    @cached_property
    def whole(self) -> pa.Array:
        return pc.binary_join_element_wise(*self._parts(self.columns), "")

    @property
    def blank(self) -> Array:
        """The rows that have nothing but the fixed text."""
        columns = pc.utf8_trim_whitespace(pc.binary_join_element_wise(*self.columns, ""))
        return pc.equal(columns, "").to_numpy(zero_copy_only=False)

    def shorten(
        self, tokens: Ragged, kept: Array, tokenize: Tokenize, side: Side, spared: tuple[Array, Array]
    ) -> Ragged:
        """Cut ``tokens``, which are those of `whole`, to the lengths ``kept``.

        The whole text is tokenized at once, since tokens may differ where its parts meet. ``spared`` are the numbers
        of special tokens at the start and the end of each row.
        """
        if not (rows := np.flatnonzero(tokens.lengths > kept)).size:
            return tokens
        inner = self._boundaries(rows, tokens.take(rows), tokenize)
        inner = inner.clip(spared[0][rows, None], (tokens.lengths - spared[1])[rows, None])
        bounds = np.zeros((len(kept), inner.shape[1] + 2), np.int64)
        bounds[:, -1], bounds[rows, 1:-1] = tokens.lengths, inner
        starts, sizes = bounds[:, :-1] + tokens.starts[:, None], np.diff(bounds)
        room = kept[rows] - sizes[rows, ::2].sum(1)
        if (room < 1).any():
            raise BadRow("max_length leaves no room beside the template's fixed text", int(rows[room.argmin()]))
        shares = fair_shares(sizes[rows, 1::2], room)
        if side == "left":
            starts[rows, 1::2] += sizes[rows, 1::2] - shares
        sizes[rows, 1::2] = shares
        return Ragged(tokens.values[spans(starts.ravel(), sizes.ravel())], kept)

    def part_numbers(self, tokens: Ragged, tokenize: Tokenize) -> Array:
        """For each of ``tokens``, which are those of `whole`, the number of its column from 1, or 0 for fixed text."""
        inner = self._boundaries(np.arange(len(tokens.lengths)), tokens, tokenize)
        sizes = np.diff(inner, prepend=0, append=tokens.lengths[:, None])
        numbers = np.arange(sizes.shape[1])
        return np.repeat(np.tile((numbers + 1) // 2 * (numbers % 2), len(sizes)), sizes.ravel())

    def _parts(self, columns: Sequence[pa.Array]) -> list[str | pa.Array]:
        return [part for pair in zip(self.fixed, columns, strict=False) for part in pair] + [self.fixed[-1]]

    def _boundaries(self, rows: Array, tokens: Ragged, tokenize: Tokenize) -> Array:
        """Where each part but the last ends in the tokens. A token that has any fixed text counts as fixed."""
        parts, ends = self._parts([column.take(rows) for column in self.columns]), []
        nothing = pa.repeat("", len(rows))
        for count in range(1, len(parts)):
            if count == len(parts) - 1 and not self.fixed[-1]:
                ends.append(tokens.lengths)
                continue
            text = pc.binary_join_element_wise(nothing, *parts[:count], "")
            # Many tokenizers join a space to the word after it, which is the column's.
            so_far = tokenize(pc.utf8_rtrim(text, " ") if count % 2 else text)
            common = common_start(so_far, tokens)
            straddles = count % 2 and so_far.lengths - _common_end(so_far, tokenize(nothing)) > common
            ends.append(np.minimum(common + straddles, tokens.lengths))
        return np.maximum.accumulate(np.stack(ends, axis=1), axis=1)


Text: TypeAlias = pa.Array | Joined


def whole(text: Text) -> pa.Array:
    return text.whole if isinstance(text, Joined) else text


def _common_end(first: Ragged, second: Ragged) -> Array:
    backwards = (Ragged(each.values[::-1], each.lengths[::-1]) for each in (first, second))
    return common_start(*backwards)[::-1]


def fair_shares(lengths: Array, room: Array) -> Array:
    """Divide each row's room among its columns: evenly, but for what a short column leaves to the others."""
    order, shares = np.argsort(lengths, axis=1, kind="stable"), np.empty_like(lengths)
    rows = np.arange(len(lengths))
    for done, column in enumerate(order.T):
        shares[rows, column] = np.minimum(lengths[rows, column], room // (lengths.shape[1] - done))
        room = room - shares[rows, column]
    return shares
