"""Makes sure that torch can load a sharded checkpoint without running code from it."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

_METADATA = "torch.distributed.checkpoint.metadata"
_INDEX_CLASSES = {
    _METADATA: {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    **dict.fromkeys(["pathlib", "pathlib._local"], frozenset({"PosixPath", "WindowsPath"})),
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of an index")
        return super().find_class(module, name)


def check_pickles(folder: Path) -> None:
    """Raise ``UnpicklingError`` unless all that torch unpickles freely is plain: the index, and what is no tensor."""
    for file in folder.glob("*.metadata"):
        index = _IndexUnpickler(io.BytesIO(file.read_bytes())).load()
        for item, place in index.storage_data.items():
            if getattr(place, "transform_descriptors", None):
                raise pickle.UnpicklingError(f"{item.fqn} is stored through an extension")
            if not isinstance(index.state_dict_metadata[item.fqn], TensorStorageMetadata):
                with (folder / place.relative_path).open("rb") as shard:
                    shard.seek(place.offset)
                    torch.load(io.BytesIO(shard.read(place.length)), map_location="cpu", weights_only=True)
