"""Brings a run's best checkpoints along when it is resumed."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_text_buckets.cli.saved_config import read_checkpoint


class KeepBest(pl.Callback):
    """Copies what each ``ModelCheckpoint`` kept into its new folder, where Lightning would forget the scores."""

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states = checkpoint.get("callbacks", {})
        for saver in trainer.checkpoint_callbacks:
            is_local = isinstance(saver, ModelCheckpoint) and "://" not in str(saver.dirpath)
            if is_local and states.get(saver.state_key, {}).get("monitor"):
                resumed = Path(str(trainer.ckpt_path))
                state = _brought_along(saver, states[saver.state_key], resumed) if trainer.is_global_zero else None
                states[saver.state_key] = trainer.strategy.broadcast(state)


def _brought_along(saver: Any, state: dict[str, Any], resumed: Path) -> dict[str, Any]:
    scores = {}
    for saved in map(Path, state["best_k_models"]):
        # The run folder may have been moved, and the run may be resumed from a best checkpoint.
        places = resumed.parent / saved.parent.name / saved.name, saved, resumed.with_name(saved.name)
        if (source := next(filter(Path.exists, places), None)) is None:
            warnings.warn(f"The best checkpoint {saved} is gone, so the best is chosen from here on.", stacklevel=1)
            continue
        # The file knows its own score, and may have been replaced since the resumed checkpoint was saved.
        score = read_checkpoint(str(source))["callbacks"][saver.state_key]["current_score"]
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
    }


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)
