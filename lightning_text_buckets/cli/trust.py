"""Tells which code a checkpoint's config would run, and refuses it if asked. Nothing that it names is imported."""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

import lightning_text_buckets
from lightning_text_buckets.cli import saved_config
from lightning_text_buckets.cli.build import check_type, resolved
from lightning_text_buckets.cli.cluster import launched_rank
from lightning_text_buckets.cli.overrides import leaves, typed_values


def check_targets(config: DictConfig, nodes: Mapping[str, Any]) -> None:
    """Print, or refuse, the checkpoint's outside targets in ``nodes``: all that the command will build, by key."""
    trusted = config.get("trust_checkpoint", True)
    check_type("trust_checkpoint", trusted, bool)
    if not trusted and config.ckpt_path is not None and Path(str(config.ckpt_path)).is_dir():
        raise ValueError(
            f"{config.ckpt_path} is a sharded checkpoint, whose index is a pickle that can run code. "
            "trust_checkpoint=false refuses it."
        )
    if (saved := saved_config.saved_run(config)) is None:
        return
    written = _targets(leaves(OmegaConf.to_container(config))) - _targets(leaves(saved.settings))
    users = written | _targets(typed_values().items())
    outside = [
        f"  {ascii(key.removesuffix('._target_'))[1:-1]}: {ascii(str(value))[1:-1]}"  # no control codes for a terminal
        for key, value in leaves({key: resolved(node) for key, node in nodes.items()})
        # Hydra resolves once more as it builds, so an escaped interpolation may yet become a target.
        if "${" in str(value) or (_is_target(key) and str(value) not in users and not _is_ours(str(value)))
    ]
    if not outside:
        return
    message = "\n".join([f"{config.ckpt_path} names code from outside lightning-text-buckets:", *outside])
    if not trusted:
        raise ValueError(
            f"{message}\ntrust_checkpoint=false refuses it. Override those keys or, if you would run a program "
            "from the checkpoint's author, pass trust_checkpoint=true."
        )
    if not launched_rank():
        print(f"{message}\nIt will now run. trust_checkpoint=false refuses it.", file=sys.stderr, flush=True)


def _is_target(key: str) -> bool:
    return key.endswith("._target_")


def _targets(values: Iterable[tuple[str, Any]]) -> set[str]:
    return {str(value) for key, value in values if _is_target(key)}


def _is_ours(target: str) -> bool:
    """Whether our own configs name it, or it is a public class in a module of ours.

    The package's name in front is not enough: ``cli.launch.os.system`` leads out of it, and a private function
    may call whatever it is given.
    """
    module, _, name = target.removesuffix(".from_data").rpartition(".")
    is_public = name in dir(lightning_text_buckets) or any(
        each.endswith(f".{name}.from_data") for each in _shipped_targets()
    )
    return target in _shipped_targets() or (is_public and module in _own_modules())


@cache
def _shipped_targets() -> set[str]:
    configs = Path(str(files(saved_config.CONFIG_PACKAGE))).rglob("*.yaml")
    return _targets(leaves({"conf": [yaml.safe_load(file.read_bytes()) for file in configs]}))


@cache
def _own_modules() -> set[str]:
    package = Path(lightning_text_buckets.__file__).parent
    paths = (file.relative_to(package.parent).with_suffix("") for file in package.rglob("*.py"))
    return {".".join(path.parts).removesuffix(".__init__") for path in paths}
