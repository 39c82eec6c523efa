"""The texts of a block on one side of its pairs, where a cell may hold several."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lightning_text_buckets.core.context import Context
from lightning_text_buckets.core.field import holds_text_lists
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.ragged import Array, row_lengths
from lightning_text_buckets.tokens import BadRow, Joined, Text

_SAVED_LIST = r"""(?s)^\[(['"].*['"])?\]$"""


class Texts(NamedTuple):
    """Texts before they are tokenized.

    Attributes:
        columns: What the corpus has of each text.
        fixed: What a template puts around the columns, or None.
        rows: The block's row that each text is of.
    """

    columns: Sequence[pa.Array]
    fixed: Sequence[str] | None
    rows: Array

    @classmethod
    def read(cls, block: Block, name: str, fixed: Sequence[str] | None, *, lists: bool) -> "Texts":
        """With ``lists``, each item of a list is a text, and an empty list is an empty text."""
        columns, rows = block.fields[name], np.arange(len(block))
        if len(columns) != (expected := len(fixed) - 1 if fixed else 1):
            raise CorpusError(f"{block.locate.name}: {name} is given {len(columns)} files, and takes {expected}")
        if lists and len(columns) == 1 and holds_text_lists(cells := columns[0]):
            cells = pc.if_else(row_lengths(cells) > 0, cells, pa.scalar([""], cells.type))
            columns, rows = [cells.flatten()], rows.repeat(row_lengths(cells))
        elif lists and len(columns) == 1 and pa.types.is_string(cells.type):
            _refuse_saved_lists(cells, block, name)
        for column in (column for column in columns if not pa.types.is_string(column.type)):
            row = int((row_lengths(column) > 0).argmax())
            raise CorpusError(f"{block.locate(row)}: {name} must be a text, got the list {column[row].as_py()!r:.80}")
        return cls(columns, fixed, rows)

    @property
    def text(self) -> Text:
        return Joined(self.fixed, self.columns) if self.fixed else self.columns[0]

    @property
    def content(self) -> list[str]:
        """Each text without its template, so that a query and a passage of the same words are equal."""
        trimmed = map(pc.utf8_trim_whitespace, self.columns)
        return [each.strip() for each in pc.binary_join_element_wise(*trimmed, "\n").to_pylist()]

    def keys(self) -> Array:
        """A digest of each text's content, which is 0 only where that is empty."""
        digests = (xxhash.xxh3_64_intdigest(each.encode()) | 1 if each else 0 for each in self.content)
        return np.fromiter(digests, np.uint64, len(self.rows)).view(np.int64)

    def take(self, places: Array) -> "Texts":
        return Texts([column.take(places) for column in self.columns], self.fixed, self.rows[places])

    def tokenize(self, block: Block, context: Context, field: str) -> TokenColumn:
        try:
            return context.encoders[field].encode([self.text])
        except BadRow as error:
            raise CorpusError(f"{block.locate(int(self.rows[error.row]))}: in the {field}, {error}") from None


def _refuse_saved_lists(cells: pa.Array, block: Block, name: str) -> None:
    """A corpus of code may have such a text here and there, but not in every row."""
    is_list = pc.match_substring_regex(cells, _SAVED_LIST)
    if pc.any(is_list).as_py() and pc.all(pc.or_(is_list, pc.equal(cells, ""))).as_py():
        raise CorpusError(
            f"{block.locate(pc.index(is_list, True).as_py())}: the column of {name} holds lists that were saved as "
            "text, and each would be taken for one text. Save the file as JSON Lines or Parquet"
        )
