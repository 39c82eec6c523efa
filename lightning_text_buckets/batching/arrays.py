"""Array routines that keep planning fast and small at 100 million rows.

Inside this package lengths are held as *columns*, `[fields, rows]`, in the narrowest signed type that fits.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.signedinteger[Any]]

_CHUNK_ROWS = 1 << 16  # temporaries of this size stay in the processor's cache
_MIN_SHUFFLE_BITS = 8


def chunks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK_ROWS, count)) for start in range(0, count, _CHUNK_ROWS))


def row_numbers(count: int) -> Ints:
    return np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)


def round_up(values: Any, multiple: int) -> Any:
    return -(-values // multiple) * multiple


def distinct(ascending: Ints) -> Ints:
    """`np.unique` of sorted values, in a small part of its time."""
    return ascending[np.diff(ascending, prepend=ascending[:1] - 1) > 0]


def gather(columns: Ints, rows: Ints) -> Ints:
    """`columns[:, rows]`, at one cache miss a row rather than one for each field."""
    by_row = np.stack(list(columns), axis=1)
    gathered = np.empty((len(columns), len(rows)), columns.dtype)
    for chunk in chunks(len(rows)):
        gathered[:, chunk] = by_row.take(rows[chunk], axis=0, mode="clip").T  # skips the bounds check
    return gathered


def map_lengths(function: Callable[[Ints], Ints], lengths: Ints) -> Ints:
    """Apply an elementwise function, through a table where rows outnumber the possible lengths."""
    longest = int(lengths.max(initial=0))
    if longest < len(lengths):
        return function(np.arange(longest + 1)).take(lengths)
    return function(lengths.astype(np.int64))


def sort_rows(count: int, keys_of: Callable[[slice], Ints], key_limit: int, rng: np.random.Generator | None) -> Ints:
    """Order rows by keys in `[0, key_limit)`, with ties shuffled, or left in order if there is no `rng`.

    Key, random bits and row number share one 64-bit word, so a single in-place SIMD sort does the work of a
    permutation and a stable argsort. Keys too wide for that lose their lowest bits.
    """
    row_bits, key_bits = count.bit_length(), key_limit.bit_length()
    lost_bits = max(0, key_bits + (0 if rng is None else _MIN_SHUFFLE_BITS) + row_bits - 63)
    key_shift = 63 - key_bits + lost_bits
    words = np.empty(count, np.int64)
    for chunk in chunks(count):
        word = np.right_shift(keys_of(chunk), lost_bits, out=words[chunk])
        word <<= key_shift
        word |= np.arange(chunk.start, chunk.stop)
        if rng is not None:
            noise = rng.bit_generator.random_raw(len(word)).view(np.int64)
            noise &= (1 << key_shift) - (1 << row_bits)
            word |= noise
    words.sort()
    words &= (1 << row_bits) - 1
    return words.astype(np.int32) if count < 2**31 else words


def stable_generator(seed: int, *place: int) -> np.random.RandomState:
    """For choices that a checkpoint relies on: unlike `Generator`, it gives the same numbers in every NumPy."""
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence(seed, spawn_key=place)))
