"""Decompressing a file, so that damage in any of its members is an error."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from typing import Any, BinaryIO

import pyarrow as pa

GZIP_MAGIC = b"\x1f\x8b"

# Not fsspec's table, which reads .zst only with a further package.
DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": lambda stored: io.BufferedReader(_Members(stored, bz2.BZ2Decompressor)),
    ".xz": lambda stored: io.BufferedReader(_Members(stored, lzma.LZMADecompressor)),
    ".zst": lambda stored: pa.CompressedInputStream(stored, "zstd"),
}
_READ_BYTES = 1 << 16


class _Members(io.RawIOBase):
    """The content of compressed members that lie end to end, with any zero bytes as padding between them.

    `bz2.open` and `lzma.open` take padding, or a member that begins with damage, for the end of the file.
    """

    def __init__(self, stored: BinaryIO, new_member: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> None:
        self._stored, self._new_member, self._member = stored, new_member, new_member()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            packed = b""
            if self._member.eof:
                packed = self._member.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._stored.read(_READ_BYTES)):
                        return 0
                self._member = self._new_member()
            elif self._member.needs_input and not (packed := self._stored.read(_READ_BYTES)):
                raise EOFError("the compressed data is cut short")
            content = self._member.decompress(packed, len(buffer))
        buffer[: len(content)] = content
        return len(content)
