"""Shares rows among a given number of sequences so that all hold about as many tokens, in every field.

Rows go longest first, each to the sequence with the fewest tokens so far. One round serves every sequence that is
within a row of the emptiest, and gives each several rows while many are left. So there are few rounds.
"""

import numpy as np

from .arrays import Ints, gather, sort_rows

_NEIGHBOURS = 32
_FEWEST_ROWS_TO_EXCHANGE = 4  # a sequence: with fewer, there is one best packing, and every epoch would arrive at it
_MOST_EXCHANGES = 16
_EVEN_ENOUGH = 4096  # one part in this many
_SAMPLE = 256
_ROUND_SHARE = 32  # a round of several rows each gives out at most one in this many of those left


def share_evenly(columns: Ints, count: int, widths: Ints, rng: np.random.Generator) -> tuple[Ints, Ints] | None:
    """The rows of `count` sequences, one after another, and their bounds. None if one would exceed `widths`.

    There are fewer sequences only if there are fewer rows. An empty row counts as one token.
    """
    count = min(count, columns.shape[1])
    longest = int(columns.max(axis=1, initial=0).sum())
    rows = sort_rows(columns.shape[1], lambda chunk: longest - columns[:, chunk].sum(axis=0), longest + 1, rng)
    _shuffle_neighbours(rows, count, rng)
    lengths = np.maximum(gather(columns, rows), 1)
    sequences, tokens = _assign(lengths, count)
    if len(columns) == 1 and len(rows) >= _FEWEST_ROWS_TO_EXCHANGE * count > 0:
        _exchange(lengths[0], sequences, tokens[0], int(widths[0]), rng)
    if (tokens > widths[:, None]).any():
        return None
    order = sort_rows(len(rows), lambda chunk: sequences[chunk], count, rng)
    return rows[order], np.append(0, np.bincount(sequences).cumsum())


def _shuffle_neighbours(rows: Ints, count: int, rng: np.random.Generator) -> None:
    """Without this, rows that all differ in length would meet the same others in every epoch."""
    size = min(_NEIGHBOURS, max(count // 2, 2))
    start = int(rng.integers(size))
    blocks = rows[start : start + max(len(rows) - start, 0) // size * size].reshape(-1, size)
    rng.permuted(blocks, axis=1, out=blocks)


def _assign(lengths: Ints, count: int) -> tuple[Ints, Ints]:
    """The sequence of each row, and the tokens in each sequence as `[fields, count]`."""
    fields, rows = lengths.shape
    sequences, tokens = np.empty(rows, np.int32), np.zeros((fields, count), np.int64)
    # A word holds a sequence's tokens above its number, so sorting in place does the work of an argsort.
    bits, words = count.bit_length(), np.arange(count)
    done = 0
    while done < rows:
        length = int(lengths[:, done].sum())
        reach = (words.item(0) >> bits) + length
        served = min(int(words.searchsorted(reach << bits)), rows - done)
        each = (rows - done) // (count * _ROUND_SHARE)
        if served < count:  # they may not overtake those that wait
            each = min(each, ((words.item(served) >> bits) - reach) // length)
        given = slice(done, done + max(each, 1) * served)
        added = lengths[:, given].reshape(fields, -1, served).sum(axis=1)
        if fields > 1:
            words[:served] = words[_match_fields(tokens, words[:served] & ((1 << bits) - 1), added)]
        sequences[given].reshape(-1, served)[:] = takers = words[:served] & ((1 << bits) - 1)
        for field_tokens, field_added in zip(tokens, added, strict=True):
            field_tokens[takers] += field_added
        words[:served] += added.sum(axis=0) << bits
        words[: served + words[served:].searchsorted(words[:served].max())].sort()
        done = given.stop
    return sequences, tokens


def _exchange(lengths: Ints, sequences: Ints, tokens: Ints, width: int, rng: np.random.Generator) -> None:
    """Take a random row from most sequences, and give them back longest to emptiest. The fullest never grows."""
    mean = -(-int(tokens.sum()) // len(tokens))
    for _ in range(_MOST_EXCHANGES):
        if tokens.max() <= min(mean + 1 + mean // _EVEN_ENOUGH, width):
            return
        drawn = rng.integers(len(lengths), size=2 * len(tokens))
        first = np.full(len(tokens), len(drawn))
        np.minimum.at(first, sequences[drawn], np.arange(len(drawn)))
        givers = np.flatnonzero(first < len(drawn))
        rows = drawn[first[givers]]
        taken = lengths[rows]
        tokens[givers] -= taken
        sequences[rows] = takers = givers[_match(tokens[givers], taken)]
        tokens[takers] += taken


def _match_fields(tokens: Ints, takers: Ints, added: Ints) -> Ints:
    """`_match` in whichever evens out most: one of the fields, or their total."""
    stride = len(takers) // _SAMPLE + 1
    field = int((_spreads(tokens[:, takers[::stride]]) * _spreads(added[:, ::stride])).argmax())
    if field == len(tokens):
        return _match(tokens.take(takers, axis=1).sum(axis=0), added.sum(axis=0))
    return _match(tokens[field].take(takers), added[field])


def _spreads(columns: Ints) -> Ints:
    """How much each field varies, and then their total."""
    values = np.vstack([columns, columns.sum(axis=0)])
    return np.abs(values - values.sum(axis=1, keepdims=True) // values.shape[1]).sum(axis=1, dtype=float)


def _match(held: Ints, lengths: Ints) -> Ints:
    """Which sequence takes each row, when the one that holds least takes the longest."""
    order = np.empty(len(held), np.int64)
    order[_ascending(-lengths)] = _ascending(held)
    return order


def _ascending(values: Ints) -> Ints:
    """A stable argsort, which NumPy does by radix where the values fit 16 bits."""
    values = values - values.min()
    return values.astype(np.min_scalar_type(values.max())).argsort(kind="stable")
