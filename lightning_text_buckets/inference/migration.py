"""Works out what checkpoints and exports of earlier releases did not save: the DataModule's arguments, and classes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_text_buckets import models
from lightning_text_buckets.core.template import Template

# The options of each DataModule of 0.1 that may have been a template or a pair.
_TEXT_OPTIONS = {
    "ClassificationDataModule": ("text",),
    "Seq2SeqDataModule": ("source",),
    "CausalLMDataModule": ("prompt", "text", "messages"),
}


def earlier_arguments(checkpoint: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """A run of ``ltb-train`` has its columns in its config. Any other is taken to have the default ones."""
    arguments: dict[str, Any] = {"messages": "messages"} if "chat" in state["learned"]["facts"] else {}
    for name, (fixed, *other_texts) in state["templates"].items():
        if not other_texts and len(fixed) == 2:  # the names of several columns cannot be guessed
            before, after = (text.replace("{", "{{").replace("}", "}}") for text in fixed)
            arguments[name] = Template(f"{before}{{{name}}}{after}")
    typed = {name: value for name, value in _config(checkpoint, "data").items() if "${" not in repr(value)}
    typed = {name: value for name, value in typed.items() if value is not None and "_target_" not in repr(value)}
    return arguments | typed | {"max_length": state["max_length"], "truncation_side": state["truncation_side"] or None}


def refuse_unknown_pair(path: str, checkpoint: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """Only a config or a template tells whether a classifier read one text or two."""
    is_classifier = state["label_kind"] not in (None, "tags")
    if is_classifier and not (state["arguments"] or state["templates"] or _config(checkpoint, "data")):
        raise ValueError(
            f"{path} is from version 0.1, which did not save whether a classifier reads one text or a pair. Say which, "
            "with text='text' or text=['first', 'second']."
        )


def earlier_model_class(checkpoint: Mapping[str, Any]) -> str | None:
    """The config's target, or else the one of our models that has the saved hyperparameters."""
    if target := _config(checkpoint, "model").get("_target_"):
        return str(target).removesuffix(".from_data")
    saved = checkpoint.get("hyper_parameters", {})
    if "architecture" in saved:
        return f"{models.__name__}.HuggingFaceModel"
    for name in (name for name in models.__all__ if name.startswith("Transformer")):
        with suppress(TypeError):
            inspect.signature(getattr(models, name)).bind(**saved)
            return f"{models.__name__}.{name}"
    return None


def earlier_transform(checkpoint: Mapping[str, Any]) -> bool:
    return _config(checkpoint, "data").get("transform") is not None


def checkpoint_beside(export: str) -> Path | None:
    """An export of ``ltb-train`` did not say how it was trained, but its run's checkpoint does."""
    folder = Path(export).resolve()
    checkpoint = folder.with_name("last.ckpt") if folder.name == "model" else None
    return checkpoint if checkpoint and checkpoint.exists() else None


def may_be_earlier_export(read: Callable[[str], Mapping[str, Any]]) -> bool:
    """Whether a model's JSON files have all that 0.1 wrote into an export's. Few other models have it all."""
    if not {"backend", "truncation_side"} <= read("tokenizer_config.json").keys():
        return False
    return bool(read("config.json").get("problem_type") or read("generation_config.json").get("max_new_tokens"))


def refuse_unknown_template(name: str, data: Any, given: Collection[str]) -> None:
    """For an export that does not say how it was given its texts, the user must."""
    kind, now = type(data), data.arguments()
    if not (options := _TEXT_OPTIONS.get(kind.__name__)):
        return
    defaults = kind(tokenizer=name).arguments()
    if not any(option in given or now[option] != defaults[option] for option in options):
        raise ValueError(
            f"{name} may be an export of version 0.1, which does not say whether it was trained with a template or on "
            f"pairs. Name the text as in training, with {options[0]}='column' or {options[0]}=Template(...), in a "
            f"command as data.{options[0]}=, or use the run's last.ckpt."
        )


def _config(checkpoint: Mapping[str, Any], group: str) -> Mapping[str, Any]:
    return checkpoint.get("ltb_config", {}).get("config", {}).get(group) or {}
