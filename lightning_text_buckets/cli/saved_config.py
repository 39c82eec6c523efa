"""The config that a checkpoint carries, and how a later command starts from it."""

import glob
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from lightning_text_buckets.states import check_version

CONFIG_PACKAGE = "lightning_text_buckets.conf"
CHECKPOINT_KEY = "ltb_config"
VERSION = 1

SPLITS = ("train", "val", "test", "predict")
_TRAINING_ONLY = ("trainer", "callbacks", "logger")


def describe(config: DictConfig) -> dict[str, Any]:
    """What a checkpoint keeps. Interpolations stay, so they follow a new run folder and reveal no secret."""
    return {"version": VERSION, "folder": str(Path.cwd()), "config": OmegaConf.to_container(config)}


def read_checkpoint(path: str) -> dict[str, Any]:
    """A checkpoint whose tensors are mapped, not read."""
    import torch

    if not Path(path).is_file():
        raise FileNotFoundError(f"ckpt_path={path}: there is no such file")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise ValueError(f"ckpt_path={path} is not a checkpoint of plain values: {error!s:.200}") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError(f"ckpt_path={path} is not a Lightning checkpoint")
    return checkpoint


def choose_config(command: str, arguments: Sequence[str]) -> str:
    """Name the primary config: the command's own or, given ``ckpt_path=``, one made from the saved run.

    Hydra checks overrides as it composes, so the saved keys must be there before it starts.
    """
    given = [argument for argument in arguments if argument.lstrip("+").startswith("ckpt_path=")]
    if not given:
        return command
    override = OverridesParser.create().parse_override(given[-1])
    path = next(iter(override.sweep_iterator())) if override.is_sweep_override() else override.value()
    checkpoint = {} if path is None else read_checkpoint(str(path))
    if CHECKPOINT_KEY not in checkpoint:
        return command
    name = f"{command}_from_checkpoint"
    ConfigStore.instance().store(name, _primary_config(command, _settings_in(checkpoint)))
    return name


def _settings_in(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    saved = checkpoint[CHECKPOINT_KEY]
    check_version(saved, VERSION, "checkpoint's config")
    settings, data, model = saved["config"], saved["config"]["data"], saved["config"]["model"]
    moved = {split: _found_from_here(data[split], Path(saved["folder"])) for split in SPLITS if split in data}
    if "architecture" in model:  # which spares HuggingFaceModel a download of weights that would be replaced
        model = model | {"architecture": checkpoint.get("hyper_parameters", {}).get("architecture")}
    return settings | {"data": data | moved, "model": model}


def _found_from_here(split: Any, folder: Path) -> Any:
    """Point relative paths at the folder that the saved run started in, unless they are found here too."""
    if isinstance(split, dict):
        return {key: _found_from_here(value, folder) for key, value in split.items()}
    if isinstance(split, list):
        return [_found_from_here(value, folder) for value in split]
    if isinstance(split, str) and not _finds(split, Path.cwd()) and _finds(split, folder):
        return str(folder / split)
    return split


def _finds(pattern: str, folder: Path) -> bool:
    return bool(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207 - a pattern may be absolute


def _primary_config(command: str, settings: dict[str, Any]) -> DictConfig:
    """The command's config, with an option called ``saved`` chosen in each group, so that overrides work as ever."""
    own: Any = OmegaConf.to_container(OmegaConf.create((files(CONFIG_PACKAGE) / f"{command}.yaml").read_text("utf-8")))
    defaults = own.pop("defaults")
    if command != "train":
        settings = {key: value for key, value in settings.items() if key not in _TRAINING_ONLY}
    for choice in defaults:
        group = next(iter(choice)) if isinstance(choice, dict) else None
        if group == "trainer" and group in settings:
            choice[group] = None  # trainer=ddp then changes the devices, and leaves the rest as it was saved
        elif group in settings:
            ConfigStore.instance().store("saved", settings.pop(group), group=group)
            choice[group] = "saved"
    kept = [{f"override {group}": "saved"} for group in ("model", "tokenizer")]  # whatever data= would choose
    primary = OmegaConf.merge(own, settings, {"defaults": defaults + kept})
    assert isinstance(primary, DictConfig)
    return primary
