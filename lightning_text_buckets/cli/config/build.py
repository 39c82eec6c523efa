"""From a config to the DataModule, the model and the Trainer."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import pytorch_lightning as pl
from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object
from omegaconf import DictConfig, open_dict
from pytorch_lightning.plugins import TorchCheckpointIO

from lightning_text_buckets.cli.checkpoints import CheckpointFiles
from lightning_text_buckets.cli.cluster.launchers import launched_rank
from lightning_text_buckets.cli.cluster.sharded import refuse_deepspeed
from lightning_text_buckets.cli.commands.monitors import monitor_options
from lightning_text_buckets.cli.commands.rates import without_null_rates
from lightning_text_buckets.cli.config.hyperparameters import RedactHyperparameters
from lightning_text_buckets.cli.config.interpolations import resolved as resolved
from lightning_text_buckets.cli.config.saved_config import SPLITS
from lightning_text_buckets.corpus import CorpusFile
from lightning_text_buckets.corpus.sets import Mix, NamedSets
from lightning_text_buckets.datamodules import lightning_cluster_state
from lightning_text_buckets.datamodules.base import TextDataModule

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


def build_data(config: DictConfig, omit_if_default: Collection[str] = (), **replaced: Any) -> TextDataModule:
    """The DataModule of ``data_node``. An option in ``omit_if_default`` is not passed where it equals the default."""
    make = _partial(data_node(config, **replaced), "data")
    for name, parameter in inspect.signature(make.func).parameters.items():
        if name in omit_if_default and name in make.keywords and make.keywords[name] == parameter.default:
            del make.keywords[name]
    splits = {name: _as_split(make.keywords[name], name) for name in SPLITS if name in make.keywords}
    data = _call(make, "data", **splits)
    if not isinstance(data, TextDataModule):
        raise ValueError(f"data must be a text DataModule, such as ClassificationDataModule, got {data!r}")
    return data


def build_model(config: DictConfig, data: TextDataModule) -> pl.LightningModule:
    """The model, given whichever of ``data``, ``vocab_size``, ``num_classes`` and ``pad_id`` it asks for."""
    node = model_node(config)
    make = _partial(node, "model")
    asked = inspect.signature(make.func).parameters.keys() - node.keys()
    facts = {name: getattr(data, name) for name in _FACTS_OF_DATA if name in asked and hasattr(type(data), name)}
    model = _call(make, "model", **facts, **({"data": data} if "data" in asked else {}))
    if not isinstance(model, pl.LightningModule):
        raise ValueError(f"model must be a pytorch_lightning.LightningModule, got a {type(model).__name__}")
    return model


def build_trainer(config: DictConfig, **given: Any) -> pl.Trainer:
    for package in "pytorch_lightning", "lightning.pytorch":  # which advertise their services in every run
        logging.getLogger(f"{package}.utilities.rank_zero").addFilter(lambda record: "Tip:" not in str(record.msg))
    refuse_deepspeed(config.trainer.get("strategy"))
    make = _partial(config.trainer, "trainer")
    given["callbacks"] = [RedactHyperparameters(config), *given.get("callbacks", ())]
    trainer = _call(make, "trainer", **{"default_root_dir": str(run_folder())} | make.keywords | given)
    lightning_cluster_state.ignore_hpc_checkpoints(trainer)
    lightning_cluster_state.leave_signals_alone(trainer)
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # a strategy or a plugin may bring its own
        trainer.strategy.checkpoint_io = CheckpointFiles()
    return trainer


def build_enabled(config: DictConfig, group: str) -> list[Any]:
    return [_call(_partial(node, key), key) for key, node in enabled_nodes(config, group).items()]


def prepare(data: TextDataModule, *stages: str) -> None:
    """Read the data on the first rank, so that a bad file is found before any training, and reported once."""
    for stage in () if launched_rank() else stages:
        _call(data.setup, "data", stage=stage)


def pretrained_name(name: str | None) -> str:
    """What ``tokenizer=huggingface`` builds: a DataModule takes the name itself."""
    if not isinstance(name, str):
        raise ValueError(f"tokenizer.name must be a Hub name or a path, such as google-t5/t5-small, got {name!r}")
    return name


def _as_split(value: Any, stage: str) -> Any:
    """A mapping with ``path`` is a CorpusFile, and one with ``corpora`` a Mix or NamedSets."""
    if isinstance(value, list):
        return [_as_split(item, stage) for item in value]
    if not isinstance(value, Mapping):
        return value
    if isinstance(value.get("corpora"), Mapping):
        corpora = {name: _as_split(corpus, stage) for name, corpus in value["corpora"].items()}
        return _call(Mix if stage == "train" else NamedSets, f"data.{stage}", **{**value, "corpora": corpora})
    if "path" in value:
        return _call(CorpusFile, f"data.{stage}", **value)
    return {field: _as_split(files, stage) for field, files in value.items()}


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


def _partial(node: Any, key: str) -> Any:
    """The target with its options, which are built, and checked where the target annotates a plain type."""
    if not isinstance(node, DictConfig) or "_target_" not in node:
        raise ValueError(f"{key} must be a config with a _target_, got {node!r:.80}")
    options = without_null_rates(resolved(node)) if key == "model" else resolved(node)
    target = get_object(options["_target_"])
    names = dict.fromkeys(name for name in options if name not in _KEYS_OF_HYDRA)
    _call(inspect.signature(target).bind_partial, key, **names)  # so that an unknown option is not built
    make = _bound(options, key)
    # A classmethod such as from_data hands its options on to the class.
    receiver: Any = target.__self__ if inspect.ismethod(target) else target
    parameters = inspect.signature(receiver).parameters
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
