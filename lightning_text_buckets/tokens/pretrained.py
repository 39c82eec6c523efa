"""Read a Hugging Face tokenizer from its files, or from an object.

Importing `transformers` takes seconds, and it does not run on `tokenizers` 1.0. So the commonest families
are read from their files, and set up as `AutoTokenizer` would. The rest go through it where it is installed.
"""

import copy
import importlib.util
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from lightning_text_buckets.tokens.base import Tokenizer
from lightning_text_buckets.tokens.functions import PythonHuggingFace
from lightning_text_buckets.tokens.huggingface import SPECIAL_ROLES, HuggingFace, Json, describe, vocabulary
from lightning_text_buckets.tokens.memo import steps

_USUAL_NAMES = {
    "pad": ("<pad>", "[PAD]", "<|pad|>"),
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk": ("<unk>", "[UNK]", "<|endoftext|>"),
}


def _wordpiece(definition: Json, config: Json) -> Json:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", True),
    }
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}


def _byte_level(definition: Json, config: Json) -> Json:
    prefix = config.get("add_prefix_space", False)
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True},
    }


def _unigram(definition: Json, config: Json) -> Json:
    rules = (step for step in steps(definition["normalizer"], "normalizers") if step["type"] == "Precompiled")
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    splitters = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]}
    return {"normalizer": next(rules, None), "pre_tokenizer": splitters}


def _xlm_roberta(definition: Json, config: Json) -> Json:
    components = _unigram(definition, config)
    if not config.get("add_prefix_space", True):
        components["pre_tokenizer"]["pretokenizers"][1]["prepend_scheme"] = "never"
    return components


@dataclass(frozen=True)
class _Family:
    """What a class of `transformers` puts in the place of the file's own components."""

    components: Callable[[Json, Json], Json]
    type_ids: bool = False


# By the name of the class, or else by the model's type.
_FAMILIES = {
    name: family
    for names, family in {
        ("BertTokenizer", "bert", "distilbert", "electra"): _Family(_wordpiece, type_ids=True),
        ("DistilBertTokenizer",): _Family(_wordpiece),
        ("GPT2Tokenizer", "gpt2", "RobertaTokenizer", "roberta", "BartTokenizer", "bart"): _Family(_byte_level),
        ("T5Tokenizer", "t5", "mt5"): _Family(_unigram),
        ("XLMRobertaTokenizer", "xlm-roberta"): _Family(_xlm_roberta),
    }.items()
    for name in names
}
_GENERIC = _Family(lambda definition, config: {})
_MARK_LANGUAGES = ("mbart", "nllb", "m2m", "plbart", "seamless")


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
    found._lacks_languages = lacks_languages
    return found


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

    path = find("tokenizer.json")
    config = read("tokenizer_config.json")
    kind = config.get("tokenizer_class")
    if kind is None:
        model = read("config.json")
        kind = model.get("tokenizer_class") or model.get("model_type")
    family = _FAMILIES.get((kind or "").removesuffix("Fast"))
    if kind and (path is None or family is None) and transformers_runs():
        return _through_transformers(name)
    if path is None:
        raise ValueError(
            f"tokenizer={name!r} has no tokenizer.json."
            + (" To convert its files, install lightning-text-buckets[hf,sentencepiece]." if kind else "")
        )

    text, definition = _read_json(path)
    if "added_tokens_decoder" not in config:
        config |= read("special_tokens_map.json")
    if _adds_tokens(config, definition) and transformers_runs():
        return _through_transformers(name)
    if definition.get("version") == "1.0":
        components = (family or _GENERIC).components(definition, config)
        if any(definition.get(key) != component for key, component in components.items()):
            definition |= components
            text = json.dumps(definition, ensure_ascii=False)

    specials = _usual_specials(definition) if family or not config else {}
    specials |= {role: _content(config[key]) for role in SPECIAL_ROLES if (key := f"{role}_token") in config}
    inputs = config.get("model_input_names")
    settings = describe(
        definition,
        specials=specials,
        type_ids="token_type_ids" in inputs if inputs else family.type_ids if family else None,
        padding_side=config.get("padding_side") or _direction(definition.get("padding")),
        truncation_side=config.get("truncation_side") or _direction(definition.get("truncation")),
        split_special_tokens=config.get("split_special_tokens", False),
    )
    # Only `transformers` knows how to mark a target with its language.
    return HuggingFace(text, settings, lacks_languages=(kind or "").lower().startswith(_MARK_LANGUAGES))


def _read_json(path: Path) -> tuple[str, Json]:
    try:
        text = path.read_text(encoding="utf-8")
        return text, json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The tokenizer's file {path} is not valid JSON: {error}") from error


def transformers_runs() -> bool:
    return importlib.util.find_spec("transformers") is not None and hasattr(tokenizers, "trainers")


def _through_transformers(name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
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
