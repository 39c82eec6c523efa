"""A compressed file of several members gives all its rows, or an error."""

import random

import pytest

from lightning_text_buckets.corpus import CorpusError
from tests.corpus.reading import corpus, read, refusal, write
from tests.corpus.serving import COMPRESSORS, CONTENT, ROWS

MORE = b"three,a\nfour,b\n"
ALL_ROWS = [*ROWS, ("three", "a"), ("four", "b")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_later_member_loses_no_rows_in_silence(suffix, stream):
    first, second = map(COMPRESSORS[suffix], (CONTENT, MORE))
    name = f"a.csv.{suffix}"
    assert read(write(name, first + second), stream=stream) == ALL_ROWS
    for place in range(len(second)):
        flipped = second[:place] + bytes([second[place] ^ 0x55]) + second[place + 1 :]
        for damaged in flipped, second[:place] or b"?":
            try:
                rows = read(write(name, first + damaged), stream=stream)
            except CorpusError:
                continue
            # Some bytes of a header do not matter, and this zstd frame has no checksum.
            assert len(rows) > len(ROWS) if suffix == "zst" else rows == ALL_ROWS
    assert f"{name} cannot be read" in refusal(write(name, first + b"?" + second[1:]), stream=stream)


@pytest.mark.parametrize("padding", [4, 200_000])
@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_members_after_padding_are_read(suffix, padding):
    packed = b"".join(COMPRESSORS[suffix](part) + bytes(padding) for part in (CONTENT, b"", MORE))
    assert read(write(f"a.csv.{suffix}", packed)) == ALL_ROWS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_blocks_end_where_those_of_the_plain_file_do(suffix):
    text = (
        CONTENT
        + b"three,a\n"
        + b"".join(b"%d%s,b\n" % (n, b"." * (n % 400)) for n in random.Random(0).sample(range(10**6), 12_000))
    )
    packed = b"".join(COMPRESSORS[suffix](text[start : start + 700_000]) for start in range(0, len(text), 700_000))
    sizes = [
        [len(block) for block in corpus(write(*file)).blocks()]
        for file in [("a.csv", text), (f"a.csv.{suffix}", packed)]
    ]
    assert sizes[0] == sizes[1]
    assert len(sizes[0]) > 1
