"""Decompressing a file, so that damage in any of its members is an error."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from typing import Any, BinaryIO

import pyarrow as pa

from lightning_text_buckets.corpus.sources.pieces import PIECE_BYTES, Pieces, as_file

# Not fsspec's table, which reads .zst only with a further package.
DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": lambda stored: as_file(_members(stored, bz2.BZ2Decompressor)),
    ".xz": lambda stored: as_file(_members(stored, lzma.LZMADecompressor)),
    ".zst": lambda stored: pa.CompressedInputStream(stored, "zstd"),
}


def _members(stored: BinaryIO, new_member: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> Pieces:
    """`bz2.open` and `lzma.open` take padding, or a member that begins with damage, for the end of the file."""
    member = new_member()
    while packed := stored.read(PIECE_BYTES):
        while packed or not (member.eof or member.needs_input):
            if member.eof and not (packed := packed.lstrip(b"\0")):
                break
            member = new_member() if member.eof else member
            yield member.decompress(packed, PIECE_BYTES)
            packed = member.unused_data
    if not member.eof:
        raise EOFError("the compressed data is cut short")
