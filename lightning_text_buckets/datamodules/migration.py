"""Translates the state that a DataModule of any release has saved. No other code knows an earlier layout."""

import re
from collections.abc import Mapping
from typing import Any

from lightning_text_buckets.common.states import check_version

VERSION = 2

_BUDGET = 4096  # what every policy without a budget of its own had
_MASKS = ["completion_mask", "assistant_masks", "loss_mask"]
_PIECE_OF_SAVED_LIST = re.compile(r"""\{|\(['"]|\([^)]*$|\(?\)$""")
_SETTINGS = ("corpus", "Mix", "streaming", "val_fraction", "fold", "train_fraction", "fields", "templates")
_LIMITS = ("min_length", "max_length", "overlong", "truncation_side")


def migrate(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state in today's layout, with what its release did by itself as explicit values."""
    check_version(state, VERSION, "DataModule state")
    return _from_version_1(state) if state["version"] == 1 else dict(state)


def migrate_stream(state: Mapping[str, Any]) -> dict[str, Any]:
    """A stream's position in today's layout. With a ``mark``, all ranks read all files, and counted all rows.

    No file is read here, so three things are left open: the buffer has no ``size``, its bookmarks have no digest
    and count on through the files, and the stream is not ``sharded``, which keeps its order and its rows' numbers.
    """
    if (mark := state.get("mark")) is None:
        return dict(state)
    settings = dict(state["settings"])
    world_size = settings.pop("world_size")
    buffer = {
        "cursors": [[cycle, 1, [[0, rows, None]], []] for cycle, rows in mark["cursors"]],
        "number": mark["window"],
        "loads": [1.0] * world_size,
        "first_step": mark["first_step"],
        "handovers": [],
        "tokens_lost": state.get("tokens_lost", 0),
        "listing": None,
        "text_digest": state.get("text_digest"),
        "plans_digest": mark["digest"],
    }
    return {
        "epoch": state["epoch"],
        "step": state["step"],
        "settings": settings,
        "sharded": False,
        "world_sizes": [world_size],
        "mean_weight": state["mean_targets"],
        "buffers": [buffer],
    }


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    shared = {"version": 2, "default_budget": _BUDGET} | {key: state[key] for key in ("found_budget", "progress")}
    if "fields" not in state:  # a DatasetDataModule's
        return shared | {"training": state["training"]}
    return shared | {
        "tokenizers": list(map(_tokenizer, state["tokenizers"])),
        "fields": state["fields"],
        "templates": state.get("templates") or {},
        "options": _inherited_options(state),
        "arguments": None,
        "has_transform": False,
        "label_kind": state.get("task", "tags" if "classes" in state else None),
        "max_length": state["max_length"],
        "unset": [],
        "overlong": "truncate",
        "overlap": 0,
        "truncation_side": state.get("truncation_side", {}),
        "learned": {
            "classes": state.get("classes"),
            "numbered": state.get("classes_were_declared", False),
            "class_weights": state.get("balanced_weights"),
            "facts": {"chat": state["chat"]} if state.get("chat") else {},
            "rules": _rules(state),
        },
        "training": state["training"] and _training(state["training"]),
        "held_out": None,
        "downloads": None,
    }


def _tokenizer(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A function was known by a digest of its bytecode, which differs between Pythons, and not by its tokens."""
    return {**saved, "recipe": "any", "compare_code": False, "samples": {}}


def _rules(state: Mapping[str, Any]) -> dict[str, Any]:
    """The first release, whose classifiers saved no ``reading``, knew no class names and nothing beside the ids."""
    is_first_release = "task" in state and "reading" not in state
    beside_text = ["tools", "functions", "system"] if state.get("chat") else _MASKS * ("task" not in state)
    return {
        "refuse_ambiguous": False,
        "group_equal_inputs": False,
        "class_names": not is_first_release,
        "saved_lists": not any(map(_PIECE_OF_SAVED_LIST.match, state.get("classes") or ())),
        "label_masks": False,
        "chats_by_turn": not state.get("chat"),
        "ignored_columns": ["token_type_ids", "attention_mask"] if is_first_release else beside_text,
    }


def _inherited_options(state: Mapping[str, Any]) -> dict[str, Any]:
    if "decoder_start_id" not in state:
        return {"task": state["task"]} if "task" in state else {}
    further = dict(state["fields"])
    sides = {name: further.pop(name) for name in ("source", "target")}
    return sides | {"fields": further, "decoder_start_id": state["decoder_start_id"]}


def _training(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The options of all tasks stood among the settings, as None or not at all where they were not used."""
    options = {
        name: saved.get(name) for name in ("label_separator", "class_weights", "max_length_ratio", "chat_template")
    }
    options |= {name: bool(saved.get(name)) for name in ("multi_hot", "decimal_comma")}
    options["unlabelled"] = saved.get("unlabelled") or []
    return {name: saved.get(name) for name in (*_SETTINGS, *_LIMITS)} | {"overlap": 0, "options": options}
