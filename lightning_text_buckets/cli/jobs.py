"""What each command does with its config."""

import itertools
import json
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig, OmegaConf
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint
from pytorch_lightning.utilities.model_helpers import is_overridden
from rich.console import Console

from lightning_text_buckets.arguments import one_of, whole_number
from lightning_text_buckets.callbacks.lr_finder import LRFinder
from lightning_text_buckets.callbacks.ordered_predictions import OrderedPredictions
from lightning_text_buckets.cli import saved_config
from lightning_text_buckets.cli.best import KeepBest
from lightning_text_buckets.cli.build import (
    build_data,
    build_enabled,
    build_model,
    build_trainer,
    check_type,
    data_node,
    enabled_nodes,
    model_node,
    prepare,
    resolved,
    run_folder,
)
from lightning_text_buckets.cli.checkpoints import KeepConfig, LastCheckpoint
from lightning_text_buckets.cli.class_scores import WriteClassScores
from lightning_text_buckets.cli.cluster import JobAttempt, launched_rank
from lightning_text_buckets.cli.inputs import checked_output
from lightning_text_buckets.cli.kernels import Compile, CudnnAttention
from lightning_text_buckets.cli.monitors import CheckMonitors, monitors_of
from lightning_text_buckets.cli.overrides import was_typed
from lightning_text_buckets.cli.restarts import Restarts
from lightning_text_buckets.cli.sharded import CheckSharding, check_resumable
from lightning_text_buckets.cli.signals import StopOnSignal
from lightning_text_buckets.cli.trust import check_targets
from lightning_text_buckets.cli.unused_options import unused_options
from lightning_text_buckets.datamodules.base import TextDataModule

_NOT_STREAMED: dict[str, Any] = {"streaming": False, "steps_per_epoch": None}


def train(config: DictConfig, attempt: JobAttempt | None) -> None:
    resolved(config)
    if _tests_best(config) and "best_checkpoint" in (config.get("callbacks") or {}):
        config.callbacks.best_checkpoint.enabled = True
    parts = {"data": data_node(config), "model": model_node(config), "trainer": config.trainer}
    check_targets(config, parts | enabled_nodes(config, "callbacks") | enabled_nodes(config, "logger"))
    whole_number("seed", config.seed, 0)
    pl.seed_everything(config.seed, verbose=False)
    data = build_data(config)
    _require_split(data, "train")
    validated, restarts, stop = _LastValidation(), Restarts(attempt), StopOnSignal()
    trainer = _trainer_to_fit(config, data, [validated, restarts, stop])
    ckpt_path = restarts.find_checkpoint(trainer) or config.ckpt_path
    with stop.handling(trainer):
        _fit_and_test(config, data, trainer, ckpt_path, validated)


def _fit_and_test(
    config: DictConfig, data: TextDataModule, trainer: pl.Trainer, ckpt_path: str | None, validated: "_LastValidation"
) -> None:
    if ckpt_path is not None and Path(str(ckpt_path)).exists():
        check_resumable(trainer, ckpt_path)
        if state := saved_config.read_checkpoint(str(ckpt_path)).get(type(data).__qualname__):
            data.adopt(state)
    if not launched_rank():
        OmegaConf.save(config, run_folder() / "config.yaml", resolve=True)
        _set_aside(run_folder() / "metrics.csv")
    prepare(data, "fit", "test")
    model = build_model(config, data)
    if ckpt_path is None and (check_lengths := getattr(model, "check_lengths", None)):
        check_lengths(data, "test")  # which would otherwise fail only after training
    untested = data.has_split("test") and not is_overridden("test_step", model)
    note = f"data.test is not evaluated, since {type(model).__name__} has no test_step. Add one, or set data.test=null."
    if untested and not launched_rank():
        warnings.warn(note, stacklevel=1)

    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
    metrics, best = dict(trainer.callback_metrics), _best_path(trainer) if _tests_best(config) else None
    options: dict[str, Any] = {"datamodule": data, "ckpt_path": best, "weights_only": True, "verbose": False}
    is_scored = validated.step == trainer.global_step  # not if max_steps cut an epoch short, or none was left
    if data.has_split("val") and is_overridden("validation_step", model) and (best or not is_scored):
        trainer.validate(model, **options)
        metrics |= trainer.callback_metrics
    if data.has_split("test") and not untested:
        trainer.test(model, **options)
        metrics |= trainer.callback_metrics
    if best and validated.step is None:  # no validation loaded it here: there is none, or ddp_spawn ran it elsewhere
        trainer.strategy.load_model_state_dict(trainer.strategy.load_checkpoint(best, weights_only=True))
    _export(config, model)
    if trainer.is_global_zero:
        _conclude(metrics)
        if saving := data.describe_saving(trainer.world_size):
            print(saving)
        if untested:
            print(note)


def test(config: DictConfig) -> None:
    data = _restored_data(config, "test")
    if not launched_rank():
        OmegaConf.save(config, run_folder() / "config.yaml")
    prepare(data, "test")
    trainer, model = _trainer_to_evaluate(config, WriteClassScores(run_folder())), build_model(config, data)
    if not is_overridden("test_step", model):
        raise ValueError(f"{type(model).__name__} has no test_step, so it cannot be tested")
    trainer.test(model, datamodule=data, ckpt_path=config.ckpt_path, weights_only=True, verbose=False)
    if trainer.is_global_zero:
        _conclude(trainer.callback_metrics)


def predict(config: DictConfig) -> None:
    data = _restored_data(config, "predict")
    writer = OrderedPredictions(checked_output(config, data), scores=_flag(config, "scores"))
    prepare(data, "predict")
    trainer, model = _trainer_to_evaluate(config, writer), build_model(config, data)
    trainer.predict(model, datamodule=data, ckpt_path=config.ckpt_path, weights_only=True, return_predictions=False)
    if trainer.is_global_zero:
        print(f"The predictions are in {writer.path}")


