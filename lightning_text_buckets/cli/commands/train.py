"""The job of ``ltb-train``."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig

from lightning_text_buckets.cli.checkpoints import KeepConfig, LastCheckpoint, check_root_dir, save_shards_whole
from lightning_text_buckets.cli.cluster.launchers import JobAttempt, launched_rank
from lightning_text_buckets.cli.cluster.restarts import Restarts
from lightning_text_buckets.cli.cluster.sharded import CheckSharding, check_exportable, check_resumable
from lightning_text_buckets.cli.cluster.signals import StopOnSignal
from lightning_text_buckets.cli.commands.best import (
    KeepBest,
    complete_best_checkpoint,
    tested_saver,
)
from lightning_text_buckets.cli.commands.kernels import Compile, CudnnAttention
from lightning_text_buckets.cli.commands.monitors import CheckMonitors, monitors_of
from lightning_text_buckets.cli.commands.packing import settle_batching
from lightning_text_buckets.cli.commands.rates import with_rates
from lightning_text_buckets.cli.commands.results import GuardResults, PrintSteps, set_aside, write_metrics
from lightning_text_buckets.cli.config import saved_config
from lightning_text_buckets.cli.config.build import (
    build_data,
    build_enabled,
    build_model,
    build_trainer,
    data_node,
    enabled_nodes,
    flag,
    model_node,
    prepare,
    require_split,
    resolved,
    run_folder,
)
from lightning_text_buckets.cli.config.optimization import check_optimization
from lightning_text_buckets.cli.config.overrides import was_typed
from lightning_text_buckets.cli.config.redaction import save_config
from lightning_text_buckets.cli.config.trust import check_targets
from lightning_text_buckets.cli.namespaces import Callback, Checkpoint, ModelCheckpoint, is_overridden
from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.core.reference import ReferenceObjective
from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.datamodules.base import TextDataModule


def run(config: DictConfig, attempt: JobAttempt | None) -> None:
    resolved(config)
    description = saved_config.describe(config)  # without what follows from it, since a resume may differ
    complete_best_checkpoint(config)
    parts = {"data": data_node(config), "model": model_node(config), "trainer": config.trainer}
    check_targets(config, parts | enabled_nodes(config, "callbacks") | enabled_nodes(config, "logger"))
    check_optimization(config)
    whole_number("seed", config.seed, 0)
    pl.seed_everything(config.seed, verbose=False)
    data = build_data(config)
    require_split(data, "train")
    validated, restarts, stop = _LastValidation(), Restarts(attempt), StopOnSignal()
    callbacks, saver = _callbacks_to_fit(config)
    trainer = _trainer_to_fit(config, data, [KeepConfig(description), *callbacks, validated, restarts, stop])
    ckpt_path = restarts.find_checkpoint(trainer) or config.ckpt_path
    if not launched_rank():
        check_root_dir(trainer, ckpt_path)
    with stop.handling(trainer):
        model = _set_up(config, description, data, trainer, ckpt_path)
        _fit_and_test(config, data, model, trainer, ckpt_path, validated, saver)


def _set_up(
    config: DictConfig, description: dict[str, Any], data: TextDataModule, trainer: pl.Trainer, ckpt_path: str | None
) -> Any:
    """Read the data, and return the model. The config and its ``description`` get the policy that was chosen."""
    resumed = None if ckpt_path is None else _adopt_checkpoint(data, trainer, ckpt_path)
    if not launched_rank():
        save_config(config, run_folder() / "config.yaml")
        set_aside(run_folder() / "metrics.csv")  # which Lightning's CSVLogger would delete
    prepare(data, "fit", "test", trainer=trainer)
    model = build_model(config, data)
    if settle_batching(config, data, model, resumed):
        description["config"]["batching"] = saved_config.describe(config)["config"]["batching"]
        if not launched_rank():
            save_config(config, run_folder() / "config.yaml")
    return model


def _adopt_checkpoint(data: TextDataModule, trainer: pl.Trainer, path: str) -> dict[str, Any]:
    """Give the data what the checkpoint knows of it, and return the checkpoint's config, if it has one."""
    if not Path(str(path)).exists():
        return {}
    check_resumable(trainer, path)
    checkpoint = saved_config.read_checkpoint(str(path))
    if state := checkpoint.get(type(data).__qualname__):
        data.adopt(state)
    return dict(checkpoint.get(saved_config.CHECKPOINT_KEY, {}).get("config", {}))


