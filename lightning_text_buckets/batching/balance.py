"""Shares rows among a given number of batches so that all hold about as many tokens, in every field.

Rows go longest first, each to the batch with the fewest tokens so far. One round serves every batch that is within a
row of the emptiest, so there are about as many rounds as a batch has rows.
"""

import numpy as np

from .arrays import Ints, gather, sort_rows

_NEIGHBOURS = 16


def share_out(columns: Ints, count: int, rng: np.random.Generator | None, *, vary: bool) -> tuple[Ints, Ints, Ints]:
    """The rows longest first, the batch of each, and the tokens in each batch as `[fields, count]`.

    An empty row counts as one token. `rng` shuffles rows of equal length, and with `vary` also near ones.
    """
    longest = int(columns.max(axis=1, initial=0).sum())
    rows = sort_rows(columns.shape[1], lambda chunk: longest - columns[:, chunk].sum(axis=0), longest + 1, rng)
    if vary and rng is not None and len(rows) < _NEIGHBOURS**2 * longest:  # more rows have ties enough
        _shuffle_neighbours(rows, count, rng)
    return rows, *_assign(np.maximum(gather(columns, rows), 1), count)


def _shuffle_neighbours(rows: Ints, batches: int, rng: np.random.Generator) -> None:
    """Without this, rows that all differ in length would form the same batches in every epoch."""
    size = min(_NEIGHBOURS, max(batches, 2))
    # The shortest rows stay in order, to even out what the others leave.
    start, stop = int(rng.integers(size)), max(len(rows) - 2 * batches, min(len(rows), batches))
    blocks = rows[start : start + max(stop - start, 0) // size * size].reshape(-1, size)
    rng.permuted(blocks, axis=1, out=blocks)


def _assign(lengths: Ints, count: int) -> tuple[Ints, Ints]:
    fields, rows = lengths.shape
    batch_of_row, tokens = np.empty(rows, np.int32), np.zeros((fields, count), np.int64)
    # A word holds a batch's tokens above its number, so sorting in place does the work of an argsort.
    bits, words = count.bit_length(), np.arange(count)
    done = 0
    while done < rows:
        reach = (words.item(0) >> bits) + int(lengths[:, done].sum())
        served = min(int(words.searchsorted(reach << bits)), rows - done)
        batches, added = words[:served] & ((1 << bits) - 1), lengths[:, done : done + served]
        if fields > 1:
            order = _match(tokens.take(batches, axis=1), added)
            words[:served], batches = words[order], batches[order]
            for field in range(fields):
                tokens[field][batches] += added[field]
        batch_of_row[done : done + served] = batches
        words[:served] += added.sum(axis=0, dtype=np.int64) << bits
        words[: served + words[served:].searchsorted(words[:served].max())].sort()
        done += served
    if fields == 1:
        tokens[0, words & ((1 << bits) - 1)] = words >> bits
    return batch_of_row, tokens


def _match(tokens: Ints, added: Ints) -> Ints:
    """Which batch takes each row: the emptiest takes the longest, in the field or the total where that evens most."""
    sides = [*zip(tokens, added, strict=True), (tokens.sum(axis=0), added.sum(axis=0))]
    held, new = max(sides, key=lambda side: _spread(side[0]) * _spread(side[1]))
    order = np.empty(len(held), np.int64)
    order[_ascending(-new)] = _ascending(held)
    return order


def _spread(values: Ints) -> int:
    return int(np.abs(values - values.sum() // len(values)).sum())


def _ascending(values: Ints) -> Ints:
    """A stable argsort, which NumPy does by radix where the values fit 16 bits."""
    values = values - values.min()
    return values.astype(np.min_scalar_type(values.max())).argsort(kind="stable")
