"""Reads a checkpoint, which may be a stranger's, and runs none of its code."""

import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_text_buckets.common.pretrained_options import is_harmless_option

if TYPE_CHECKING:
    import torch

_UNSHARDED_PART = "meta.pt"  # in the folder that a sharded strategy saves
_WEIGHTS_KEYS = ("state_dict", "model")  # of ModelParallelStrategy, and of FSDPStrategy
_RUNS_CODE = re.compile(r"_args_|trust_.*|custom_generate|allow_all_kernels|use_kernels|kernel_config")


def is_sharded(path: str | os.PathLike[str]) -> bool:
    return Path(path, _UNSHARDED_PART).is_file()


def load_checkpoint(path: str | os.PathLike[str], title: str, *, trusted: bool) -> dict[str, Any]:
    """A checkpoint whose tensors are mapped, not read. Of a sharded one, all but the weights and the optimizers.

    ``title`` is what an error calls the checkpoint.
    """
    import torch  # late, since the commands' --help needs none

    file = Path(path, _UNSHARDED_PART) if is_sharded(path) else Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"{title}: there is no such file")
    if not os.access(file, os.R_OK):
        raise PermissionError(f"{title} may not be read. Change its permissions, or use a copy.")
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(file):
            raise ValueError(
                f"{title} is not a checkpoint of plain values, and its objects could run code. "
                "If you trust it, load it from Python with weights_only=False."
            ) from error
        raise ValueError(
            f"{title} cannot be read: it was cut short or damaged, or is not a checkpoint. "
            "Copy it again, or use an earlier checkpoint."
        ) from error
    if not isinstance(checkpoint, dict) or not (is_sharded(path) or "state_dict" in checkpoint):
        raise ValueError(f"{title} is not a Lightning checkpoint")
    if is_sharded(path) and not trusted:
        _check_shards(Path(path), title)
    return checkpoint


def joined_weights(folder: str | Path) -> "dict[str, torch.Tensor]":
    """The whole weights of a sharded checkpoint. Its optimizers are not read."""
    import torch
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata
    from torch.distributed.checkpoint.state_dict_loader import load

    weights = {
        key: torch.empty(saved.size, dtype=saved.properties.dtype)
        for key, saved in FileSystemReader(folder).read_metadata().state_dict_metadata.items()
        if key.partition(".")[0] in _WEIGHTS_KEYS and isinstance(saved, TensorStorageMetadata)
    }
    load(weights, checkpoint_id=folder)
    return {key.partition(".")[2]: weight for key, weight in weights.items()}


def runs_code(option: Any, value: Any) -> bool:
    """Whether transformers, torch or Hydra would run code for an option with this value."""
    return bool(
        (value and _RUNS_CODE.fullmatch(str(option)))
        or (str(option).endswith("_implementation") and re.search("[/$]", str(value)))  # a kernel from the Hub
        or (option == "weights_only" and value is not None)
        or (option == "pretrained_options" and value and not _are_harmless(value))
    )


def _are_harmless(options: Any) -> bool:
    return isinstance(options, dict) and all(map(is_harmless_option, options, options.values()))


def _check_shards(folder: Path, title: str) -> None:
    from lightning_text_buckets.common.shard_pickles import check_pickles

    try:
        check_pickles(folder)
    except Exception as error:
        raise ValueError(
            f"{title} is a sharded checkpoint whose pickles are damaged, or hold objects that could run "
            "code. If you would run a program from its author, pass trust_checkpoint=true."
        ) from error
