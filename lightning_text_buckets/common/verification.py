"""Checking files against their checksums once for all the ranks that start together on a machine.

The first rank reads every byte, and leaves a receipt that lists each file's inode, size and times. Writing to a
file changes those, and so voids the receipt. A failing disk or a power cut does not, which is why a receipt holds
for a few minutes only, and not after the machine has started again.
"""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from lightning_text_buckets.common import locks
from lightning_text_buckets.common.plain import digest

RECEIPT_SECONDS = 600
_CHUNK_BYTES = 1 << 20
_WORTH_A_RECEIPT_BYTES = 1 << 16


def verify(folder: Path, checksums: Mapping[BinaryIO, str]) -> None:
    """Raise a ``ValueError`` unless each open file of `folder` has its checksum."""
    if sum(os.fstat(file.fileno()).st_size for file in checksums) < _WORTH_A_RECEIPT_BYTES:
        _compare(checksums)
        return
    with ExitStack() as stack:
        try:
            receipt = stack.enter_context((folder / f"{locks.machine()}.verified").open("a+b", buffering=0))
            stack.enter_context(locks.exclusive(receipt, wait=True))
            receipt.seek(0)
            if receipt.read() == _signature(checksums) and _age(os.fstat(receipt.fileno())) < RECEIPT_SECONDS:
                return
            receipt.truncate(0)
            os.utime(receipt.name)
        except OSError:  # such as in a read-only cache
            _compare(checksums)
            return
        began = os.fstat(receipt.fileno()).st_mtime_ns  # by the file system's own clock
        _compare(checksums)
        # A file that was written within that tick of the clock could be written again, and keep its times.
        signature = _signature(checksums)
        if all(os.fstat(file.fileno()).st_ctime_ns < began for file in checksums):
            with suppress(OSError):
                receipt.write(signature)
                _remove_old_receipts(folder)


def _compare(checksums: Mapping[BinaryIO, str]) -> None:
    for file, expected in checksums.items():
        checksum = xxhash.xxh3_128()
        while chunk := file.read(_CHUNK_BYTES):
            checksum.update(chunk)
        if checksum.hexdigest() != expected:
            raise ValueError(f"{Path(file.name).name} does not match its checksum")


def _signature(checksums: Mapping[BinaryIO, str]) -> bytes:
    stats = [os.fstat(file.fileno()) for file in checksums]
    files = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return digest([files, list(checksums.values())]).encode()


def _age(stat: os.stat_result) -> float:
    return abs(time.time() - stat.st_mtime)


def _remove_old_receipts(folder: Path) -> None:
    for receipt in folder.glob("*.verified"):
        if _age(receipt.stat()) > locks.ABANDONED_SECONDS:
            receipt.unlink()
