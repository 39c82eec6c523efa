"""Rows that a spreadsheet adds below its data, such as a total."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.core.labels.classes import NUMBER, spelled_value
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.store.ragged import Array

_TOTAL = re.compile(r"\s*|\W*(grand |sub-? ?)?(totals?|sum|count)\W*", re.IGNORECASE)
_AVERAGE = re.compile(r"\s*|\W*(average|avg|mean)\W*", re.IGNORECASE)
_ROUNDING = 1e-3  # of a sum
_ROUNDING_OF_MEAN = 0.05


def refuse_totals(blocks: Iterator[Block], marks: Sequence[str]) -> Iterator[Block]:
    """Pass on the blocks of one file, and raise for a row whose label sums up the rows above it.

    Such a row is called a total, and has their sum or their count. Or it is the last row, and is called an average and
    has their mean, or has the sum of three smaller numbers or more, whatever it is called. An empty text may be either.
    """
    total, rows, largest, terms, last = 0.0, 0, 0.0, 0, None
    for block in blocks:
        numbers = _numbers_in(block.fields["label"][0], marks)
        sums, above = total + numbers.cumsum() - numbers, rows + np.arange(len(block))
        is_sum = (numbers != 0) & np.isclose(numbers, sums, rtol=_ROUNDING, atol=0)
        for row in np.flatnonzero((is_sum | (numbers == above)) & (above > 1)).tolist():
            if _is_called(_TOTAL, block, row):
                raise _error(block, row)
        total, rows, terms = total + numbers.sum(), rows + len(block), terms + int(np.count_nonzero(numbers))
        if len(block):
            value, largest = numbers[-1], np.abs(numbers[:-1]).max(initial=largest)
            is_mean = value and rows > 2 and abs(value - sums[-1] / above[-1]) <= _ROUNDING_OF_MEAN
            is_total = is_sum[-1] and terms > 3 and abs(value) > largest
            last = block if is_total or (is_mean and _is_called(_AVERAGE, block, -1)) else None
        yield block
    if last:
        raise _error(last, -1)


def _numbers_in(labels: pa.Array, marks: Sequence[str]) -> Array:
    """Each label's value, or 0 for one that is no number or marks an unlabelled row."""
    if not pa.types.is_string(labels.type):
        return np.zeros(len(labels))
    encoded = labels.dictionary_encode()
    names = pc.replace_substring(encoded.dictionary, ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(names, NUMBER), names, "0").cast(pa.float64()).to_numpy()
    if marked := set(map(spelled_value, marks)):
        numbers = np.where([spelled_value(name) in marked for name in encoded.dictionary.to_pylist()], 0, numbers)
    return np.nan_to_num(numbers, posinf=0, neginf=0)[encoded.indices.to_numpy()]


def _is_called(words: re.Pattern[str], block: Block, row: int) -> bool:
    return any(words.fullmatch(str(column[row].as_py())) for column in block.fields["text"])


def _error(block: Block, row: int) -> CorpusError:
    label = block.fields["label"][0][row].as_py()
    return CorpusError(
        f"{block.locate(row)}: this looks like a total or an average, since {label} sums up the rows above it. Delete "
        f"the row, or drop it with unlabelled=[{label!r}]. If it is data, move it to the top"
    )
