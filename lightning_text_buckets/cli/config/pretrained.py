"""Testing and predicting with a Hub model or an export, in place of a checkpoint."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.utils import get_object
from omegaconf import DictConfig, open_dict

from lightning_text_buckets.cli.config.interpolations import escaped, resolved
from lightning_text_buckets.cli.config.overrides import typed_values, was_typed
from lightning_text_buckets.cli.config.saved_config import typed_value
from lightning_text_buckets.core.task import SplitName

if TYPE_CHECKING:
    from lightning_text_buckets.inference.pretrained import Pretrained


def with_pretrained_groups(command: str, arguments: list[str]) -> list[str]:
    """The command line with the ``model`` and the ``data`` that ``model.name`` calls for, where they were not typed.

    Hydra checks overrides as it composes, so the groups must be chosen before it starts.
    """
    if command not in ("test", "predict"):
        return arguments
    folder = Path(str(typed_value("ckpt_path", arguments)))
    if any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        arguments = [f"model.name={each[10:]}" if each.startswith("ckpt_path=") else each for each in arguments]
    name = typed_value("model.name", arguments)
    if name is None or typed_value("ckpt_path", arguments) is not None:
        return arguments
    groups = [] if typed_value("model", arguments) else ["model=huggingface"]
    if not typed_value("data", arguments):
        groups.append(f"data={open_pretrained(str(name)).data_class().__module__.split('.')[-2]}")  # the task's folder
    place = next(place for place, each in enumerate(arguments) if each.lstrip("+").startswith("model.name="))
    return [*arguments[:place], *groups, *arguments[place:]]


def open_pretrained(name: str) -> "Pretrained":
    import lightning_text_buckets.models.huggingface  # noqa: F401 - which says how to install transformers
    from lightning_text_buckets.inference.pretrained import Pretrained

    return Pretrained(name)


def typed_data_options(config: DictConfig) -> list[str]:
    typed = [str(name) for name in config.data if was_typed(f"data.{name!s}")]
    return typed + ["tokenizer"] * bool(typed_values().keys() & {"tokenizer", "tokenizer.name"})


def take_settings(config: DictConfig, split: SplitName) -> "Pretrained":
    """Put what the model says of its data and its generation in place of each setting that nobody chose."""
    make = get_object(config.model._target_)
    if not getattr(getattr(make, "__self__", make), "is_pretrained", False) or "name" not in config.model:
        raise ValueError(
            "ckpt_path is not set: give it the last.ckpt of a run of ltb-train, or give model.name a Hub name or a "
            "model's folder"
        )
    pretrained = open_pretrained(str(config.model.name))
    if inspect.isclass(kind := get_object(config.data._target_)):
        arguments = pretrained.data_arguments(kind, typed_data_options(config), split)
        _fill(config.data, "data", arguments, inspect.signature(kind).parameters)
    options = pretrained.model_options(kind)
    with open_dict(config.model):  # which has no keys for the fields of an objective
        config.model.update(dict.fromkeys(options.keys() - config.model.keys()))
    _fill(config.model, "model", options, {})
    return pretrained


def _fill(node: DictConfig, group: str, settings: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
    """A preset of ``data`` has chosen each setting in which it differs from the DataModule's default."""
    for name in settings.keys() & node.keys():
        is_preset = name in parameters and resolved(node[name]) != parameters[name].default
        if not (is_preset or was_typed(f"{group}.{name}")):
            node[name] = None  # or else two mappings would be merged
            node[name] = escaped(settings[name])
