"""The files by which sentence-transformers knows a model: its modules, their settings and its prompts."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lightning_text_buckets.core.objective import ReadJson

MODULES, POOLING_FOLDER = "modules.json", "1_Pooling"
SETTINGS, ENCODER_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
# How all its releases read a mode, in the order in which the vectors of several are joined.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_NAMES_OF_ROLES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_CHANGE_THE_VECTORS = ("do_lower_case", "processing_kwargs", "query_length", "document_length", "truncate_dim")


def module_names(read: ReadJson) -> list[str]:
    """A module of another package keeps its whole name."""
    kinds = (str(module["type"]) for module in read(MODULES) or ())
    return [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind in kinds]


def read_options(read: ReadJson, config: Any) -> dict[str, Any]:
    """``pooling``, ``normalize`` and ``prompts``. A model without these files gets what that library gives it."""
    if config.is_encoder_decoder:
        _refuse(f"a decoder beside its encoder ({config.model_type})")
    if not (names := module_names(read)):
        is_language_model = any(name.endswith("ForCausalLM") for name in config.architectures or ())
        is_decoder = is_language_model and getattr(config, "is_causal", True)
        return {"pooling": "lasttoken" if is_decoder else "mean", "normalize": False, "prompts": {}}
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        _refuse(f"the modules {names!a:.200}, and not just Transformer, Pooling and Normalize")
    pooling = read(f"{read(MODULES)[1]['path']}/config.json") or _refuse("no settings for its Pooling")
    settings = (read(ENCODER_SETTINGS) or {}) | (read(SETTINGS) or {})
    for name in filter(settings.get, _CHANGE_THE_VECTORS):
        _refuse(f"the setting {name}")
    if not pooling.get("include_prompt", True):
        _refuse("the setting include_prompt=False")
    prompts = {name: prompt for name, prompt in (settings.get("prompts") or {}).items() if prompt}
    for role, aliases in _NAMES_OF_ROLES.items():
        if prompt := next(filter(None, map(prompts.get, (*aliases, settings.get("default_prompt_name")))), None):
            prompts[role] = prompt
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _FLAGS.items() if pooling.get(flag)] or "mean"
    return {"pooling": modes, "normalize": "Normalize" in names, "prompts": prompts}


def write(folder: Path, width: int, modes: Sequence[str], prompts: Mapping[str, str], *, normalize: bool) -> None:
    """The limit on length is the tokenizer's, which that library reads."""
    paths = {"Transformer": "", "Pooling": POOLING_FOLDER} | ({"Normalize": "2_Normalize"} if normalize else {})
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{name}"}
        for at, (name, path) in enumerate(paths.items())
    ]
    has_flags = list(modes) == [mode for mode in _FLAGS if mode in modes]  # any other order takes a late release
    pooling = {flag: mode in modes for mode, flag in _FLAGS.items()} if has_flags else {"pooling_mode": modes}
    default = "query" if prompts.get("query") and prompts["query"] == prompts.get("document") else None
    files = {
        MODULES: modules,
        f"{POOLING_FOLDER}/config.json": {"word_embedding_dimension": width, **pooling},
        ENCODER_SETTINGS: {"do_lower_case": False},
        SETTINGS: {"prompts": prompts, "default_prompt_name": default, "similarity_fn_name": "cosine"},
    }
    (folder / POOLING_FOLDER).mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"The model has {what}, so its vectors would not be those of sentence-transformers. Choose another model, or "
        "give TextModel a network that returns the vectors."
    )
