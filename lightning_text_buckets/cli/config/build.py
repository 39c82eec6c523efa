"""From a config to the DataModule, the model and the Trainer."""

import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import pytorch_lightning as pl
from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, open_dict

from lightning_text_buckets.cli.checkpoints import CheckpointFiles
from lightning_text_buckets.cli.cluster.engines import stand_ins
from lightning_text_buckets.cli.cluster.launchers import launched_rank
from lightning_text_buckets.cli.cluster.sharded import refuse_deepspeed
from lightning_text_buckets.cli.commands.monitors import monitor_options
from lightning_text_buckets.cli.commands.rates import without_null_rates
from lightning_text_buckets.cli.config.hyperparameters import CleanHyperparameters
from lightning_text_buckets.cli.config.interpolations import map_texts, resolved as resolved
from lightning_text_buckets.cli.namespaces import (
    STANDALONE,
    UNIFIED,
    LightningModule,
    in_namespace,
    lightning_class,
    namespaces_of,
)
from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.hooks import SPLITS_OF_STAGE

NOT_STREAMED: dict[str, Any] = {"streaming": False, "steps_per_epoch": None}

_PLAIN_TYPES = {bool: "true or false", int: "an integer", float: "a number", str: "text", NoneType: "null"}
_FACTS_OF_DATA = ("vocab_size", "num_classes", "pad_id")
_KEYS_OF_HYDRA = ("_target_", "_args_", "_convert_", "_partial_", "_recursive_")


def run_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def flag(config: DictConfig, key: str, default: bool = False) -> bool:
    value = config.get(key, default)
    check_type(key, value, bool)
    return bool(value)


def require_split(data: TextDataModule, split: Any) -> None:
    if not data.has_split(split):
        raise ValueError(f"data.{split} is not set: give it a file, as in data.{split}={split}.csv")


def data_node(config: DictConfig, **replaced: Any) -> Any:
    """The DataModule's config, with ``replaced`` in the place of those options that it has."""
    return _edited(config.data, {key: value for key, value in replaced.items() if key in config.data})


def model_node(config: DictConfig) -> Any:
    return _edited(config.model, {}, without=("max_suggested_lr",))


def enabled_nodes(config: DictConfig, group: str) -> dict[str, Any]:
    """The configs of the callbacks or the loggers, by key, but for those with ``enabled: false``."""
    nodes = {}
    for name, node in (config.get(group) or {}).items():
        key = f"{group}.{name}"
        enabled = node.get("enabled", True) if isinstance(node, DictConfig) else node is not None
        check_type(f"{key}.enabled", enabled, bool)
        if enabled:
            nodes[key] = _edited(node, monitor_options(node), without=("enabled",))
    return nodes


def build_data(config: DictConfig, **replaced: Any) -> TextDataModule:
    """The DataModule of ``data_node``."""
    data = build_node(data_node(config, **replaced), "data")
    if not isinstance(data, TextDataModule):
        raise ValueError(f"data must be a text DataModule, such as ClassificationDataModule, got {data!r}")
    return data


def build_model(config: DictConfig, data: TextDataModule) -> Any:
    """The LightningModule, given whichever of ``data``, ``vocab_size``, ``num_classes`` and ``pad_id`` it asks for."""
    options = _with_facts(without_null_rates(_options(model_node(config), "model")), data)
    model = _call(_partial(options, "model"), "model")
    if not isinstance(model, LightningModule):
        raise ValueError(f"model must be a LightningModule, got a {type(model).__name__}")
    if _namespace(config) not in (own := namespaces_of(type(model))):
        raise ValueError(f"{options['_target_']} gives a module of {own[0]}, so set trainer._target_={own[0]}.Trainer")
    return model


def build_trainer(config: DictConfig, **given: Any) -> pl.Trainer:
    for package in STANDALONE, UNIFIED:  # which advertise their services in every run
        logging.getLogger(f"{package}.utilities.rank_zero").addFilter(lambda record: "Tip:" not in str(record.msg))
    refuse_deepspeed(config.trainer.get("strategy"))
    make = _partial_beside_model(config, config.trainer, "trainer")
    given["callbacks"] = [CleanHyperparameters(config), *given.get("callbacks", ())]
    trainer = _call(make, "trainer", **{"default_root_dir": str(run_folder())} | make.keywords | given)
    lightning_state.ignore_hpc_checkpoints(trainer)
    lightning_state.leave_signals_alone(trainer)
    if type(trainer.strategy.checkpoint_io) is lightning_class("plugins.TorchCheckpointIO", trainer):
        trainer.strategy.checkpoint_io = CheckpointFiles()  # unless a strategy or a plugin has brought its own
    return trainer


def build_enabled(config: DictConfig, group: str) -> dict[str, Any]:
    """The callbacks or the loggers of ``enabled_nodes``, by key."""
    nodes = enabled_nodes(config, group)
    return {key: _call(_partial_beside_model(config, node, key), key) for key, node in nodes.items()}


def build_node(node: Any, key: str) -> Any:
    """What a config's ``_target_`` gives for its options."""
    return _call(_partial(_options(node, key), key), key)


