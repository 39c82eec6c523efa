"""Which weights a run tests and exports, and how its best checkpoints follow it when it is resumed."""

import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig, open_dict

from lightning_text_buckets.cli.commands.results import set_aside
from lightning_text_buckets.cli.config.build import run_folder
from lightning_text_buckets.cli.config.interpolations import escaped
from lightning_text_buckets.cli.config.saved_config import read_checkpoint
from lightning_text_buckets.cli.namespaces import Callback, EarlyStopping, ModelCheckpoint, lightning_class
from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.common.atomic import atomic_write

_BEST = "callbacks.best_checkpoint"


def complete_best_checkpoint(config: DictConfig) -> None:
    """Turn ``callbacks.best_checkpoint`` on where it is needed. What it leaves open, it takes from early stopping."""
    nodes = config.get("callbacks") or {}
    if not isinstance(best := nodes.get("best_checkpoint"), DictConfig):
        return
    stopper: Any = next(filter(_is_stopper, nodes.values()), {})
    with open_dict(best):
        if _choice(config) == "best" or (_choice(config) == "auto" and stopper):
            best.enabled = True
        if best.get("monitor") is None:
            best.monitor = escaped(stopper.get("monitor", "val/loss"))
        if best.monitor == stopper.get("monitor") and best.get("mode", "auto") == "auto":
            best.mode = escaped(stopper.get("mode", "auto"))


def tested_saver(config: DictConfig, callbacks: Mapping[str, Any]) -> ModelCheckpoint | None:
    """The callback whose best checkpoint is tested and exported: one of these, or a new one. None tests the last."""
    stopper = next((each for each in callbacks.values() if isinstance(each, EarlyStopping)), None)
    if _choice(config) == "last" or (_choice(config) == "auto" and stopper is None):
        return None
    if config.trainer.get("enable_checkpointing") is False:
        raise ValueError(
            "The best weights are tested, and trainer.enable_checkpointing=false would not keep them. Leave it out, "
            "or set test_checkpoint=last."
        )
    for key, saver in sorted(callbacks.items(), key=lambda item: item[0] != _BEST):
        if isinstance(saver, ModelCheckpoint) and saver.monitor and saver.save_top_k:
            is_chosen = key == _BEST or _choice(config) == "best"
            if is_chosen or (stopper and (saver.monitor, saver.mode) == (stopper.monitor, stopper.mode)):
                return saver
    if stopper is None:
        raise ValueError(f"test_checkpoint=best needs {_BEST}, or another ModelCheckpoint with a monitor")
    make: type[ModelCheckpoint] = lightning_class("callbacks.ModelCheckpoint", stopper)
    return make(run_folder() / "best", "best", stopper.monitor, mode=stopper.mode)


def _choice(config: DictConfig) -> str:
    chosen = one_of("test_checkpoint", config.get("test_checkpoint", "auto"), ("auto", "last", "best"))
    return "last" if config.trainer.get("fast_dev_run") else chosen


def _is_stopper(node: Any) -> bool:
    is_enabled = isinstance(node, DictConfig) and node.get("enabled", True)
    return bool(is_enabled) and str(node.get("_target_")).endswith("EarlyStopping")


class KeepBest(Callback):
    """Copies what each ``ModelCheckpoint`` kept into its new folder, where Lightning would forget the scores."""

    def __init__(self, tested: ModelCheckpoint | None) -> None:
        self._tested = tested

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states = checkpoint.get("callbacks", {})
        for saver in trainer.checkpoint_callbacks:
            is_local = isinstance(saver, ModelCheckpoint) and "://" not in str(saver.dirpath)
            if is_local and (saved := states.get(saver.state_key, {})).get("monitor"):
                resumed = Path(str(trainer.ckpt_path))
                state: Any = _brought_along(saver, saved, resumed) if trainer.is_global_zero else None
                states[saver.state_key], gone = trainer.strategy.broadcast(state)
                if saver is self._tested and saved["best_model_path"] in gone:
                    raise FileNotFoundError(
                        f"The run's best checkpoint {saved['best_model_path']} is gone, so its best weights cannot be "
                        f"tested. Put it back, or beside {resumed}, or set test_checkpoint=last."
                    )
                for path in gone if trainer.is_global_zero else ():
                    warnings.warn(f"The best checkpoint {path} is gone, so another will take its place.", stacklevel=1)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """A run that was killed may have saved a best checkpoint that ``last.ckpt`` does not know of.

        Lightning would keep it under its name, and call the true best ``best-v1.ckpt``.
        """
        own = Path(trainer.default_root_dir, "best")
        for saver in trainer.checkpoint_callbacks if trainer.is_global_zero else ():
            is_new = isinstance(saver, ModelCheckpoint) and saver.filename == "best" and not saver.best_k_models
            if is_new and Path(str(getattr(saver, "dirpath", ""))).resolve() == own.resolve():
                set_aside(own / "best.ckpt")


def _brought_along(saver: Any, state: dict[str, Any], resumed: Path) -> tuple[dict[str, Any], list[str]]:
    """The callback's state for its new folder, and the checkpoints that were not found."""
    scores, gone = {}, []
    for saved in map(Path, state["best_k_models"]):
        # The run folder may have been moved, and the run may be resumed from a best checkpoint.
        places = [resumed.parent / saved.parent.name / saved.name, saved, resumed.with_name(saved.name)]
        places += [Path(f"{place}.old") for place in places]  # a sharded one, of a run killed as it replaced it
        if (source := next(filter(Path.exists, places), None)) is None:
            gone.append(str(saved))
            continue
        # A file may have been replaced since the resumed checkpoint. It knows its score, unless it holds weights alone.
        own = read_checkpoint(str(source)).get("callbacks", {}).get(saver.state_key, {})
        score = own.get("current_score", state["best_k_models"][str(saved)])
        target = Path(saver.dirpath, saved.name)
        if target.resolve() != source.resolve():
            _copy(source, target)
        scores[str(target)] = score
    ranked = sorted(scores, key=scores.__getitem__, reverse=saver.mode == "max") or [""]
    return state | {
        "dirpath": saver.dirpath,
        "best_k_models": scores,
        "best_model_path": ranked[0],
        "best_model_score": scores.get(ranked[0]),
        "kth_best_model_path": ranked[-1],
        "kth_value": scores.get(ranked[-1], saver.kth_value),
        "last_model_path": state["last_model_path"] if state["dirpath"] == saver.dirpath else "",
    }, gone


def _copy(source: Path, target: Path) -> None:
    with atomic_write(target) as new:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, new)