def _fit_and_test(
    config: DictConfig,
    data: TextDataModule,
    model: Any,
    trainer: pl.Trainer,
    ckpt_path: str | None,
    validated: "_LastValidation",
    saver: ModelCheckpoint | None,
) -> None:
    if ckpt_path is None and (check_lengths := getattr(model, "check_lengths", None)):
        check_lengths(data, "test")  # which would otherwise fail only after training
    scored = _scored_splits(config, data, model)
    exports = _will_export(config, trainer, model)

    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
    metrics, best = dict(trainer.callback_metrics), (saver and saver.best_model_path) or None
    tested = best or _with_reference(trainer, model)
    options: dict[str, Any] = {"datamodule": data, "ckpt_path": tested, "weights_only": True, "verbose": False}
    is_scored = validated.step == trainer.global_step  # not if max_steps cut an epoch short, or none was left
    # The last validation stands in for a test, and gives a sweep its score.
    is_deferred = getattr(model, "defers_generation", False) and (
        "test" not in scored or config.get("optimized_metric")
    )
    if "val" in scored and (best or not is_scored or is_deferred):
        _keep_spawned_log(trainer)
        trainer.validate(model, **options)
        metrics |= trainer.callback_metrics
    if saver and not best and saver.monitor not in metrics:  # or else the last weights are the only ones with a score
        raise ValueError(
            f"monitor={saver.monitor} was never logged, so no weights are the best. To test the last ones, run "
            f"ltb-train ckpt_path={run_folder() / 'last.ckpt'} test_checkpoint=last"
        )
    if "test" in scored:
        _keep_spawned_log(trainer)
        trainer.test(model, **options)
        metrics |= trainer.callback_metrics
    if trainer.is_global_zero:
        write_metrics(run_folder(), metrics, data)
        if saver:
            print(f"These are the scores of {best or 'the last weights'}, the best by {saver.monitor}.")
        if saving := data.describe_saving(trainer.world_size):
            print(saving)
    if exports:
        if best and validated.step is None:  # no validation loaded it: there is none, or ddp_spawn ran it elsewhere
            trainer.strategy.load_model_state_dict(trainer.strategy.load_checkpoint(best, weights_only=True))
        for name, save in getattr(model, "exports", {"model": model.save_pretrained}).items():
            _export(trainer, save, run_folder() / name)


def _with_reference(trainer: pl.Trainer, model: Any) -> Path | None:
    """Spawned ranks send back only their weights, so a model that has a reference is scored from its checkpoint."""
    has_reference = isinstance(getattr(model, "objective", None), ReferenceObjective)
    is_saved = any(isinstance(each, LastCheckpoint) for each in trainer.checkpoint_callbacks)
    return run_folder() / "last.ckpt" if has_reference and is_saved and lightning_state.spawns_ranks(trainer) else None


class _LastValidation(Callback):
    """Knows the step of the last whole validation in this process."""

    step: int | None = None

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.step = trainer.global_step


def _scored_splits(config: DictConfig, data: TextDataModule, model: pl.LightningModule) -> list[str]:
    """The splits that the model can score. Any other is an error, unless a resumed run already trained with it."""
    scored = []
    splits: Any = ("val", "validation_step", ("val", "val_fraction", "fold")), ("test", "test_step", ("test",))
    for split, step, keys in splits:
        if not data.has_split(split):
            continue
        if is_overridden(step, model):
            scored.append(split)
        elif saved_config.saved_run(config) is None or any(was_typed(f"data.{key}") for key in keys):
            remedy = " ".join(f"data.{key}=null" for key in keys if config.data.get(key) is not None)
            raise ValueError(
                f"{type(model).__name__} has no {step}, so the {split} split would not be scored. "
                f"Add one, or set {remedy or f'data.{split}=null'}."
            )
    return scored


def _will_export(config: DictConfig, trainer: pl.Trainer, model: Any) -> bool:
    """Raises now for an export that would fail after training."""
    if not flag(config, "export", True) or not hasattr(model, "save_pretrained") or config.trainer.get("fast_dev_run"):
        return False
    check_exportable(trainer, model)
    if hasattr(model, "export_tokenizer"):
        model.export_tokenizer()
    return True


def _export(trainer: pl.Trainer, save: Callable[..., None], folder: Path) -> None:
    """Every rank must call this. The ``save_pretrained`` of a user's model may not write whole by itself."""
    with atomic_write(folder) if trainer.is_global_zero else nullcontext() as new:
        save(trainer.strategy.broadcast(new))
        trainer.strategy.barrier()


def _keep_spawned_log(trainer: pl.Trainer) -> None:
    """Under ``ddp_spawn`` each stage gets a new CSVLogger, which would delete the log of the stage before."""
    if lightning_state.spawns_ranks(trainer) and not launched_rank():
        set_aside(run_folder() / "metrics.csv")


def _callbacks_to_fit(config: DictConfig) -> tuple[list[Any], ModelCheckpoint | None]:
    """The config's callbacks, and the one among them whose best checkpoint is tested."""
    built = build_enabled(config, "callbacks")
    saver = tested_saver(config, built)
    callbacks = [each for each in built.values() if each is not saver]
    if config.trainer.get("enable_checkpointing") is False or config.trainer.get("fast_dev_run"):
        callbacks = [each for each in callbacks if not isinstance(each, Checkpoint)]
    callbacks.sort(key=lambda each: isinstance(each, LastCheckpoint))  # last, so that it saves the new best score
    # Under ddp_spawn, only the first checkpoint callback learns its best path from the ranks.
    return [KeepBest(saver), *filter(None, [saver]), *with_rates(config, callbacks)], saver


def _trainer_to_fit(config: DictConfig, data: TextDataModule, callbacks: list[Any]) -> pl.Trainer:
    own = [CheckSharding(), CudnnAttention(flag(config, "cudnn_attention")), PrintSteps()]
    own.append(GuardResults(run_folder()))
    given: dict[str, Any] = {} if data.has_split("val") else {"limit_val_batches": 0}
    if monitors_of(callbacks) and flag(config, "check_monitors", True):
        own.append(CheckMonitors())
        given["num_sanity_val_steps"] = config.trainer.get("num_sanity_val_steps") or 1
    if flag(config, "compile"):
        own.append(Compile(config.get("compile_backend", "inductor")))
    trainer = build_trainer(
        config,
        callbacks=[*own, *callbacks],
        logger=list(build_enabled(config, "logger").values()) or False,
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        **given,
    )
    save_shards_whole(trainer)
    return trainer