def prepare(data: TextDataModule, *stages: str, trainer: pl.Trainer | None = None) -> None:
    """Read the data before any training. The first rank reports a bad file, and the others only take their share.

    Where ``trainer`` is yet to start the other ranks, as many processes stand in for them.
    """
    splits: Any = [split for stage in stages for split in SPLITS_OF_STAGE[stage]]

    def take_share() -> None:
        with suppress(Exception):
            data.fill_cache(splits=splits)

    if launched_rank():
        take_share()
        return
    cluster = getattr(trainer and trainer.strategy, "cluster_environment", None)
    later_ranks = trainer.num_devices - 1 if trainer and cluster and not cluster.creates_processes_externally else 0
    with stand_ins(take_share, later_ranks):
        for stage in stages:
            _call(data.setup, "data", stage=stage)


def _namespace(config: DictConfig) -> str:
    """The namespace of the model's class. For a function, or a class of both, the Trainer's target chooses."""
    for key in "model", "trainer":
        kind = _receiver(get_object(target)) if (target := OmegaConf.select(config, f"{key}._target_")) else None
        if isinstance(kind, type) and len(own := namespaces_of(kind)) == 1:
            return own[0]
    return STANDALONE


def _partial_beside_model(config: DictConfig, node: Any, key: str) -> Any:
    """``_partial``, with Lightning's own classes taken from the model's namespace."""
    namespace = _namespace(config)
    options = _options(node, key)
    return _partial(
        map_texts(options, lambda keys, text: in_namespace(text, namespace) if keys[-1] == "_target_" else text), key
    )


def _with_facts(options: Any, data: TextDataModule, is_part: bool = False) -> Any:
    """A model's options, with what only the data knows.

    A part, such as a nested ``net``, may have defaults that mean something else. So it gets only the facts that it
    cannot do without, and those that its config leaves null.
    """
    if isinstance(options, list):
        return [_with_facts(item, data, True) for item in options]
    if not isinstance(options, dict):
        return options
    if options.get("_recursive_", True):
        options = {name: _with_facts(value, data, True) for name, value in options.items()}
    if not isinstance(options.get("_target_"), str):
        return options
    asked = {name for name, value in options.items() if value is None}
    if not (is_part and (options.get("_partial_") or options.get("_args_"))):
        with suppress(ValueError):  # a builtin has no signature
            parameters = inspect.signature(get_object(options["_target_"])).parameters.values()
            asked |= {each.name for each in parameters if not is_part or each.default is each.empty} - options.keys()
    facts = {name: getattr(data, name) for name in _FACTS_OF_DATA if name in asked and hasattr(data, name)}
    return options | facts | ({"data": data} if "data" in asked else {})


def _receiver(target: Any) -> Any:
    """A classmethod such as ``from_data`` hands its options on to the class."""
    return target.__self__ if inspect.ismethod(target) else target


def _edited(node: Any, changes: Mapping[str, Any], without: tuple[str, ...] = ()) -> Any:
    if not isinstance(node, DictConfig):
        return node
    node = node.copy()
    with open_dict(node):
        for key in without:
            if key in node:
                del node[key]
        for key, value in changes.items():
            node[key] = value
    return node


def _options(node: Any, key: str) -> Any:
    if not isinstance(node, DictConfig) or "_target_" not in node:
        raise ValueError(f"{key} must be a config with a _target_, got {node!r:.80}")
    return resolved(node)


def _partial(options: dict[str, Any], key: str) -> Any:
    """The target with its options, which are built, and checked where the target annotates a plain type."""
    target = get_object(options["_target_"])
    names = dict.fromkeys(name for name in options if name not in _KEYS_OF_HYDRA)
    _call(inspect.signature(target).bind_partial, key, **names)  # so that an unknown option is not built
    make = _bound(options, key)
    parameters = inspect.signature(_receiver(target)).parameters
    for name in make.keywords.keys() & parameters.keys():
        check_type(f"{key}.{name}", make.keywords[name], parameters[name].annotation)
    return make


def _bound(options: dict[str, Any], key: str) -> "partial[Any]":
    """Hydra's ``instantiate`` would resolve the options again, and so take escaped text for an interpolation."""
    target = get_object(options["_target_"])
    given = {name: value for name, value in options.items() if name not in _KEYS_OF_HYDRA}
    arguments = list(options.get("_args_", ()))
    if options.get("_recursive_", True):
        arguments, given = _built(arguments, f"{key}._args_"), _built(given, key)
    return partial(target, *arguments, **given)


def _built(value: Any, key: str) -> Any:
    """Resolved options, with each ``_target_`` among them called."""
    if isinstance(value, list):
        return [_built(item, f"{key}.{place}") for place, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if not isinstance(value.get("_target_"), str):
        return {name: _built(item, f"{key}.{name}") for name, item in value.items()}
    make = _bound(value, key)
    try:
        return make if value.get("_partial_") else make()
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {key}: {error}") from error


def check_type(key: str, value: Any, annotation: Any) -> None:
    allowed = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if any(kind not in list(_PLAIN_TYPES) for kind in allowed):
        return
    converts = type(value) is int and (float in allowed or (bool in allowed and value in (0, 1)))
    if type(value) not in allowed and not converts:
        raise ValueError(f"{key} must be {' or '.join(_PLAIN_TYPES[kind] for kind in allowed)}, got {value!r}")


def _call(make: Callable[..., Any], key: str, /, **options: Any) -> Any:
    try:
        return make(**options)
    except TypeError as error:  # an unknown option, or a value of the wrong kind
        raise ValueError(f"in {key}: {error}") from error