def report(config: DictConfig) -> None:
    check_targets(config, {"data": data_node(config, **_NOT_STREAMED)})
    data = build_data(config, **_NOT_STREAMED)
    _require_split(data, "train")
    output = checked_output(config, data)
    prepare(data, "fit")
    found = data.report(config.world_size)
    Console().print(found)
    output.parent.mkdir(parents=True, exist_ok=True)
    found.plot(output)
    print(f"The plot is in {output}")


class _LastValidation(pl.Callback):
    """Knows the step of the last whole validation in this process."""

    step: int | None = None

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.step = trainer.global_step


def _restored_data(config: DictConfig, split: str) -> TextDataModule:
    """A DataModule of one split, with the tokenizers and the classes of the checkpoint."""
    if config.ckpt_path is None:
        raise ValueError("ckpt_path is not set: give it the last.ckpt of a run of ltb-train")
    checkpoint = saved_config.read_checkpoint(str(config.ckpt_path))
    replaced = dict.fromkeys(unused_options(config, checkpoint, split)) | _NOT_STREAMED
    check_targets(config, {"data": data_node(config, **replaced), "model": model_node(config)})
    pl.seed_everything(whole_number("seed", config.seed, 0), verbose=False)  # for generation that samples
    # The configs spell out these defaults, and a DataModule takes the checkpoint's only for what it is not given.
    data = build_data(config, [name for name in ("max_length", "task") if not was_typed(f"data.{name}")], **replaced)
    _require_split(data, split)
    if type(data).__qualname__ not in checkpoint:
        raise ValueError(f"{config.ckpt_path} was not saved with a {type(data).__qualname__}; choose its data=")
    data.load_state_dict(checkpoint[type(data).__qualname__])
    return data


def _trainer_to_evaluate(config: DictConfig, writer: pl.Callback) -> pl.Trainer:
    callbacks = [writer, CheckSharding(), CudnnAttention(_flag(config, "cudnn_attention"))]
    return build_trainer(config, callbacks=callbacks, logger=False, enable_checkpointing=False)


def _tests_best(config: DictConfig) -> bool:
    chosen = one_of("test_checkpoint", config.get("test_checkpoint", "last"), ("last", "best"))
    return chosen == "best" and not config.trainer.get("fast_dev_run")


def _best_savers(callbacks: list[Any]) -> list[ModelCheckpoint]:
    return [each for each in callbacks if isinstance(each, ModelCheckpoint) and each.monitor]


def _best_path(trainer: pl.Trainer) -> str | None:
    if not (path := _best_savers(trainer.checkpoint_callbacks)[0].best_model_path):
        warnings.warn("Training ended before any checkpoint was scored, so the last weights are used.", stacklevel=1)
    return path or None


def _export(config: DictConfig, model: Any) -> None:
    if _flag(config, "export", True) and hasattr(model, "save_pretrained") and not config.trainer.get("fast_dev_run"):
        try:
            model.save_pretrained(run_folder() / "model")
        except NotImplementedError as error:
            warnings.warn(f"{error}, so the run has no model/.", stacklevel=1)


def _require_split(data: TextDataModule, split: Any) -> None:
    if not data.has_split(split):
        raise ValueError(f"data.{split} is not set: give it a file, as in data.{split}={split}.csv")


def _flag(config: DictConfig, key: str, default: bool = False) -> bool:
    value = config.get(key, default)
    check_type(key, value, bool)
    return bool(value)


def _set_aside(log: Path) -> None:
    """Lightning's CSVLogger would delete the log of a run that is resumed in its own folder."""
    if log.exists():
        names = (log.with_suffix(f".{number}{log.suffix}") for number in itertools.count(1))
        log.rename(next(name for name in names if not name.exists()))


def _trainer_to_fit(config: DictConfig, data: TextDataModule, extra: list[pl.Callback]) -> pl.Trainer:
    unwanted: list[type] = []
    if config.model.get("lr") is not None:
        unwanted.append(LRFinder)
    if config.trainer.get("enable_checkpointing") is False or config.trainer.get("fast_dev_run"):
        unwanted.append(Checkpoint)
    callbacks = [each for each in build_enabled(config, "callbacks") if not isinstance(each, tuple(unwanted))]
    callbacks.sort(key=lambda each: isinstance(each, LastCheckpoint))  # last, so that it saves the new best score
    own = [KeepConfig(saved_config.describe(config)), KeepBest(), CheckSharding()]
    own.append(CudnnAttention(_flag(config, "cudnn_attention")))
    if _tests_best(config) and not _best_savers(callbacks):
        raise ValueError(
            "test_checkpoint=best needs callbacks.best_checkpoint, or another ModelCheckpoint with a monitor"
        )
    given: dict[str, Any] = {} if data.has_split("val") else {"limit_val_batches": 0}
    if monitors_of(callbacks):
        own.append(CheckMonitors())
        given["num_sanity_val_steps"] = config.trainer.get("num_sanity_val_steps") or 1
    if _flag(config, "compile"):
        own.append(Compile(config.get("compile_backend", "inductor")))
    return build_trainer(
        config,
        callbacks=[*own, *callbacks, *extra],
        logger=build_enabled(config, "logger") or False,
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        **given,
    )


def _conclude(logged: dict[str, Any]) -> None:
    metrics = {name: float(value) for name, value in logged.items()}
    (run_folder() / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
    print(f"\nThe run is in {run_folder()}")
    for name, value in metrics.items():
        if name.startswith(("val", "test")):
            print(f"  {name:<{max(map(len, metrics))}}  {value:.4f}")
