"""Builds a DataModule and a model from the options that were saved with them, and from those that a user adds."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import lightning_text_buckets
from lightning_text_buckets.chats.template import is_jinja
from lightning_text_buckets.common.checkpoint_files import runs_code
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.options import templates_of
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.checkpoint import changed_templates

LIMITS = ("max_length", "overlong", "overlap", "truncation_side")
_TRAINING_ONLY = ("class_weights", "max_length_ratio")


def named_datamodules() -> dict[str, Any]:
    """The DataModules that bring their task, by the names under which checkpoints and exports know them."""
    exported = {
        name: getattr(lightning_text_buckets, name) for name in dir(lightning_text_buckets) if "DataModule" in name
    }
    return {
        name: kind for name, kind in exported.items() if issubclass(kind, TextDataModule) and kind is not TextDataModule
    }


def accepted(kind: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the constructor of ``kind`` or of a base class has a parameter for."""
    names: set[str] = set()
    for base in kind.__mro__:
        parameters = inspect.signature(base.__init__).parameters
        names |= parameters.keys()
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            break
    return {name: value for name, value in options.items() if name in names}


def task_arguments(kind: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved arguments that say how a row is encoded. A stranger's name no file to read, and no place to write."""
    saved = {name: value for name, value in saved.items() if name != "chat_template" or is_jinja(str(value))}
    shared = inspect.signature(TextDataModule).parameters.keys() - {"task", *LIMITS}
    return {name: value for name, value in accepted(kind, saved).items() if name not in (*shared, *_TRAINING_ONLY)}


def options_that_run_code(options: Any) -> Iterator[str]:
    """Their names, at any depth."""
    if isinstance(options, Mapping):
        yield from (str(name) for name, value in options.items() if runs_code(name, value) or name == "_target_")
    for value in options.values() if isinstance(options, Mapping) else options if isinstance(options, list) else ():
        yield from options_that_run_code(value)


def refuse_other_texts(trained: TextDataModule, data: TextDataModule, split: SplitName) -> None:
    """Raise unless ``data`` gives the model its texts as ``trained`` did. The columns may have other names."""
    templates = plain(templates_of(trained.text_task))
    refuse_other_templates(templates, data, split)
    theirs, ours = (
        {
            name: len(want.columns)
            for name, want in each.text_task.columns("predict").items()
            if want.required and name not in templates
        }
        for each in (trained, data)
    )
    if list(theirs.values()) != list(ours.values()):
        raise ValueError(
            f"The model was trained on {_described(theirs)}, and is now given {_described(ours)}. Name as many."
        )


def _described(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count} column(s) of {name}=" for name, count in counts.items()) or "a Template"


def refuse_other_templates(saved: Mapping[str, Any], data: TextDataModule, split: SplitName) -> None:
    if changes := list(changed_templates(saved, data.text_task, split)):
        raise ValueError(f"Since the model was trained, these have changed: {'; '.join(changes)}.")
