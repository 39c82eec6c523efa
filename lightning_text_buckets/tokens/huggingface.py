"""Tokenizers that a `tokenizer.json` defines."""

import base64
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import xxhash

from lightning_text_buckets.common.plain import digest
from lightning_text_buckets.store.ragged import Ragged
from lightning_text_buckets.tokens.backend import Backend
from lightning_text_buckets.tokens.base import Ranges, RowItem, Side, Tokenizer, probed_items
from lightning_text_buckets.tokens.memo import WordMemo, encodes_words_apart

Json = dict[str, Any]
SPECIAL_ROLES = ("pad", "bos", "eos", "unk")

_TELLING_TEXTS = ("IT'S 1234567 (twenty-five).\n\n  Why?\tCamelCase", " Cafe\u0301 ﬁ Москва 我爱中文。")


class HuggingFace(Tokenizer):
    """A `tokenizer.json`, and the settings that `transformers` keeps beside it (see `describe`).

    The library is loaded at the first text, so a run that finds its tokens in the cache never pays for it.
    """

    _kind = "huggingface"

    def __init__(
        self, definition: str, settings: Json, lacks_languages: bool = False, max_length: int | None = None
    ) -> None:
        self._definition = definition
        # These two are not among the settings, since they change no id.
        self._lacks_languages, self.max_length = lacks_languages, max_length
        self._settings = settings
        pad_id, self.bos_id, self.eos_id, self.unk_id = (settings[f"{role}_id"] for role in SPECIAL_ROLES)
        self.pad_id = next(id_ for id_ in (pad_id, self.eos_id, self.unk_id, 0) if id_ is not None)
        self.padding_side = settings["padding_side"]
        self._truncation_side = settings["truncation_side"]
        self._has_type_ids = settings["type_ids"]

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> "HuggingFace":
        definition = zlib.decompress(base64.b64decode(state["definition"])).decode()
        return cls(definition, state["settings"], max_length=state.get("max_length"))

    def __reduce__(self) -> tuple[type["HuggingFace"], tuple[str, Json, bool, int | None]]:
        return HuggingFace, (self._definition, self._settings, self._lacks_languages, self.max_length)

    @property
    def vocab_size(self) -> int:
        return self._settings["vocab_size"]

    @cached_property
    def fingerprint(self) -> str:
        return digest([xxhash.xxh3_128_hexdigest(self._definition.encode()), self._settings])

    @property
    def special_tokens(self) -> list[str]:
        """Those that the definition marks as special, whether or not they have a role such as the end."""
        return [
            token["content"] for token in json.loads(self._definition).get("added_tokens") or () if token["special"]
        ]

    def has_vocabulary_of(self, other: Tokenizer) -> bool:
        """Whether each id means the same token in both, and rows are laid out alike."""
        if not isinstance(other, HuggingFace) or other._settings != self._settings:
            return False
        return vocabulary(json.loads(self._definition)) == vocabulary(json.loads(other._definition))

    def encodes_like(self, other: Tokenizer) -> bool:
        """Whether both give the same ids for texts on which the usual pre-tokenizers and normalizers differ."""
        return all(self.encode(text) == other.encode(text) for text in _TELLING_TEXTS)

    def spell(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), with_specials=True)

    @cached_property
    def _backend(self) -> Backend:
        return Backend(self._definition, self._settings["split_special_tokens"])

    @cached_property
    def _memo(self) -> WordMemo | None:
        return WordMemo(self._backend.content) if encodes_words_apart(json.loads(self._definition)) else None

    @cached_property
    def _compressed(self) -> str:
        return base64.b64encode(zlib.compress(self._definition.encode())).decode()

    @property
    def _special_ids(self) -> set[int | None]:
        # Not `pad_id`: where nothing is special, that is an ordinary token.
        return {self._settings[f"{role}_id"] for role in SPECIAL_ROLES}

    def _row_items(self, texts: int, target: bool) -> list[RowItem]:
        row_items = self._settings["layouts"]["target" if target else "source"][texts - 1]
        return [RowItem(*item) for item in row_items]

    def _content(self, texts: pa.Array, target: bool) -> Ragged:
        if self._memo is not None:
            return self._memo.encode(texts)
        return Ragged.from_lists(self._backend.content(texts.to_pylist()))

    def _ranges(self, texts: pa.Array) -> tuple[Ragged, Iterable[Ranges]]:
        return self._content(texts, target=False), self._backend.ranges(texts.to_pylist())

    def _text(self, ids: list[int]) -> str:
        return self._backend.decode(ids)

    def _token_id(self, token: str) -> int | None:
        return self._backend.token_id(token)

    def _state(self) -> dict[str, Any]:
        return {"definition": self._compressed, "settings": self._settings, "max_length": self.max_length}


def describe(
    definition: Json,
    *,
    specials: Mapping[str, str | None],
    type_ids: bool | None = None,
    padding_side: Side = "right",
    truncation_side: Side = "right",
    split_special_tokens: bool = False,
    target_post_processor: Json | None = None,
) -> Json:
    """The settings of a `HuggingFace` tokenizer.

    Args:
        definition: A parsed `tokenizer.json`.
        specials: The token for each of "pad", "bos", "eos" and "unk" that there is one for.
        type_ids: Whether the model takes them. None: it does if the special tokens of a pair have any.
        target_post_processor: For tokenizers that give targets other special tokens, such as mBART's.
    """
    ids = vocabulary(definition)
    source = _probe_items(definition)
    target = _probe_items(definition | {"post_processor": target_post_processor}) if target_post_processor else source
    if type_ids is None:
        type_ids = any(type_id for id_, _, type_id in source[1] if id_ is not None)
    return {
        "vocab_size": max(ids.values(), default=0) + 1,
        **{f"{role}_id": ids.get(specials.get(role)) for role in SPECIAL_ROLES},
        "type_ids": type_ids,
        "padding_side": padding_side,
        "truncation_side": truncation_side,
        "split_special_tokens": split_special_tokens,
        "layouts": {"source": source, "target": target},
    }


def vocabulary(definition: Json) -> dict[str | None, int]:
    """The id of each token of a parsed `tokenizer.json`."""
    vocab = definition["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {entry[0]: id_ for id_, entry in enumerate(vocab)}
    ids.update((token["content"], token["id"]) for token in definition.get("added_tokens") or ())
    return ids


def _probe_items(definition: Json) -> list[list[list[int | None]]]:
    """The items of one text and of a pair, learnt by running the post-processor on two made-up words."""

    def probe(markers: list[int]) -> Backend:
        model = {"type": "WordLevel", "vocab": dict(zip("ab", markers, strict=True)), "unk_token": "a"}
        kept = {key: definition[key] for key in ("version", "post_processor") if key in definition}
        return Backend(json.dumps(kept | {"added_tokens": [], "model": model}))

    blank = probe([0, 1])
    taken = {*blank.row("")[0], *blank.row(("", ""))[0]}
    markers = sorted(set(range(len(taken) + 2)) - taken)[:2]
    backend = probe(markers)
    rows = backend.row("a"), backend.row(("a", "b"))
    return [[list(item) for item in probed_items(*row, markers)] for row in rows]
