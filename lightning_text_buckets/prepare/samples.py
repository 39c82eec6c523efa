"""The texts by which a tokenizer that is a function is known: the cache and a resume compare its tokens for them."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.tokens import Text, whole
from lightning_text_buckets.tokens.base import holds_ids, holds_words

_MOST_ROWS = 1_000
_MOST_WORDS = 100_000
_LONGEST_WORD = 40  # a longer run is a whole sentence in a script without spaces
_WORDS_PER_LINE = 20


def as_text(text: Text) -> pa.Array:
    """One of a task's ``texts``, with any lists of words joined."""
    return pc.binary_join(column, " ") if holds_words(column := whole(text)) else column


def sample_texts(columns: Iterable[pa.Array]) -> list[str]:
    """Rows from all over the columns, and then lines that hold each distinct word once.

    The rows show a change in a rule. The words show a change in a list, such as of stop words, that few rows meet.
    """
    rows: list[str] = []
    words, stride, seen = pa.array([], pa.string()), 1, 0
    for column in columns:
        if holds_ids(column):
            continue
        rows += column[-seen % stride :: stride].to_pylist()
        seen += len(column)
        while len(rows) > _MOST_ROWS:
            rows, stride = rows[::2], 2 * stride
        if len(words) < _MOST_WORDS:
            words = pc.unique(pa.chunked_array([words, pc.ascii_split_whitespace(column).flatten()]))
    listed = words.filter(pc.less_equal(pc.utf8_length(words), _LONGEST_WORD))[:_MOST_WORDS].to_pylist()
    return rows + [" ".join(listed[at : at + _WORDS_PER_LINE]) for at in range(0, len(listed), _WORDS_PER_LINE)]
