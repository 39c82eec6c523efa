"""Read a Hugging Face tokenizer from its files, or from an object.

`AutoTokenizer` decides what a model's files mean, since many of its classes replace parts of `tokenizer.json`.
"""

import copy
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from lightning_text_buckets.tokens.base import Tokenizer
from lightning_text_buckets.tokens.functions import PythonHuggingFace
from lightning_text_buckets.tokens.huggingface import SPECIAL_ROLES, HuggingFace, Json, describe, vocabulary

_USUAL_NAMES = {
    "pad": ("<pad>", "[PAD]", "<|pad|>"),
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk": ("<unk>", "[UNK]", "<|endoftext|>"),
}
_GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_REBUILDING_OPTIONS = ("add_bos_token", "add_eos_token", "add_prefix_space", "fix_mistral_regex", "auto_map")


def from_definition(text: str, definition: Json) -> Tokenizer:
    """A `tokenizer.json` alone, as text and parsed."""
    padding = definition.get("padding") or {}
    specials = _usual_specials(definition)
    if padding.get("pad_token") in vocabulary(definition):
        specials["pad"] = padding["pad_token"]
    return HuggingFace(text, describe(definition, specials=specials))


def from_tokenizers(tokenizer: Any) -> Tokenizer:
    """An object of the `tokenizers` library."""
    if not hasattr(tokenizer, "to_str"):  # a compiled tokenizer shows its definition only to pickle
        definition = json.loads(tokenizer.__reduce__()[1][0])
    else:
        definition = json.loads(tokenizer.to_str())
    return from_definition(_without_call_state(definition), definition)


def from_transformers(tokenizer: Any) -> Tokenizer:
    has_backend = hasattr(tokenizer, "backend_tokenizer")
    lacks_languages = _lacks_languages(tokenizer)
    found = _from_backend(tokenizer) if has_backend else PythonHuggingFace(copy.deepcopy(tokenizer))
    found._lacks_languages, found.max_length = lacks_languages, _stated_limit(tokenizer.model_max_length)
    return found


def _stated_limit(model_max_length: float | None) -> int | None:
    """A tokenizer of `transformers` that knows no limit has 10**30."""
    return int(model_max_length) if model_max_length and 0 < model_max_length < 2**31 - 1 else None


def _lacks_languages(tokenizer: Any) -> bool:
    """Raises for a code that is none of the tokenizer's, which would become the unknown token."""
    if getattr(tokenizer, "tgt_lang", None) is None:
        return hasattr(tokenizer, "tgt_lang")
    codes = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
    for option in "src_lang", "tgt_lang":
        if (code := getattr(tokenizer, option)) not in codes and code not in tokenizer.get_vocab():
            raise ValueError(f"{option}={code!r} is no language of the tokenizer, which has {', '.join(codes):.200}")
    return False


def _from_backend(tokenizer: Any) -> Tokenizer:
    target_post_processor = None
    if hasattr(tokenizer, "_switch_to_target_mode"):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer._switch_to_target_mode()
        target_post_processor = json.loads(tokenizer.backend_tokenizer.post_processor.__getstate__())
        tokenizer._switch_to_input_mode()
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    settings = describe(
        definition,
        specials={role: tokenizer.special_tokens_map.get(f"{role}_token") for role in SPECIAL_ROLES},
        type_ids="token_type_ids" in tokenizer.model_input_names,
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        split_special_tokens=tokenizer.split_special_tokens,
        target_post_processor=target_post_processor,
    )
    return HuggingFace(_without_call_state(definition), settings)


def _without_call_state(definition: Json) -> str:
    """Each call of a `transformers` tokenizer leaves its padding and truncation in the definition."""
    return json.dumps(definition | {"padding": None, "truncation": None}, ensure_ascii=False)


def from_files(name: str, find: Callable[[str], Path | None]) -> Tokenizer:
    """The tokenizer of a folder or a Hub repository, whose files `find` locates."""

    def read(file: str) -> Json:
        return _read_json(path)[1] if (path := find(file)) else {}

    path, config, model = find("tokenizer.json"), read("tokenizer_config.json"), read("config.json")
    kind = model.get("model_type") or config.get("tokenizer_class") or model.get("tokenizer_class")
    if kind and transformers_runs():
        return _through_transformers(name)
    if path is None and not kind:
        raise ValueError(f"tokenizer={name!r} has no tokenizer.json.")
    if path is None or kind not in _GENERIC_CLASSES:
        return _through_transformers(name)

    # The files name no model and no class of their own, so `tokenizer.json` stands as it is.
    text, definition = _read_json(path)
    if "added_tokens_decoder" not in config:
        config |= read("special_tokens_map.json")
    if _adds_tokens(config, definition) or any(map(config.get, _REBUILDING_OPTIONS)):
        return _through_transformers(name)
    specials = {} if config else _usual_specials(definition)
    specials |= {role: _content(config[key]) for role in SPECIAL_ROLES if (key := f"{role}_token") in config}
    inputs = config.get("model_input_names")
    settings = describe(
        definition,
        specials=specials,
        type_ids="token_type_ids" in (inputs or ()) if inputs or kind else None,
        padding_side=config.get("padding_side") or _direction(definition.get("padding")),
        truncation_side=config.get("truncation_side") or _direction(definition.get("truncation")),
        split_special_tokens=config.get("split_special_tokens", False),
    )
    return HuggingFace(text, settings, max_length=_stated_limit(config.get("model_max_length")))


def _read_json(path: Path) -> tuple[str, Json]:
    try:
        text = path.read_text(encoding="utf-8")
        return text, json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The tokenizer's file {path} is not valid JSON: {error}") from error


def transformers_runs() -> bool:
    return importlib.util.find_spec("transformers") is not None and hasattr(tokenizers, "trainers")


def _through_transformers(name: str) -> Tokenizer:
    if not transformers_runs():
        raise ImportError(
            f"tokenizer={name!r} needs transformers, which alone knows the ids that this model was trained with: "
            "pip install 'lightning-text-buckets[hf]'. Or pass the file that data.tokenizers[field].save(path) "
            "wrote where transformers is installed."
        )
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # each class fails in its own way, and `tokenizers` raises a bare Exception
        raise ValueError(f"AutoTokenizer cannot load tokenizer={name!r}: {type(error).__name__}: {error}") from error
    # Without its files, a class makes up a vocabulary of special tokens, and at most a space.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
        raise ValueError(f"tokenizer={name!r} has no tokenizer.json or other vocabulary. Save the tokenizer there.")
    found = from_transformers(tokenizer)
    if hasattr(tokenizer, "tgt_lang") and tokenizer.init_kwargs.get("src_lang") is None:
        found._lacks_languages = True  # it would take any source for English
    return found


def _adds_tokens(config: Json, definition: Json) -> bool:
    """Whether the configuration names tokens that the definition does not have."""
    named = [value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)]
    named += (config.get("added_tokens_decoder") or {}).values()
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key) or []
        named += extra.values() if isinstance(extra, dict) else extra
    return not set(map(_content, named)) <= {token["content"] for token in definition.get("added_tokens") or ()}


def _usual_specials(definition: Json) -> dict[str, str | None]:
    added = {token["content"] for token in definition.get("added_tokens") or () if token["special"]}
    specials = {role: next(filter(added.__contains__, names), None) for role, names in _USUAL_NAMES.items()}
    return specials | {"unk": definition["model"].get("unk_token") or specials["unk"]}


def _content(token: str | Json | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _direction(setting: Json | None) -> Any:
    return (setting or {}).get("direction", "right").lower()
