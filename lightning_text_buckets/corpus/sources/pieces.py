"""Reading a generator of bytes as a file."""

import io
from collections.abc import Generator
from typing import Any

PIECE_BYTES = 1 << 18

Pieces = Generator[bytes, None, None]


def as_file(pieces: Pieces) -> io.BufferedReader:
    """Each `read` is filled, however the pieces are cut, so that blocks end at the same bytes from any source."""
    return io.BufferedReader(_RawPieces(pieces))


class _RawPieces(io.RawIOBase):
    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(filter(None, self._pieces), b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count

    def close(self) -> None:
        self._pieces.close()
        super().close()
