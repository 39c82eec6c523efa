"""From whatever a user passes as `tokenizer=`, or from a stored state, to a tokenizer."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_text_buckets.tokens import pretrained
from lightning_text_buckets.tokens.base import STATE_FORMAT, STATE_VERSION, Tokenizer, Trainable
from lightning_text_buckets.tokens.functions import ExternalIds, FunctionVocab, TokenIds, from_function
from lightning_text_buckets.tokens.huggingface import HuggingFace
from lightning_text_buckets.tokens.splitters import Characters, Words
from lightning_text_buckets.tokens.subwords import SentencePiece, Subwords
from lightning_text_buckets.tokens.vocabulary import Vocabulary


def resolve_tokenizer(spec: Any) -> Tokenizer | Trainable:
    """The tokenizer that `spec` names, or the recipe for one that needs the training text."""
    if isinstance(spec, SentencePiece) and spec.model_file is not None:
        return spec.fit([])
    if isinstance(spec, Tokenizer | Trainable):
        return spec
    if isinstance(spec, TokenIds):
        return ExternalIds(**vars(spec))
    if isinstance(spec, str | os.PathLike):
        return _from_name(spec)
    # By name, so that no optional library is imported to ask.
    ancestors = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(spec).__mro__}
    if "transformers.PreTrainedTokenizerBase" in ancestors:
        return pretrained.from_transformers(spec)
    if ancestors & {"tokenizers.Tokenizer", "tokenizers.CompiledTokenizer", "tokenizers.BaseTokenizer"}:
        return pretrained.from_tokenizers(spec)
    if "sentencepiece.SentencePieceProcessor" in ancestors:
        return Subwords(spec.serialized_model_proto())
    if callable(spec) and not isinstance(spec, type):
        return from_function(spec)
    raise TypeError(
        "tokenizer must be WordVocab(), CharVocab(), SentencePiece(), TokenIds(...), a path, a Hub name, "
        f"a Hugging Face tokenizer or a function of a text, but got {spec!r:.80}"
    )


def restore_tokenizer(
    state: Mapping[str, Any], resolved: Tokenizer | Trainable | None = None
) -> Tokenizer | None:
    """The tokenizer whose `state()` this is.

    Code is never stored, so the result is None for a tokenizer that is a function, unless `resolved` is what
    `resolve_tokenizer` made of the function, passed again. Its `fingerprint` then tells whether it changed.
    """
    if state["version"] > STATE_VERSION:
        raise ValueError(
            f"This tokenizer was stored in format {state['version']}, and this release reads up to {STATE_VERSION}. "
            "Upgrade lightning-text-buckets."
        )
    match state:
        case {"kind": "vocabulary", "split": "words"}:
            return Vocabulary(Words(state["lowercase"]), state["tokens"])
        case {"kind": "vocabulary", "split": "characters"}:
            return Vocabulary(Characters(), state["tokens"])
        case {"kind": "vocabulary", "split": "function"}:
            return (
                Vocabulary(resolved.splitter, state["tokens"])
                if isinstance(resolved, FunctionVocab)
                else None
            )
        case {"kind": "huggingface"}:
            return HuggingFace.restore(state)
        case {"kind": "sentencepiece"}:
            return Subwords.restore(state)
        case {"kind": "ids", "code": None} if not isinstance(resolved, ExternalIds):
            return ExternalIds(**state["ids"])
        case {"kind": "ids"} if isinstance(resolved, FunctionVocab):
            return ExternalIds(encode=resolved.splitter.function, code=resolved.splitter.code)
        case {"kind": "ids" | "transformers"}:
            return resolved if isinstance(resolved, Tokenizer) else None
    raise ValueError(f"This is not the state of a tokenizer: its kind is {state.get('kind')!r}")


def _from_name(name: str | os.PathLike[str]) -> Tokenizer:
    path = Path(name).expanduser()
    if not name or not path.exists():
        if isinstance(name, str) and name and path.suffix not in (".json", ".model") and name[0] not in "./~":
            return pretrained.from_hub(name)
        raise FileNotFoundError(f"tokenizer={os.fspath(name)!r}: there is no such file or folder")
    if path.is_dir():
        return pretrained.from_folder(path)
    if path.suffix == ".model":
        return Subwords.load(path)
    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file():
        return pretrained.from_folder(path.parent)
    return _from_json(path)


def _from_json(path: Path) -> Tokenizer:
    expected = f"{path} is not a tokenizer.json, a SentencePiece .model or a file from tokenizer.save()"
    try:
        text = path.read_text(encoding="utf-8")
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{expected}: {error}") from error
    match content:
        case {"format": str(stored)} if stored == STATE_FORMAT:
            if tokenizer := restore_tokenizer(content):
                return tokenizer
            raise ValueError(f"{path} was saved from a tokenizer that is Python code. Pass that code again.")
        case {"model": {"vocab": _}}:
            return pretrained.from_definition(text, content)
    raise ValueError(expected)
