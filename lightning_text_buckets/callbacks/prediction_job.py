"""Tells whether two runs predict with the same model, for the same input and with the same options."""

import inspect
import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import xxhash

from lightning_text_buckets.common.plain import digest, plain
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.lightning_state import TrainerRun

_LIBRARIES = ("builtins", "abc", "typing", "torch", "lightning", "lightning_fabric", "pytorch_lightning")


def job_digest(trainer: pl.Trainer, data: TextDataModule, options: Any) -> str | None:
    """A digest of what decides the predictions, which the batching and the ranks do not. None if that is unknown."""
    model = trainer.lightning_module
    weights = TrainerRun(trainer).gather_from_processes(_weights_digest(model))
    if None in weights:
        return None
    objective = getattr(model, "objective", None)
    try:
        code = list(map(_source_digest, (model, objective, data, data.text_task, data.transform)))
        code += sorted(map(_source_digest, set(map(type, model.modules()))))
        code.append(xxhash.xxh3_64_hexdigest(pickle.dumps(data.transform)))  # with what it holds
        release = metadata.version("lightning-text-buckets")
    except (OSError, TypeError, AttributeError, pickle.PicklingError, metadata.PackageNotFoundError):
        return None  # a lambda, a class typed into a notebook, or a copy of this package that is not installed
    return digest(
        {
            "release": release,
            "weights": list(dict.fromkeys(weights)),  # replicas count once
            "model": [*map(_settings, (*model.modules(), objective)), dict(_json_items(model.hparams))],
            "code": code,
            "precision": trainer.precision,
            "data": data.describe_input(),
            "options": options,
        }
    )


def _weights_digest(model: torch.nn.Module) -> str | None:
    checksum = xxhash.xxh3_128()
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        own = getattr(tensor, "to_local", tensor.detach)()  # of a sharded tensor, this rank's part
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        try:
            checksum.update(own.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        except (RuntimeError, TypeError):  # a weight that is offloaded, sparse or packed has no plain bytes
            return None
    return checksum.hexdigest()


def _settings(holder: Any) -> dict[str, str]:
    """The public attributes that are plain values, private numbers and strings, and the configs of transformers."""
    attributes = {
        name: value
        for name, value in getattr(holder, "__dict__", {}).items()
        if not name.startswith("_") or isinstance(value, int | float | str)
    }
    if hasattr(holder, "save_pretrained"):
        attributes |= {name: repr(getattr(holder, name, None)) for name in ("config", "generation_config")}
    return dict(_json_items(attributes))


def _json_items(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        with suppress(TypeError, ValueError):
            yield str(name), json.dumps(plain(value))


def _source_digest(value: Any) -> str:
    """A digest of the files that define a function, or a class or an object's class with its bases."""
    kind = value if inspect.isclass(value) else type(value)
    definitions = [value] if inspect.isroutine(value) else kind.__mro__
    own = [each for each in definitions if each.__module__.partition(".")[0] not in _LIBRARIES]
    sources = [xxhash.xxh3_64_hexdigest(Path(inspect.getfile(each)).read_bytes()) for each in own]
    return digest([[each.__qualname__ for each in definitions], sources])
