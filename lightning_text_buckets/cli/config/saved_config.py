"""The config that a checkpoint carries, and how a later command starts from it."""

import glob
import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from lightning_text_buckets.cli.config.interpolations import Keys, escaped, unescaped
from lightning_text_buckets.cli.config.migration import migrate_config
from lightning_text_buckets.cli.config.redaction import redact_config, redact_text
from lightning_text_buckets.cli.config.vetting import CONFIG_PACKAGE as CONFIG_PACKAGE, vetted
from lightning_text_buckets.common.checkpoint_files import load_checkpoint
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.common.states import check_version

CHECKPOINT_KEY = "ltb_config"
VERSION = 2

SPLITS = ("train", "val", "test", "predict")
_TRAINING_ONLY = ("trainer", "callbacks", "logger")
# Whoever runs the command sets these. Under hydra, a checkpoint could run code before any check.
_NEVER_RESTORED = ("hydra", "defaults", "trust_checkpoint")
_FROM_CHECKPOINT = "_from_checkpoint"


class SavedRun(NamedTuple):
    """The settings that a checkpoint gives a command, the folder that its run started in, and what it may not set."""

    settings: dict[str, Any]
    folder: Path
    moved: list[Keys]  # the places to write that were set back


def describe(config: DictConfig) -> dict[str, Any]:
    """What a checkpoint keeps. Interpolations stay, so they follow a new run folder and reveal no secret."""
    return {"version": VERSION, "folder": str(Path.cwd()), "config": redact_config(OmegaConf.to_container(config))}


def read_checkpoint(path: str) -> dict[str, Any]:
    import lightning_text_buckets.datamodules.hyperparameters  # noqa: F401 - which lets torch load our policies

    return load_checkpoint(path, f"ckpt_path={redact_text(path)}", trusted=_is_trusted())


def choose_config(command: str, arguments: Sequence[str]) -> str:
    """Name the primary config: the command's own or, given ``ckpt_path=``, one made from the saved run.

    Hydra checks overrides as it composes, so the saved keys must be there before it starts.
    """
    path = typed_value("ckpt_path", arguments)
    checkpoint = {} if path is None else read_checkpoint(str(OmegaConf.create({"path": path}).path))
    if CHECKPOINT_KEY not in checkpoint:
        return command
    name, settings = command + _FROM_CHECKPOINT, _saved_run(checkpoint).settings
    if command in ("test", "predict") and any(argument.startswith(f"data.{command}=") for argument in arguments):
        settings["data"][command] = None  # Hydra would merge two mappings, and filter a new file by the saved where=
    for key in (argument.partition("=")[0] for argument in arguments):
        _make_room(settings, key)
    ConfigStore.instance().store(name, _primary_config(command, settings))
    return name


def saved_run(config: DictConfig) -> SavedRun | None:
    """The run that this job's config was made from, if there is one."""
    is_saved = str(HydraConfig.get().job.config_name).endswith(_FROM_CHECKPOINT)
    return _saved_run(read_checkpoint(str(config.ckpt_path))) if is_saved else None


def _saved_run(checkpoint: Mapping[str, Any]) -> SavedRun:
    saved = checkpoint[CHECKPOINT_KEY]
    check_version(saved, VERSION, "checkpoint's config")
    config = migrate_config(plain(saved["config"]), saved["version"])
    settings = {key: value for key, value in config.items() if key not in _NEVER_RESTORED}
    folder, data, model = Path(saved["folder"]), settings["data"], settings["model"]
    if not (isinstance(data, dict) and isinstance(model, dict)):
        raise ValueError("The checkpoint's config is not that of a run: its data or its model is no mapping.")
    data |= {split: _found_from_here(data[split], folder) for split in SPLITS if split in data}
    state = checkpoint.get(str(data.get("_target_")).rpartition(".")[2]) or {}
    if data.get("chat_template") and "options" in state:  # the text, in place of a file that may be gone
        data["chat_template"] = escaped(state["options"].get("chat_template"))
    if "architecture" in model:  # which spares HuggingFaceModel a download of weights that would be replaced
        model["architecture"] = escaped(plain(checkpoint.get("hyper_parameters", {}).get("architecture")))
    settings, moved = (settings, []) if _is_trusted() else vetted(settings)
    return SavedRun(settings, folder, moved)


