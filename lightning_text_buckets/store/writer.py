"""Writing the arrays of one cache entry."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

# An array of this size has a file of its own. Smaller ones share one, so that a small entry costs little.
OWN_FILE_BYTES = 1 << 16
_SHARED_FILE = "small.bin"
_ALIGNMENT = 16


@dataclass
class _Output:
    dtype: np.dtype[Any]
    count: int = 0
    pending: bytearray = field(default_factory=bytearray)
    file: str = _SHARED_FILE


class Writer:
    """Streams the arrays of one entry to disk. `advance` takes a number of rows, and moves the progress bar."""

    def __init__(self, folder: Path, open_files: ExitStack, advance: Callable[[int], Any]) -> None:
        self._folder, self._open_files, self.advance = folder, open_files, advance
        self._outputs: dict[str, _Output] = {}
        self._files: dict[str, tuple[BinaryIO, xxhash.xxh3_128]] = {}

    def append(self, name: str, values: NDArray[Any]) -> None:
        """Add `values` to the end of the array `name`."""
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be numbers in one dimension, but got {values.dtype} {values.shape}")
        output = self._outputs.get(name) or self._outputs.setdefault(name, _Output(values.dtype))
        if values.dtype != output.dtype:
            raise ValueError(f"{name} was begun as {output.dtype}, but got {values.dtype}")
        output.count += len(values)
        if output.count * values.itemsize < OWN_FILE_BYTES:
            output.pending += values.tobytes()
            return
        if output.file == _SHARED_FILE:
            output.file = f"{len(self._files)}.bin"  # a name may come from a user, and need not suit a file system
            self._write(output.file, output.pending)
        self._write(output.file, np.ascontiguousarray(values).data)

    def finish(self) -> dict[str, Any]:
        """Write what is left, and return the `arrays` and `files` of the manifest."""
        arrays, shared = {}, bytearray()
        for name, output in self._outputs.items():
            offset = len(shared) if output.file == _SHARED_FILE else 0
            arrays[name] = {"file": output.file, "dtype": output.dtype.str, "offset": offset, "count": output.count}
            if output.file == _SHARED_FILE:
                shared += output.pending + bytes(-len(output.pending) % _ALIGNMENT)
        if any(output.file == _SHARED_FILE for output in self._outputs.values()):
            self._write(_SHARED_FILE, shared)
        return {"arrays": arrays, "files": {name: checksum.hexdigest() for name, (_, checksum) in self._files.items()}}

    def _write(self, file: str, data: bytearray | memoryview) -> None:
        if file not in self._files:
            self._files[file] = self._open_files.enter_context((self._folder / file).open("wb")), xxhash.xxh3_128()
        stream, checksum = self._files[file]
        stream.write(data)
        checksum.update(data)
