"""From whatever a user passes as `tokenizer=`, or from a stored state, to a tokenizer."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_text_buckets.common.states import check_version
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.tokens import hub, pretrained
from lightning_text_buckets.tokens.base import STATE_FORMAT, STATE_VERSION, Tokenizer, Trainable
from lightning_text_buckets.tokens.functions import ExternalIds, FunctionVocab, TokenIds, from_function
from lightning_text_buckets.tokens.huggingface import HuggingFace
from lightning_text_buckets.tokens.splitters import Characters, Words, WordsAndGaps
from lightning_text_buckets.tokens.subwords import SentencePiece, Subwords
from lightning_text_buckets.tokens.vocabulary import Vocabulary


def resolve_tokenizer(spec: Any, cache: Cache | None = None) -> Tokenizer | Trainable:
    """The tokenizer that `spec` names, or the recipe for one that needs the training text.

    With a `cache`, a pretrained tokenizer is quick the second time, and uses no network.
    """
    if isinstance(spec, SentencePiece) and spec.model_file is not None:
        return spec.fit([])
    if isinstance(spec, Tokenizer | Trainable):
        return spec
    if isinstance(spec, TokenIds):
        return ExternalIds(**vars(spec))
    if isinstance(spec, str | os.PathLike):
        return _from_name(spec, cache)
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


def restore_tokenizer(state: Mapping[str, Any], *, like: Any = None) -> Tokenizer | None:
    """The tokenizer whose `state()` this is.

    Code is never stored. So for a tokenizer that is a function the result is None, unless `like` is that
    function again (or what `resolve_tokenizer` made of it). The `fingerprint` then tells whether it changed.
    """
    check_version(state, STATE_VERSION, "tokenizer")
    match state:
        case {"kind": "vocabulary", "split": "words and gaps"}:
            return Vocabulary(WordsAndGaps(state["lowercase"]), state["tokens"])
        case {"kind": "vocabulary", "split": "words"}:
            return Vocabulary(Words(state["lowercase"]), state["tokens"])
        case {"kind": "vocabulary", "split": "characters"}:
            return Vocabulary(Characters(), state["tokens"])
        case {"kind": "huggingface"}:
            return HuggingFace.restore(state)
        case {"kind": "sentencepiece"}:
            return Subwords.restore(state)
        case {"kind": "ids", "code": None}:
            return ExternalIds(**state["ids"], decode=like.decode if isinstance(like, TokenIds) else None)
        case {"code": _}:
            return None if like is None else _with_code(state, resolve_tokenizer(like))
    raise ValueError(f"This is not the state of a tokenizer: its kind is {state.get('kind')!r}")


def _with_code(state: Mapping[str, Any], given: Tokenizer | Trainable) -> Tokenizer | None:
    if not isinstance(given, FunctionVocab):
        return given if isinstance(given, Tokenizer) and given._kind == state["kind"] else None
    if state["kind"] == "vocabulary":
        return Vocabulary(given.splitter, state["tokens"])
    return given.as_ids() if state["kind"] == "ids" else None


def _from_name(name: str | os.PathLike[str], cache: Cache | None) -> Tokenizer:
    path = Path(name).expanduser()
    if not name or not path.exists():
        if isinstance(name, str) and name and path.suffix not in (".json", ".model") and name[0] not in "./~":
            return hub.from_hub(name, cache)
        raise FileNotFoundError(f"tokenizer={os.fspath(name)!r}: there is no such file or folder")
    if path.is_dir():
        return hub.from_folder(path, cache)
    if path.suffix == ".model":
        return Subwords.load(path)
    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file():
        return hub.from_folder(path.parent, cache)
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