def under(folder: Path, name: str) -> str:
    """A path as seen from ``folder``. In a chained URL, the path is the last part."""
    chain, mark, path = name.rpartition("::")
    return f"{chain}{mark}{folder / path}"


def typed_value(key: str, arguments: Sequence[str]) -> Any:
    """What the command line sets a key to, before Hydra has started. Of a sweep, the first value."""
    given = [argument for argument in arguments if argument.lstrip("+").startswith(f"{key}=")]
    if not given:
        return None
    override = OverridesParser.create().parse_override(given[-1])
    return next(iter(override.sweep_iterator())) if override.is_sweep_override() else override.value()


def _is_trusted() -> bool:
    return typed_value("trust_checkpoint", sys.argv[1:]) in (True, 1)


def _make_room(settings: dict[str, Any], key: str) -> None:
    """Let an override be typed as for a new run, whether or not the checkpoint has its key."""
    *groups, option = key.removeprefix("+").split(".")
    saved: Any = settings
    for group in groups:
        saved = saved.get(group) if isinstance(saved, dict) else None
    if not isinstance(saved, dict):
        return
    if key.startswith("+"):
        if not isinstance(saved.get(option), dict):
            saved.pop(option, None)
    elif len(groups) == 1 and (folder := files(CONFIG_PACKAGE) / groups[0]).is_dir():
        for shipped in (yaml.safe_load(file.read_bytes()) for file in folder.iterdir()):
            if option in shipped and shipped.get("_target_") == saved.get("_target_"):
                saved.setdefault(option, None)


def _found_from_here(split: Any, folder: Path) -> Any:
    """Point relative paths at the folder that the saved run started in, unless they are found here too."""
    if isinstance(split, dict) and "path" in split:  # a CorpusFile, whose other options are no paths
        return split | {"path": _found_from_here(split["path"], folder)}
    if isinstance(split, dict):
        return {key: _found_from_here(value, folder) for key, value in split.items()}
    if isinstance(split, list):
        return [_found_from_here(value, folder) for value in split]
    if isinstance(split, str) and not _finds(split, Path.cwd()) and _finds(split, folder):
        return under(Path(escaped(str(folder))), split)
    return split


def _finds(pattern: str, folder: Path) -> bool:
    pattern = unescaped(pattern).rpartition("::")[2]
    return bool(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207 - a pattern may be absolute


def _primary_config(command: str, settings: dict[str, Any]) -> DictConfig:
    """The command's config, with an option called ``saved`` chosen in each group, so that overrides work as ever."""
    own: Any = OmegaConf.to_container(OmegaConf.create((files(CONFIG_PACKAGE) / f"{command}.yaml").read_text("utf-8")))
    defaults = own.pop("defaults")
    if command != "train":  # the command's own keys, such as output, are not the checkpoint's to choose
        settings = {key: value for key, value in settings.items() if key not in (*_TRAINING_ONLY, *own)}
    for choice in defaults:
        group = next(iter(choice)) if isinstance(choice, dict) else None
        if group == "trainer" and group in settings:
            choice[group] = None  # trainer=ddp then changes the devices, and leaves the rest as it was saved
        elif group in settings:
            options = {key: value for key, value in (settings.pop(group) or {}).items() if key != "defaults"}
            ConfigStore.instance().store("saved", options, group=group)
            choice[group] = "saved"
    kept = [{f"override {group}": "saved"} for group in ("model", "tokenizer")]  # whatever data= would choose
    primary = OmegaConf.merge(own, settings, {"defaults": defaults + kept})
    assert isinstance(primary, DictConfig)
    return primary
